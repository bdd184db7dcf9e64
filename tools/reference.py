"""Writes the reference from the code's own types, help texts and docstrings.

.venv/bin/python tools/reference.py [FILE]    # docs/reference.md
"""

import argparse
import ast
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import surface
from msgspec import inspect as types

import midspan
from midspan.cli.scope import CLIENT_SETTINGS, CLIENTS
from midspan.kernels import verdicts, weight_cache
from midspan.services.gateway.storage import object_store
from midspan.services.scheduler.pseudonyms.replacing import secret
from midspan.services.scheduler.store import job_store
from midspan.shared.access import access_log, keys_file
from midspan.shared.config.debugging import DebuggingSettings
from midspan.shared.config.group import flag_of
from midspan.shared.config.settings import GROUPS, Settings
from midspan.shared.config.sources import FILE_VERSION
from midspan.shared.cost_model import cost_cache
from midspan.shared.protocol import jobs
from midspan.shared.transport import logins

OPENING = """<!-- tools/reference.py writes this page from the code. -->
# Reference

This is the whole public surface: what is listed here works in every later release, and what is
[stored](#stored-formats) keeps opening. Replies and JSON outputs may gain fields. All else is private and may change,
such as the [debugging settings](#debugging), any other name under `midspan.*`, other subjects and routes, and the
wording of tables, logs and messages."""
PAGES = {
    "running.md#commands": "up demo chat generate status",
    "running.md#from-another-machine": "--url",
    "running.md#services-on-their-own": "scheduler edge cloud encoder gateway",
    "batches.md": "extract",
    "pseudonyms.md": "--pseudonyms --allow-opt-out pseudonyms",
    "pseudonyms.md#seeing-it": "preview",
    "pseudonyms.md#the-name-model": "--name-model",
    "pseudonyms.md#your-own-lists": "--always-hide --never-hide",
    "pseudonyms.md#public-knowledge": "--hide-public-names",
    "pseudonyms.md#stand-ins": "--pseudonym-secret",
    "premises.md#the-local-model": "local-edge --local-model --local-model-name model runs_on",
    "premises.md#two-edges-on-one-machine": "--local-threads --local-kv-cache-tokens --local-quantize",
    "premises.md#embeddings": "--embedding-model",
    "premises.md#reranking": "--rerank-model",
    "doctor.md": "doctor",
    "audit.md": "audit",
    "performance.md": "bench",
    "models.md": "--model",
    "kernels.md#precision": "--dtype --quantize --kv-cache-dtype",
    "kernels.md#back-ends": "--device --kernels",
    "parallel.md": "--tp --pp --dp --cp --ep --edge-tp --disaggregate --shared-memory",
    "parallel.md#several-hosts": "--hosts --host-index --leader",
    "planning.md": "plan",
    "scheduling.md#memory": "--kv-cache-tokens --memory-reserve-mb",
    "scheduling.md#the-queue": "--max-running --max-waiting priority",
    "scheduling.md#the-prefix-cache": "--prefix-cache --kv-spill-tokens --kv-spill-dir cache_salt",
    "scheduling.md#the-pipeline": "--overlap --chunk-tokens --cloud-slices --prefill-batches --decode-batches",
    "scheduling.md#emulating-a-link": "--rtt-ms --jitter-ms --bandwidth-mbit",
    "speculation.md": "--speculate --draft-model --expected-rtt-ms prediction",
    "structured.md": "response_format structured_outputs tool_choice parallel_tool_calls jump_forward",
    "deploying.md#what-init-writes": "init --certificates",
    "link.md": "--link --link-host --link-port --link-address",
    "deploying.md#moving-the-cloud": "--cloud-address",
    "deploying.md#waking-and-stopping-the-cloud": "--cloud-start-command --cloud-stop-command --cloud-idle-minutes",
    "faults.md#while-the-cloud-is-off": "--wait-for-cloud",
    "link.md#wire-encoding": "--wire",
    "deploying.md#several-sites": "--site --sites",
    "deploying.md#private-layers": "--edge-model --edge-adapter",
    "faults.md": "--recovery-timeout --drain-timeout --link-timeout",
    "security.md": "--api-key --allow-unauthenticated",
    "security.md#logins": "broker --nats-credentials",
    "http.md": "--http-port --http-host --served-model-name",
    "http.md#access": "--allow-plain-http",
    "http.md#https": "--https-certificate --https-key",
    "http.md#cors": "--cors-origins",
    "keys.md": "keys --keys-file",
    "keys.md#the-access-log": "--access-log --access-log-mb",
    "keys.md#usage": "usage",
    "observing.md#traces": "--otlp-endpoint --jaeger-url",
    "api.md#readers": "--request-timeout --reader-timeout ack",
    "api.md#reading-more-than-text": "include",
    "api.md#midspanv1submit-and-midspanv1result": "--data-dir --job-retention-hours",
}
"""The commands, settings and fields that each part of the manual explains."""
PAGE_STORE = (surface.ROOT / "services/gateway/page/scripts/store.js").read_text("utf-8")
(PAGE_STORE_VERSION,) = re.findall(r"const VERSION = (\d+)", PAGE_STORE)
STORED = (
    ("[Services' logins](security.md#logins)", "`--nats-credentials`", logins.VERSION),
    ("[Submitted jobs and results](api.md#the-job-store)", "`--data-dir`", job_store.VERSION),
    ("[Files and batches](batches.md#how-they-are-stored)", "`--data-dir`", object_store.VERSION),
    ("[The web page's chats](page.md#what-the-browser-keeps)", "The browser", PAGE_STORE_VERSION),
    ("[Named keys](keys.md#the-keys-file)", "`--keys-file`", keys_file.VERSION),
    ("[The access log](keys.md#the-access-log)", "`--access-log`", access_log.VERSION),
    ("[The secret for stand-ins](pseudonyms.md#stand-ins)", "`--pseudonym-secret`", secret.VERSION),
    ("[Converted weights](kernels.md#the-weight-cache)", "`weights/` in `--cache-dir`", weight_cache.VERSION),
    ("[Cost models](scheduling.md#the-cost-model)", "`costs/` in `--cache-dir`", cost_cache.VERSION),
    ("[Verdicts on kernels](cuda.md#the-self-check)", "`verdicts/` in `--cache-dir`", verdicts.VERSION),
    ("[Settings](running.md#settings), and [a deployment](deploying.md#what-init-writes)", "`--config`", FILE_VERSION),
)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Without the columns that are empty."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in rows]
    kept = [at for at in range(len(heads)) if any(row[at] for row in cells)]
    lines = ["| " + " | ".join(row[at] for at in kept) + " |" for row in (heads, *cells)]
    return "\n".join([lines[0], "|---" * len(kept) + "|", *lines[1:]])


