"""One trace for each request, from four services, one of which has a wrong clock and no way to the collector."""

import contextlib
import json
import sys
import time
import urllib.request
from collections import Counter
from itertools import pairwise

import pytest
from processes import MIDSPAN, Services, cluster, eventually, generate_together, program
from servers import collector, http_server

from midspan import Client, MidspanError
from midspan.shared.transport.ports import free_port

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SKEWED_CLOUD = """
import time
for name in ("time_ns", "perf_counter_ns"):
    setattr(time, name, lambda clock=getattr(time, name): clock() - 3600 * 10**9)
from midspan.cli.main import main
main()
"""
REQUEST = {"prompt": "Secret " * 99, "max_tokens": 200, "ignore_eos": True}


def post(url, body, **headers):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"} | headers)
    with urllib.request.urlopen(request, timeout=60) as response:
        return response.read()


@pytest.fixture(scope="module")
def traced(tiny):
    """The broker's URL, all the spans so far, and the one request through the gateway."""
    with Services() as services, collector() as (otlp, spans), Client(services.url) as client:
        services.broker()
        port, variables = free_port(), {"OTEL_EXPORTER_OTLP_ENDPOINT": otlp, "OTEL_RESOURCE_ATTRIBUTES": "team=blue"}
        services.spawn(*MIDSPAN, "gateway", "--nats-url", services.url, "--http-port", port, **variables)
        services.start("scheduler", tiny, **variables)
        services.start("edge", tiny, "--cloud-slices", 2, "--chunk-tokens", 8, "--speculate", "off")
        services.start("cloud", tiny, command=(sys.executable, "-P", "-c", SKEWED_CLOUD))
        eventually(lambda: client.status()["ready"])
        headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "a=Secret"}
        answer = json.loads(post(f"http://127.0.0.1:{port}/v1/completions", REQUEST, **headers))
        eventually(lambda: {"POST /v1/completions", "generate"} <= {span.name for span in spans})
        time.sleep(1.5)
        yield services.url, spans, answer, list(spans)


def children(spans, parent):
    return sorted((span for span in spans if span.parent == parent.id), key=lambda span: (span.began, span.ended))


def test_a_request_is_one_tree_under_its_callers_span(traced):
    *_, answer, spans = traced
    names = {span.id: span.name for span in spans} | {CALLER: "caller"}
    assert {span.trace for span in spans} == {TRACE} == {answer["choices"][0]["midspan"]["stats"]["trace_id"]}
    assert {(span.service.removeprefix("midspan-"), span.name, names[span.parent]) for span in spans} == {
        ("gateway", "POST /v1/completions", "caller"),
        ("scheduler", "generate", "POST /v1/completions"),
        *(("scheduler", name, "generate") for name in ("preprocess", "queue", "postprocess")),
        ("edge", "step", "generate"),
        *(("edge", name, "step") for name in ("head", "tail", "sample", "verify")),
        *(("edge", name, "head") for name in ("embed", "layer 0")),
        *(("edge", name, "tail") for name in ("layer 3", "logits")),
        *(("link", name, "step") for name in ("uplink", "downlink")),
        ("cloud", "middle", "step"),
        ("cloud", "slice", "middle"),
        *(("cloud", name, "slice") for name in ("layer 1", "layer 2")),
    }
    (whole,) = [span for span in spans if span.name == "generate"]
    assert whole.attributes["gen_ai.usage.output_tokens"] == 200 and whole.resource["team"] == "blue"
    assert whole.attributes["gen_ai.operation.name"] == "text_completion" and "Secret" not in str(spans)


def test_the_parts_of_a_step_follow_each_other_whatever_the_clouds_clock_says(traced):
    *_, spans = traced
    by_id, slices = {span.id: span for span in spans}, Counter()
    for span in spans:
        if parent := by_id.get(span.parent):
            assert parent.began <= span.began <= span.ended <= parent.ended
        if span.name == "step":
            parts = children(spans, span)
            assert [part.name for part in parts] == ["head", "uplink", "middle", "downlink", "tail", "sample", "verify"]
            assert all(earlier.ended <= later.began for earlier, later in pairwise(parts))
            slices[span.attributes["midspan.channel"], len(children(spans, parts[2]))] += 1
        if span.name.startswith("layer"):
            assert span.ended > span.began
    # Of 13 chunks, numbers 0, 1, 8 and the last. Of 199 decode steps, numbers 1, 8 and 64.
    assert slices == {("prefill", 2): 4, ("decode", 1): 3}


