"""Requests that schemathesis makes up from the gateway's own types, right and wrong. `--soak-minutes` runs more."""

import json
import time
from collections import Counter
from typing import get_args

import msgspec
import pytest
import schemathesis
from checkpoints import dress, edit_json, save_tiny
from hypothesis import Phase, given, seed, settings
from processes import cluster
from schemathesis import GenerationMode
from templates import TEMPLATES

from midspan.services.gateway.anthropic.request import CountRequest
from midspan.services.gateway.batches.batch_routes import BatchBody
from midspan.services.gateway.batches.file_routes import Form
from midspan.services.gateway.documents import DocumentBody
from midspan.services.gateway.retrieval import EmbeddingsBody, RerankBody
from midspan.services.gateway.service import DIALECTS, Gateway
from midspan.services.gateway.tokenizing import DetokenizeBody, TokenizeBody
from midspan.shared.protocol.jobs import Extra, PreviewRequest, StatusRequest
from midspan.shared.tracing.tracer import Tracer

pytestmark = pytest.mark.slow

BODIES = {path: dialect.request_type for path, dialect in DIALECTS.items()} | {
    "/v1/preview": PreviewRequest,
    "/v1/embeddings": EmbeddingsBody,
    "/v1/rerank": RerankBody,
    "/v1/messages/count_tokens": CountRequest,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/documents": DocumentBody,
    "/v1/files": Form,
    "/v1/batches": BatchBody,
    "/v1/batches/{id}/cancel": StatusRequest,
}
EXAMPLES = {GenerationMode.POSITIVE: 20, GenerationMode.NEGATIVE: 10}
MAX_TOKENS = 4
HANG_SECONDS = 60

# What the types cannot say, and chance would seldom meet. Wrong requests break these rules too.
TOKEN, WORDS = {"type": "integer", "minimum": 0, "maximum": 49151}, {"type": "string", "minLength": 1}
TOKENS = {"type": "array", "items": TOKEN, "minItems": 1}
LIKELY = {
    "prompt": {"anyOf": [WORDS, TOKENS, TOKENS | {"items": WORDS}, TOKENS | {"items": TOKENS}]},
    "messages": {"minItems": 1, "maxItems": 3},
    "max_tokens": {"minimum": 1},
    "CompletionRequest.max_tokens": {"minimum": 0},
    "min_tokens": {"maximum": MAX_TOKENS},
    "stop_token_ids": TOKENS,
    "select_token_ids": TOKENS,
    "logit_bias": {"propertyNames": {"pattern": "^[1-9][0-9]{0,3}$"}},
    # A row of the whole vocabulary is a megabyte, which schemathesis reads slowly.
    "include": {"items": {"enum": sorted(set(get_args(Extra)) - {"logits", "all_probs"})}},
    "ContentPart.type": {"enum": ["text", "refusal"]},
    "Part.type": {"enum": ["input_text", "output_text"]},
    "Item.type": {"enum": ["message", "reasoning", "function_call", "function_call_output"]},
    "ResponsesRequest.include": {"items": WORDS},
    "ResponseTool.type": {"enum": ["function", "namespace"]},
    "ResponseTool.tools": {"maxItems": 1},
    "Block.type": {"enum": ["text", "thinking", "tool_use", "tool_result"]},
    "Block.content": {"maxItems": 1},
    "Turn.content": {"maxItems": 3},
    "StructuredOutputs": {"minProperties": 1, "maxProperties": 1},
    "ChatMessage.content": {"type": ["string", "array"], "maxItems": 3},
    "ChatMessage": {"required": ["role", "content"]},
}