def ticked(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def linked(name: str) -> str:
    page = next((page for page, names in PAGES.items() if name in names.split()), None)
    return f"[`{name}`]({page})" if page else f"`{name}`"


def summary(documented: object) -> str:
    return " ".join((documented.__doc__ or "").split())


def number(value: float) -> str:
    if abs(value) >= 2**62:
        return "-2^63" if value < 0 else "2^63 - 1"
    return f"{int(value):,}" if value == int(value) else f"{value:g}"


def range_of(least: float | None = None, above: float | None = None, most: float | None = None) -> str:
    if above is not None:
        return f"above {number(above)}, {range_of(most=most)}".removesuffix(", ")
    if least is None:
        return "" if most is None else f"up to {number(most)}"
    return f"from {number(least)}" if most is None else f"{number(least)} to {number(most)}"


def split_help(text: str, has_default: bool) -> tuple[str, str]:
    """A help text's meaning, and the default in its closing brackets."""
    found = re.fullmatch(r"(.*) \(([^()]*)\)", text) if has_default else None
    meaning, default = found.groups() if found else (text, "")
    in_code = r"(?<![`\w-])(--link tls|--[a-z-]+|~/\S+|MIDSPAN_\w+|\S*[A-Z]{4}[]\[:,=]\S*[^\s:])"
    return re.sub(in_code, r"`\1`", meaning), re.sub(in_code, r"`\1`", default)


def commands() -> Iterator[str]:
    parsers = surface.commands()
    yield "## Commands"
    yield table(("`midspan`", "Does"), ((linked(name), one.description) for name, one in parsers.items()))
    yield (
        f"`midspan --version` prints the version. Each command takes `--help`, `--config FILE` and the settings that "
        f"act on it, which its `--help` lists. For {ticked(CLIENTS)} those are "
        f"{ticked(map(flag_of, CLIENT_SETTINGS))}. No flag may be abbreviated."
    )
    owners: dict[tuple[str, str, str], list[str]] = {}
    for name, parser in parsers.items():
        options = []
        for action in surface.own_flags(parser):
            if not action.help:
                options.append(action.option_strings[0])
            elif action.dest != "config":
                owners.setdefault(_flag(action), []).append(name)
        if options:
            owners.setdefault((ticked(options), "as the request's fields", ""), []).append(name)
    yield table(("Command", "Flag", "Meaning", "Default"), ((ticked(names), *row) for row, names in owners.items()))
    yield "With `--json`, `status` prints a [`Status`](#status), and the others an object with these keys:"
    outputs = surface.OUTPUTS.items()
    yield table(("Command", "Keys"), ((f"`{name}`", _outline(types.type_info(one))) for name, one in outputs))


def _flag(action: argparse.Action) -> tuple[str, str, str]:
    value = [] if action.nargs == 0 else [str(action.metavar or action.dest.upper())]
    meaning, default = split_help((action.help or "") % vars(action), True)
    return f"`{' '.join([*action.option_strings, *value])}`", meaning, default


def _outline(kind: types.Type, seen: set[type] | None = None) -> str:
    """The keys of the objects that it holds, with theirs in brackets the first time."""
    seen = set() if seen is None else seen
    found = next(structs_in(kind), None)
    if not found or found.cls in seen:
        return ""
    seen.add(found.cls)
    parts = [(field.encode_name, _outline(field.type, seen)) for field in found.fields]
    return ", ".join(f"`{name}` ({inner})" if inner else f"`{name}`" for name, inner in parts)


def settings() -> Iterator[str]:
    yield "## Settings"
    yield "Each is [a flag, a variable and a TOML key](running.md#settings). A switch's flag also has a `--no-` form."
    schemas = surface.settings()
    for group in GROUPS:
        yield f"### {group.heading}"
        if group is DebuggingSettings:
            yield "These override what the edge otherwise measures. They may change or go in any release."
        rows = [_setting(name, schemas[name]) for name in group.model_fields]
        yield table(("Flag", "Meaning", "Default", "Range"), rows)


def _setting(name: str, schema: surface.Facts) -> tuple[str, str, str, str]:
    value = schema.get("default")
    meaning, default = split_help(Settings.model_fields[name].description or "", value is None or value is True)
    if isinstance(value, bool):
        default = "on" if value else "off"
    elif isinstance(value, int | float):
        default = number(value).replace(",", "")
    elif isinstance(value, str):
        default = f"`{value}`"
    elif value is not None:
        default = f"`{','.join(map(str, value))}`"
    choices = ticked(schema.get("enum", ()))
    limits = range_of(schema.get("minimum"), schema.get("exclusiveMinimum"), schema.get("maximum"))
    return linked(flag_of(name)), meaning, default or "none", choices or limits


def structs_in(kind: types.Type) -> Iterator[types.StructType]:
    for one in surface.alternatives(kind):
        if isinstance(one, types.StructType):
            yield one
        elif isinstance(one, types.ListType | types.DictType):
            yield from structs_in(one.item_type if isinstance(one, types.ListType) else one.value_type)


def type_name(kind: types.Type) -> str:
    """Null is left out: a request may always give it, and a reply's docstrings say where it comes."""
    names = []
    for one in surface.alternatives(kind):
        limits = range_of(**surface.bounds(one))
        if isinstance(one, types.LiteralType):
            names.append(ticked(sorted(map(str, one.values))))
        elif isinstance(one, types.StructType):
            names.append(f"`{one.cls.__name__}`")
        elif isinstance(one, types.ListType):
            names.append(f"list of {limits} {type_name(one.item_type)}".replace("of from 1", "of 1 or more"))
        elif isinstance(one, types.TupleType):
            names.append(f"list of {len(one.item_types)} {type_name(one.item_types[0])}")
        elif isinstance(one, types.DictType):
            known = not isinstance(one.value_type, types.AnyType)
            names.append(f"object of {limits} {type_name(one.value_type)}" if known else "object")
        elif not isinstance(one, types.NoneType):
            unit = " characters" if isinstance(one, types.StrType) else ""
            names.append(surface.SCALARS[type(one)] + (f" ({limits}{unit})" if limits else ""))
    return " or ".join(names).replace("  ", " ")


def field_docs(struct: type) -> dict[str, str]:
    """The docstrings that follow its fields, which Python does not keep."""
    docs = {}
    for owner in (one for one in struct.__mro__ if one.__module__ == struct.__module__):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        assert isinstance(definition, ast.ClassDef)
        for field, following in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                docs[ast.unparse(field.target)] = ast.literal_eval(following.value)
    return docs


def bodies(roots: Iterable[type], main: Sequence[type], are_requests: bool) -> Iterator[str]:
    """A table for each of `main`, and a row for each of the other types that the roots hold."""
    found: dict[type, types.StructType] = {}

    def gather(kind: types.Type) -> None:
        for struct in structs_in(kind):
            if struct.cls not in found:
                found[struct.cls] = struct
                for field in struct.fields:
                    gather(field.type)

    for root in roots:
        gather(types.type_info(root))
    for owner in main:
        yield f"### {owner.__name__}"
        yield summary(owner)
        docs = field_docs(owner)
        rows = []
        # Its own fields come before those that it inherits.
        for field in sorted(found[owner].fields, key=lambda field: field.name not in owner.__annotations__):
            meaning, _, default = docs.get(field.name, "").partition(" Default: ")
            name = linked(field.encode_name) if are_requests else f"`{field.encode_name}`"
            rows.append((name, type_name(field.type), meaning, default))
        yield table(("Field", "Type", "Meaning", "Default"), rows)
    yield f"### Other parts of {'requests' if are_requests else 'replies'}"
    parts = []
    for owner, struct in found.items():
        if owner not in main:
            fields = "; ".join(_inline_field(field, are_requests) for field in struct.fields)
            notes = [summary(owner), *(f"`{name}`: {doc}" for name, doc in field_docs(owner).items())]
            parts.append((f"`{owner.__name__}`", fields or "None", " ".join(filter(None, notes))))
    yield table(("Type", "Fields; ? marks the optional" if are_requests else "Fields", "Notes"), parts)


def _inline_field(field: types.Field, in_request: bool) -> str:
    mark = "?" if in_request and not field.required else ""
    return f"`{field.encode_name}`{mark}: {type_name(field.type)}"


def job_api() -> Iterator[str]:
    yield "## Job API"
    subjects = surface.SUBJECTS
    rows = ((f"`{subject}`", *(f"`{body.__name__}`" for body in pair)) for subject, pair in subjects.items())
    yield table(("Subject", "Takes", "Gives"), rows)
    yield (
        "Bodies are JSON; the types' names only label them here. [The job API](api.md) has the rules, and the headers "
        "`Midspan-Part` and `Midspan-Count`. Defaults marked * come from the checkpoint [where it has them]"
        "(api.md#sampling). A reply may leave out a field that is null or empty."
    )
    yield from bodies((request for request, _ in subjects.values()), [jobs.Request], True)
    yield from bodies((reply for _, reply in subjects.values()), [jobs.Reply, jobs.Choice, jobs.Status], False)
    yield "### Error codes"
    yield table(("Code", "Cause"), ((f"`{code}`", cause) for code, cause in jobs.ERRORS.items()))


def http() -> Iterator[str]:
    yield "## HTTP"
    yield (
        f"The routes are {ticked(surface.routes())}, with the fields in [HTTP API](http.md). The gateway adds the "
        f"[error codes](http.md#errors) {ticked(code for code in surface.http_errors() if code not in jobs.ERRORS)}."
    )
    yield "### Metrics"
    rows = (
        (f"`{name}{{{','.join(labels)}}}`".replace("{}", ""), kind, meaning)
        for name, kind, meaning, labels in surface.metrics()
    )
    yield table(("Name", "Kind", "Meaning"), rows)


def _signature(function: Any) -> str:
    signature = inspect.signature(function)
    _, *given = signature.parameters.values()
    bare = [one.replace(annotation=one.empty) if one.kind is one.VAR_KEYWORD else one for one in given]
    return surface.plain(str(signature.replace(parameters=bare)))


def python() -> Iterator[str]:
    yield "## Python"
    owners = {name: getattr(midspan, name) for name in midspan.__all__}
    parts = [name for name, owner in owners.items() if issubclass(owner, msgspec.Struct)]
    rows = []
    for name, owner in owners.items():
        if name not in parts:
            rows.append((f"`{name}{_signature(owner.__init__).removesuffix(' -> None')}`", summary(owner)))
    for name, method in surface.methods(midspan.Client).items():
        if not name.startswith("_"):
            rows.append((f"`Client.{name}{_signature(method)}`", summary(method)))
    yield table(("In `midspan`", "Is"), rows)
    yield (
        "`AsyncClient` has the same methods, for `await`, `async for` and `async with`. `options` are the fields of a "
        "[request](#request) but for `stream` and `ack`; `generate` and `stream` also take a `traceparent`. "
        f"{ticked(parts)} are for reading, and have the fields above as attributes. `Reply.text` is the first choice's "
        "text. A `MidspanError` has `code`, `message` and `retry_after`."
    )


def stored() -> Iterator[str]:
    yield "## Stored formats"
    yield table(("What", "Where", "Version"), STORED)


if __name__ == "__main__":
    file = Path(sys.argv[1]) if sys.argv[1:] else surface.ROOT / "docs" / "reference.md"
    sections = OPENING, *commands(), *settings(), *job_api(), *http(), *python(), *stored()
    file.write_text("\n\n".join(filter(None, sections)) + "\n", "utf-8")
