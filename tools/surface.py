"""Reads the public surface out of the code, and records it for later releases to be held to.

    .venv/bin/python tools/surface.py [FILE]    # tests/release/surface.json

The record has a line for each name, with the facts that a program may rely on. tests/release/test_surface.py says
how each kind of fact may change.
"""

import argparse
import inspect
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
from msgspec import inspect as types
from starlette.routing import Route

import midspan
from midspan.audit.report import Report as AuditReport
from midspan.bench.cases import FORMS, PEERS
from midspan.bench.report import Report as BenchReport
from midspan.cli.arguments import Parser, build_parsers
from midspan.cli.keys import KeyList
from midspan.cli.scope import ACTING, CLUSTER_WIDE
from midspan.cli.usage import UsageReport
from midspan.doctor.finding import Report as DoctorReport
from midspan.services.gateway.metrics import Metrics
from midspan.services.gateway.openai.chat import Chat
from midspan.services.gateway.service import DIALECTS, Gateway
from midspan.shared.config.debugging import DebuggingSettings
from midspan.shared.config.group import flag_of
from midspan.shared.config.settings import Settings
from midspan.shared.config.sites import SERVICES
from midspan.shared.protocol import jobs, stored
from midspan.shared.protocol.statuses import STATUSES
from midspan.shared.tracing.tracer import Tracer
from midspan.simulator.forecast import Forecast

Facts: TypeAlias = dict[str, Any]
Entries: TypeAlias = Iterator[tuple[str, Facts]]

ROOT = Path(__file__).parent.parent
CLIENT_OPTIONS = [name for name in jobs.Request.__struct_fields__ if name not in ("prompt", "stream", "ack")]
SUBJECTS: dict[str, tuple[type, type]] = {
    jobs.GENERATE: (jobs.Request, jobs.Reply),
    jobs.SUBMIT: (jobs.Request, jobs.Reply),
    jobs.RESULT: (jobs.ResultRequest, jobs.Reply),
    stored.STATES: (stored.StatesRequest, stored.States),
    jobs.DELETE: (jobs.DeleteRequest, jobs.DeleteReply),
    jobs.ACK: (jobs.AckRequest, jobs.AckReply),
    jobs.CANCEL: (jobs.CancelRequest, jobs.CancelReply),
    jobs.PREVIEW: (jobs.PreviewRequest, jobs.Preview),
    jobs.TOKENIZE: (jobs.TokenizeRequest, jobs.Tokens),
    jobs.DETOKENIZE: (jobs.DetokenizeRequest, jobs.Detokenized),
    jobs.EMBED: (jobs.EmbedRequest, jobs.Embeddings),
    jobs.RERANK: (jobs.RerankRequest, jobs.Ranking),
    jobs.STATUS: (jobs.StatusRequest, jobs.Status),
}
OUTPUTS: dict[str, type] = {"doctor": DoctorReport, "audit": AuditReport, "bench": BenchReport, "plan": Forecast}
OUTPUTS |= {"keys": KeyList, "usage": UsageReport}
"""What each prints with --json."""
PRIVATE_ROUTES = "/page/"
DEBUGGING = set(DebuggingSettings.model_fields)
SCALARS = {
    types.AnyType: "any",
    types.NoneType: "null",
    types.BoolType: "boolean",
    types.IntType: "integer",
    types.FloatType: "number",
    types.StrType: "string",
    types.BytesType: "string",
}


def commands() -> dict[str, Parser]:
    _, parsers = build_parsers()
    return parsers


def own_flags(command: Parser) -> list[argparse.Action]:
    """With its positional arguments, and without the settings."""
    return [action for action in command.own_flags if action.dest != "help"]