def description(routes):
    """OpenAPI for every route, from the types that the gateway decodes."""
    references, schemas = msgspec.json.schema_components(BODIES.values(), ref_template="#/components/schemas/{name}")
    for name, schema in schemas.items():
        schema |= {"additionalProperties": False} | LIKELY.get(name, {})
        for field, rules in schema["properties"].items():
            rules |= LIKELY.get(f"{name}.{field}") or LIKELY.get(field, {})
    bodies, paths = dict(zip(BODIES, references, strict=True)), {}
    # The job API has a fuzzer of its own, and the gateway passes its bodies on as they are.
    for route in (route for route in routes if not route.path.startswith("/midspan/")):
        named = [{"name": name, "in": "path", "required": True, "schema": WORDS} for name in route.param_convertors]
        operation = {
            "parameters": [*named, {"name": "traceparent", "in": "header", "schema": WORDS}],
            "responses": {"default": {"description": "Any"}},
        }
        if posts := "POST" in route.methods:
            operation["requestBody"] = {
                "required": True,
                "content": {"application/json": {"schema": bodies[route.path]}},
            }
        paths[route.path_format] = {"post" if posts else "get": operation}
    info = {"title": "Midspan", "version": "1"}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    model = dress(save_tiny(tmp_path_factory.mktemp("thinker"), vocab_size=49160), *TEMPLATES["qwen3"])
    edit_json(model / "generation_config.json", max_new_tokens=MAX_TOKENS)
    with cluster(model, gateway=True, served_model_name="*", pseudonyms="on", allow_opt_out=True) as running:
        yield running


def fitted(body, stream):
    """A short answer, and whole numbers as clients write them: to JSON Schema, 2.0 is an integer too."""

    def number(text):
        return int(value) if (value := float(text)).is_integer() and abs(value) < 2**63 else value

    body = {"stream": stream} | json.loads(json.dumps(body), parse_float=number)
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
        if type(body.get(name)) is int:
            body[name] = min(body[name], MAX_TOKENS)
    return body


def outcome(response):
    """The status, or for a stream the name of its ending."""
    if not response.headers["content-type"][0].startswith("text/event-stream"):
        return response.status_code
    lines = [line.removeprefix(b"data: ") for line in response.content.split(b"\n") if line.startswith(b"data: ")]
    *_, last = [json.loads(line) for line in lines if line != b"[DONE]"]
    if lines[-1] == b"[DONE]" or last.get("type") in ("message_stop", "response.completed", "response.incomplete"):
        return "streamed"
    if "response" in last:
        return 504 if last["response"]["error"]["code"] == "timeout" else last["response"]["error"]["code"]
    return 504 if last["error"].get("code") == "timeout" else last["error"]["type"]


def test_no_request_is_a_server_error_or_hangs_and_many_reach_the_model(running, request):
    schema = schemathesis.openapi.from_dict(description(Gateway(running.settings, Tracer()).app.routes))
    schema.config.max_stream_events = 1 << 20  # Each stream is read to its end.
    operations = [found.ok() for found in schema.get_all_operations()]
    outcomes = {(operation.path, mode): Counter() for operation in operations for mode in EXAMPLES}

    def try_out(operation, mode, number):
        @seed(number)
        @settings(
            max_examples=EXAMPLES[mode] if operation.path in (*DIALECTS, "/v1/preview") else 3, phases=[Phase.generate]
        )
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            has_fields = isinstance(case.body, dict) and operation.path in DIALECTS
            for body in [fitted(case.body, stream) for stream in (False, True)] if has_fields else [case.body]:
                case.body = body
                response = case.call(running.settings.http_url, timeout=HANG_SECONDS)
                outcomes[operation.path, mode][ended := outcome(response)] += 1
                timed = has_fields and "timeout_ms" in body
                allowed = 200, "streamed", 400, 404, "invalid_request_error", "invalid_request", *[504] * timed
                assert ended in allowed, f"{body!a} got {response.content[-1000:]}"

        send()

    deadline, number = time.monotonic() + 60 * request.config.getoption("--soak-minutes"), 0
    while not number or time.monotonic() < deadline:
        for operation in operations:
            for mode in EXAMPLES:
                try_out(operation, mode, number)
        number += 1
    print(*(f"{path} {mode.value}: {dict(counts)}" for (path, mode), counts in outcomes.items()), sep="\n")
    right, wrong = ([outcomes[path, mode] for path in DIALECTS] for mode in EXAMPLES)
    assert all(one[200] and one["streamed"] for one in right) and all(one[400] for one in wrong)
    assert outcomes["/v1/preview", GenerationMode.POSITIVE][200]
    total = sum(right, Counter())
    assert total[200] + total["streamed"] > total.total() / 3