def test_a_batchs_spans_link_to_all_its_requests_and_each_has_its_layers(traced):
    url, spans, *_ = traced
    replies = generate_together(url, [{"prompt": "a", "max_tokens": 80, "ignore_eos": True}] * 8)
    traces = {reply.stats.trace_id for reply in replies}
    roots = eventually(
        lambda: len(found := {s.id for s in spans if s.name == "generate" and s.trace in traces}) == 8 and found
    )
    steps = [span for span in spans if span.name == "step" and span.trace in traces]
    assert all(
        step.parent in step.links <= roots and len(step.links) == step.attributes["midspan.rows"] for step in steps
    )
    assert max(len(step.links) for step in steps) > 1
    assert {span.trace for span in spans if span.name == "layer 2"} >= traces


def test_a_callers_decision_not_to_sample_is_kept_and_a_failure_is_marked(traced):
    url, spans, *_ = traced
    with Client(url) as client:
        assert client.generate("a", max_tokens=2, traceparent=f"00-{'1' * 32}-{CALLER}-00").stats.trace_id is None
        with pytest.raises(MidspanError):
            client.generate("", traceparent=f"00-{'2' * 32}-{CALLER}-01")
    (failed,) = eventually(lambda: [span for span in spans if span.trace == "2" * 32])
    assert failed.error == failed.attributes["error.type"] == "invalid_request"
    assert not [span for span in spans if span.trace == "1" * 32]


def test_a_dead_collector_pauses_tracing_and_is_named_once(tiny, capfd):
    with (
        http_server(lambda *_: (404, {}, b"")) as dead,
        cluster(tiny, unsplit=True, otlp_endpoint=dead) as running,
        Client(running.settings.broker_url) as client,
    ):
        assert client.generate("a", max_tokens=2).stats.trace_id
        eventually(lambda: client.generate("a", max_tokens=2).stats.trace_id is None)
    assert capfd.readouterr().err.count("collector") == 1


def test_a_real_jaeger_gives_the_layers_back(traced):
    """conda-forge's Jaeger is older than OTLP, so the spans that were exported are handed to it in Zipkin's form."""
    *_, spans = traced
    tcp = "admin.http", "collector.grpc-server", "collector.http-server", "query.grpc-server", "http-server"
    ports = {f"{name}.host-port": free_port() for name in (*tcp, "collector.zipkin", "query.http-server")}
    ports |= {
        f"processor.{name}.server-host-port": free_port()
        for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")
    }
    converted = [
        {
            **{"traceId": span.trace, "id": span.id, "parentId": span.parent, "name": span.name},
            **{"timestamp": span.began // 1000, "duration": (span.ended - span.began) // 1000},
            **{"localEndpoint": {"serviceName": span.service}, "tags": {k: str(v) for k, v in span.attributes.items()}},
        }
        for span in spans
    ]

    def accepted():
        with contextlib.suppress(OSError):
            return post(f"http://127.0.0.1:{ports['collector.zipkin.host-port']}/api/v2/spans", converted) == b""

    def found():
        url = f"http://127.0.0.1:{ports['query.http-server.host-port']}/api/traces?service=midspan-cloud&operation=layer+2"
        with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=10) as response:
            return [trace for trace in json.load(response)["data"] or () if len(trace["spans"]) == len(spans)]

    with Services() as services:
        services.spawn(program("jaeger-all-in-one"), *(f"--{name}=127.0.0.1:{port}" for name, port in ports.items()))
        eventually(accepted, 30)
        (trace,) = eventually(found, 30)
    services = {key: process["serviceName"] for key, process in trace["processes"].items()}
    layers = Counter(
        (services[s["processID"]], s["operationName"]) for s in trace["spans"] if "layer" in s["operationName"]
    )
    places = ["midspan-edge", "midspan-cloud", "midspan-cloud", "midspan-edge"]
    assert trace["traceID"] == TRACE and layers == {(place, f"layer {index}"): 7 for index, place in enumerate(places)}
    assert not [warning for span in trace["spans"] for warning in span["warnings"] or () if CALLER not in warning]