def flags_of(name: str, command: Parser) -> list[str]:
    """Those that the command accepts, less the debugging ones. A flag that it refuses by name is no promise."""
    flags = [flag for action in command.own_flags for flag in action.option_strings]
    accepted = ACTING[name] | CLUSTER_WIDE if name in SERVICES else ACTING[name]
    for setting in sorted(accepted - DEBUGGING):
        flags.append(flag_of(setting))
        if Settings.model_fields[setting].annotation is bool:
            flags.append(flag_of(f"no_{setting}"))
    return flags


def settings() -> dict[str, Facts]:
    """As JSON Schema, less the null that stands for a setting that is not given."""
    schemas = Settings.model_json_schema()["properties"]
    return {name: schema | schema.get("anyOf", [{}])[0] for name, schema in schemas.items()}


def routes() -> list[str]:
    app = Gateway(Settings.model_construct(), Tracer()).app
    return [
        f"{method} {route.path_format}"
        for route in app.routes
        if isinstance(route, Route) and not route.path.startswith(PRIVATE_ROUTES)
        for method in sorted((route.methods or set()) - {"HEAD"})
    ]


def http_errors() -> dict[str, int]:
    """The codes as OpenAI's routes spell them, with their statuses."""
    refusals = (Chat.refuse(midspan.MidspanError("", code)) for code in STATUSES)
    return {refusal.body["error"]["code"]: refusal.status for refusal in refusals}


def metrics() -> Iterator[tuple[str, str, str, list[str]]]:
    """Each one's name, kind, meaning and labels, from a gateway that has counted a job."""
    meter = Metrics()
    meter.count_request("/", 200)
    meter.count_job(jobs.Reply(finished=True, usage=jobs.Usage(1, 1), stats=jobs.Stats()))
    status = {"ready": False, "cause": "cloud_off", "pipeline": {"measured": {"rtt_ms": 1}}}
    meter.render(dict.fromkeys(jobs.Status.__struct_fields__, 1) | status)
    for family in meter._registry.collect():
        name = f"{family.name}_total" if family.type == "counter" else family.name
        yield name, family.type, family.documentation, [label for label in family.samples[0].labels if label != "le"]


def methods(owner: type) -> dict[str, Any]:
    dunders = "__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"
    found = vars(owner).items()
    return {name: one for name, one in found if inspect.isfunction(one) and (name[0] != "_" or name in dunders)}


def alternatives(kind: types.Type) -> tuple[types.Type, ...]:
    return kind.types if isinstance(kind, types.UnionType) else (kind,)


def bounds(kind: types.Type) -> Facts:
    """Of a number, or of a length."""
    names = {"ge": "least", "gt": "above", "le": "most", "min_length": "least", "max_length": "most"}
    return {fact: value for name, fact in names.items() if (value := getattr(kind, name, None)) is not None}


def _json(path: str, kind: types.Type, verb: str, within: tuple[type, ...] = (), **facts: Any) -> Entries:
    """By path, since the types' own names are private. `verb` is "takes" in a request, and "gives" in a reply."""
    forms: list[str] = []
    inner: list[tuple[str, Facts]] = []
    for one in alternatives(kind):
        if isinstance(one, types.LiteralType):
            forms += map(repr, one.values)
            continue
        forms.append(SCALARS.get(type(one), "list" if isinstance(one, types.ListType | types.TupleType) else "object"))
        if verb == "takes":
            facts |= {f"{fact} {forms[-1]}": value for fact, value in bounds(one).items()}
        if isinstance(one, types.ListType):
            inner += _json(f"{path}[]", one.item_type, verb, within)
        elif isinstance(one, types.TupleType):
            inner += (entry for at, item in enumerate(one.item_types) for entry in _json(f"{path}[{at}]", item, verb))
        elif isinstance(one, types.DictType) and not isinstance(one.value_type, types.AnyType):
            inner += _json(f"{path}.*", one.value_type, verb, within)
        elif isinstance(one, types.StructType) and one.cls not in within:
            for field in one.fields:
                always = field.required or not one.cls.__struct_config__.omit_defaults
                presence = {"required": field.required} if verb == "takes" else {"always": always}
                given = {fact: True for fact, holds in presence.items() if holds}
                inner += _json(f"{path}.{field.encode_name}", field.type, verb, (*within, one.cls), **given)
    yield path, {verb: forms, **facts}
    yield from inner


