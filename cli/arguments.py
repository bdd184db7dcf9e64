"""The command line: each command's own flags, and the settings that act on it, in their groups."""

import argparse
import difflib
import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from midspan.cli.audit import add_audit_flags
from midspan.cli.bench import add_bench_flags
from midspan.cli.extract import add_extract_flags
from midspan.cli.generate import add_chat_flags, add_generate_flags
from midspan.cli.init import add_init_flags
from midspan.cli.keys import add_keys_flags
from midspan.cli.plan import add_plan_flags
from midspan.cli.preview import add_preview_flags
from midspan.cli.scope import ACTING, CLIENTS
from midspan.cli.usage import add_usage_flags
from midspan.shared.config.group import flag_of
from midspan.shared.config.settings import GROUPS, Settings
from midspan.shared.host.text import printable

COMMANDS = {
    "up": "start a local cluster, or one site of a deployment, and restart any process that dies",
    "init": "write the certificates and settings for a deployment on two sites",
    "doctor": "check this machine's kernels, memory, broker and link",
    "audit": "measure how much of a text a curious cloud could read",
    "demo": "start a local cluster, stream one answer and stop",
    "generate": "stream an answer from a running cluster, or answer a file of requests",
    "chat": "hold a conversation with a running cluster",
    "extract": "fill in a JSON Schema from each document in a folder, and write a CSV",
    "preview": "show a text as a running cluster's cloud would read it",
    "status": "describe a running cluster",
    "keys": "add, list, change or revoke the named keys in --keys-file",
    "usage": "sum the access log by key and day",
    "bench": "start a local cluster and measure it, beside peers if asked",
    "plan": "simulate a model on given hardware and a given link, and say what to expect",
    "scheduler": "run the scheduler",
    "edge": "run the edge",
    "local-edge": "run the edge of --local-model",
    "cloud": "run the cloud",
    "encoder": "run the encoder, which finds names for pseudonyms, reads images, embeds and reranks",
    "gateway": "run the HTTP gateway",
    "broker": "run nats-server with Midspan's accounts and job store",
}
SINGLE_USE_FLAGS = {
    *("config", "file", "system", "services", "sites", "served_model_name", "allow_unauthenticated"),
    *("cases", "peers", "depths", "wires", "cloud", "revoke", "always_hide", "never_hide"),
    *("models", "cors_origins", "https", "embedding_model", "rerank_model", "local_model"),
    *("renew", "retire", "cloud_address", "schema", "out"),
}
"""A user might expect the values of these to add up, so a second one is refused. Of any other flag, the last counts."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        self.own_flags: list[argparse.Action] = []
        """With the positional arguments, and without the settings, which are added to groups."""
        # Abbreviations would stop working whenever a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        self.own_flags.append(action)
        return action

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _add_json_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", default=False, help="print JSON")


_ADD_OWN_FLAGS: dict[str, Callable[[argparse.ArgumentParser], None]] = {
    "init": add_init_flags,
    "doctor": _add_json_flag,
    "audit": add_audit_flags,
    "generate": add_generate_flags,
    "chat": add_chat_flags,
    "extract": add_extract_flags,
    "preview": add_preview_flags,
    "status": _add_json_flag,
    "keys": add_keys_flags,
    "usage": add_usage_flags,
    "bench": add_bench_flags,
    "plan": add_plan_flags,
}


def parse_arguments(words: Sequence[str]) -> dict[str, Any]:
    """The key `typed` names the flags that were given, which a value cannot show where it has a default."""
    parser, commands = build_parsers()
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        hint = _spelling_hint(unknown, commands[arguments.command])
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    before_positionals = takewhile(lambda word: word != "--", words)
    typed = [_flag_name(word).replace("-", "_") for word in before_positionals if word.startswith("--")]
    for name in sorted(SINGLE_USE_FLAGS):
        if typed.count(name) > 1:
            parser.error(f"{flag_of(name)} is given twice, and takes one value")
    return vars(arguments) | {"typed": typed}


def _flag_name(word: str) -> str:
    return word.lstrip("-").partition("=")[0]


def _spelling_hint(unknown: list[str], command: Parser) -> str:
    known = re.findall(r"--([a-z0-9-]+)", command.format_usage())
    given = [_flag_name(word) for word in unknown if word.startswith("-")]
    near = [f"--{name}" for one in given for name in difflib.get_close_matches(one, known, 1, cutoff=0.7)]
    return f"; did you mean {' and '.join(near)}?" if near else ""


def build_parsers() -> tuple[Parser, dict[str, Parser]]:
    """Returns the parser of `midspan`, and that of each command."""
    parser = Parser(prog="midspan", description="Run one language model across two sites.")
    parser.add_argument("--version", action="version", version=f"midspan {version('midspan')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, summary in COMMANDS.items():
        command = subparsers.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        command.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings (MIDSPAN_CONFIG)")
        if name in _ADD_OWN_FLAGS:
            _ADD_OWN_FLAGS[name](command)
        _add_settings(command, name)
        commands[name] = command
    return parser, commands


def _add_settings(command: Parser, name: str) -> None:
    """A setting that does not act on the command is hidden but parsed, so that its refusal can say where it belongs."""
    for group in GROUPS:
        section = command.add_argument_group(group.heading)
        for setting in group.model_fields:
            if setting in ACTING[name]:
                section.add_argument(flag_of(setting), **_flag_options(setting))
            elif name not in CLIENTS:
                section.add_argument(flag_of(setting), **_flag_options(setting)).help = argparse.SUPPRESS


def _flag_options(setting: str) -> dict[str, Any]:
    """argparse only collects the words. The settings convert and validate them, as they do variables."""
    field = Settings.model_fields[setting]
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": field.description}
    choices = "|".join(get_args(field.annotation)) if get_origin(field.annotation) is Literal else None
    default = "" if field.default is None or field.default_factory else f" ({field.default})"
    return {"metavar": choices, "help": f"{field.description}{default}"}