def _command_line() -> Entries:
    main, parsers = build_parsers()
    yield "command", {"takes": [flag for action in main.own_flags for flag in action.option_strings]}
    for name, command in parsers.items():
        yield f"command {name}", {"takes": flags_of(name, command)}
        places = [action for action in own_flags(command) if not action.option_strings]
        for action in own_flags(command):
            label = f"argument{places.index(action)}" if action in places else action.option_strings[0]
            value = "none" if action.nargs == 0 else getattr(action.type, "__name__", "str")
            default = {} if action.default in (None, argparse.SUPPRESS) else {"default": str(action.default)}
            required = {"required": True} if action.required else {}
            yield f"command {name}.{label}", {"value": value, **default, **required}
    yield "command bench.cases", {"takes": FORMS.split(", ")}
    yield "command bench.peers", {"takes": list(PEERS)}
    names = {"minimum": "least", "exclusiveMinimum": "above", "maximum": "most", "default": "default"}
    for name, schema in sorted(settings().items()):
        if name in DEBUGGING:
            continue
        facts = {fact: schema[key] for key, fact in names.items() if schema.get(key) is not None}
        yield f"setting {name}", {"takes": [*map(repr, schema.get("enum", []))] or [schema["type"]], **facts}


def _python() -> Entries:
    for name in midspan.__all__:
        owner = getattr(midspan, name)
        if issubclass(owner, msgspec.Struct):
            properties = [one for one, value in vars(owner).items() if isinstance(value, property)]
            yield f"python {name}", {"has": [*owner.__struct_fields__, *properties]}
            continue
        yield f"python {name}", {"has": list(vars(owner("")))} if issubclass(owner, Exception) else {}
        for method, function in methods(owner).items():
            yield from _method(f"python {name}.{method}", function)


def _method(path: str, function: Any) -> Entries:
    signature = inspect.signature(function)
    yield path, {"awaited": inspect.iscoroutinefunction(function), "returns": plain(signature.return_annotation)}
    _, *parameters = signature.parameters.values()
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            continue
        facts: Facts
        if parameter.kind is parameter.VAR_KEYWORD:
            facts = {"takes": [*CLIENT_OPTIONS, "traceparent"]}
        else:
            facts = {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
            facts["takes"] = plain(parameter.annotation).split(" | ")
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts["position"] = position
        yield f"{path}.{parameter.name}", facts


def plain(annotation: object) -> str:
    """Without the names of modules."""
    written = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"(\w+\.)+(?=[A-Za-z])", "", written)


def entries() -> Entries:
    yield from _command_line()
    for command, output in OUTPUTS.items():
        yield from _json(f"output {command}", types.type_info(output), "gives")
    first_use: dict[type, str] = {}
    for subject, bodies in SUBJECTS.items():
        for body, side, verb in zip(bodies, ("request", "reply"), ("takes", "gives"), strict=True):
            path = f"{side} {subject}"
            first = first_use.setdefault(body, path)
            if first == path:
                yield from _json(path, types.type_info(body), verb)
            else:
                yield path, {"as": first}
    yield from ((f"error {code}", {}) for code in jobs.ERRORS)
    yield from ((f"HTTP error {code}", {"status": status}) for code, status in http_errors().items())
    yield from ((f"route {route}", {}) for route in routes())
    for path, dialect in DIALECTS.items():
        yield from _json(f"request {path}", types.type_info(dialect.request_type), "takes")
    yield from ((f"metric {name}", {"kind": kind, "has": labels}) for name, kind, _, labels in metrics())
    yield from _python()


if __name__ == "__main__":
    file = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "tests" / "release" / "surface.json"
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in entries())
    file.write_text(f"{{\n{lines}\n}}\n", "utf-8")
