"""The `midspan` command."""

import argparse
import difflib
import logging
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from midspan.cli.audit import add_audit_flags, print_audit
from midspan.cli.bench import add_bench_flags, print_bench
from midspan.cli.chat import chat
from midspan.cli.doctor import print_doctor
from midspan.cli.generate import add_generate_flags, add_option_flags, generate
from midspan.cli.init import add_init_flags, init
from midspan.cli.plan import add_plan_flags, print_plan
from midspan.cli.scope import ACTING, check_flags, flag_of
from midspan.cli.scope import CLIENT_SETTINGS as CLIENT_SETTINGS
from midspan.cli.scope import CLIENTS as CLIENTS
from midspan.cli.status import print_status
from midspan.cli.stderr import log_to_stderr
from midspan.launcher.interrupts import die_of_interrupt, interrupt_once
from midspan.shared.config.settings import Settings, misspelt_variables, read_settings
from midspan.shared.host.text import printable
from midspan.shared.protocol.errors import MidspanError

log = logging.getLogger(__name__)

COMMANDS = {
    "up": "start a local cluster, or one site of a deployment, and restart any process that dies",
    "init": "write the certificates and settings for a deployment on two sites",
    "doctor": "check this machine's kernels, memory, broker and link",
    "audit": "measure how much of a text a curious cloud could read",
    "demo": "start a local cluster, stream one answer and stop",
    "generate": "stream an answer from a running cluster, or answer a file of requests",
    "chat": "hold a conversation with a running cluster",
    "status": "describe a running cluster",
    "bench": "start a local cluster and measure it, beside peers if asked",
    "plan": "simulate a model on given hardware and a given link, and say what to expect",
    "scheduler": "run the scheduler",
    "edge": "run the edge",
    "cloud": "run the cloud",
    "gateway": "run the HTTP gateway",
    "broker": "run nats-server with Midspan's accounts and job store",
}
ONCE = {"config", "file", "system", "services", "sites", "served_model_name", "allow_unauthenticated"}
ONCE |= {"cases", "peers", "depths", "wires", "cloud", "revoke"}
"""Flags whose values might be expected to add up. Of any other, the last counts."""
KUBERNETES_VARIABLE = re.compile(r"MIDSPAN_(\w+_)?(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_\w+)")
"""A pod gets these for each Service whose name starts with ours, and NAME_PORT=tcp://..."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main() -> None:
    name = "midspan"
    try:
        arguments = _parse(sys.argv[1:])
        name = f"midspan {arguments['command']}"
        log_to_stderr(name)
        _run(arguments)
    except MidspanError as error:
        print(f"{name}: error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:
        print(f"{name}: error: {error}; install Midspan with its [all] extra", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _parse(words: Sequence[str]) -> dict[str, Any]:
    """`typed` names the flags that were given, which a value cannot show where it has a default."""
    arguments, unknown = (parser := _parser()).parse_known_args(words)
    if unknown:
        _add_flags(command := argparse.ArgumentParser(), arguments.command)
        known = re.findall(r"--([a-z0-9-]+)", command.format_usage())
        given = [word.lstrip("-").partition("=")[0] for word in unknown if word.startswith("-")]
        near = [f"--{name}" for one in given for name in difflib.get_close_matches(one, known, 1, cutoff=0.7)]
        hint = f"; did you mean {' and '.join(near)}?" if near else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    before_positionals = takewhile(lambda word: word != "--", words)
    typed = [word[2:].partition("=")[0].replace("-", "_") for word in before_positionals if word.startswith("--")]
    for name in sorted(ONCE):
        if typed.count(name) > 1:
            parser.error(f"{flag_of(name)} is given twice, and takes one value")
    return vars(arguments) | {"typed": typed}


def _parser() -> argparse.ArgumentParser:
    # Abbreviations would stop working whenever a flag is added.
    parser = _Parser(prog="midspan", description="Run one language model across two sites.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"midspan {version('midspan')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        _add_flags(command, name)
    return parser


def _add_json_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", default=False, help="print JSON")


OWN_FLAGS = {
    "init": add_init_flags,
    "doctor": _add_json_flag,
    "audit": add_audit_flags,
    "generate": add_generate_flags,
    "chat": add_option_flags,
    "status": _add_json_flag,
    "bench": add_bench_flags,
    "plan": add_plan_flags,
}


def _add_flags(command: argparse.ArgumentParser, name: str) -> None:
    command.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings (MIDSPAN_CONFIG)")
    for setting in CLIENT_SETTINGS if name in CLIENTS else Settings.model_fields:
        _add_setting(command, setting, shown=setting in ACTING[name])
    if add_own := OWN_FLAGS.get(name):
        add_own(command)


def _add_setting(command: argparse.ArgumentParser, name: str, shown: bool) -> None:
    """One that does not act on this command is still parsed, so that its refusal can say where it belongs."""
    field = Settings.model_fields[name]
    if field.annotation is bool:
        action = command.add_argument(flag_of(name), action=argparse.BooleanOptionalAction, help=field.description)
    else:
        choices = "|".join(get_args(field.annotation)) if get_origin(field.annotation) is Literal else None
        default = "" if field.default is None or field.default_factory else f" ({field.default})"
        action = command.add_argument(flag_of(name), metavar=choices, help=f"{field.description}{default}")
    if not shown:
        action.help = argparse.SUPPRESS


def _check_variables() -> None:
    """A near miss of a setting is a mistake. Any other name that begins like ours may be someone else's."""
    known = {f"MIDSPAN_{name.upper()}" for name in (*Settings.model_fields, "config")}
    for variable, value in sorted(os.environ.items()):
        name = variable.upper()
        if not name.startswith("MIDSPAN_") or name in known or not value:
            continue
        if KUBERNETES_VARIABLE.fullmatch(name) or (name.endswith("_PORT") and value.startswith("tcp://")):
            continue
        if meant := misspelt_variables([variable]).get(variable):
            raise MidspanError(f"{variable} is not a setting; did you mean {meant}?")
        log.warning("%s is not a setting, and has no effect", variable)


def _settings_of(arguments: dict[str, Any]) -> Settings:
    _check_variables()
    file = arguments.get("config") or os.environ.get("MIDSPAN_CONFIG")
    flags = {name: value for name, value in arguments.items() if name in Settings.model_fields}
    settings = read_settings(flags, Path(file) if file else None)
    check_flags(arguments["command"], settings, flags.keys())
    return settings


def _run(arguments: dict[str, Any]) -> None:
    settings = _settings_of(arguments)
    match arguments["command"]:
        case "up":
            from midspan.cli.up import up

            up(settings)
        case "demo":
            from midspan.cli.up import demo

            demo(settings)
        case "broker":
            from midspan.cli.up import run_broker

            run_broker(settings)
        case "bench":
            interrupt_once()
            print_bench(settings, arguments)
        case "init":
            init(settings, arguments)
        case "doctor":
            interrupt_once()
            sys.exit(print_doctor(settings, arguments["json"]))
        case "audit":
            die_of_interrupt()
            print_audit(settings, arguments)
        case "plan":
            die_of_interrupt()
            print_plan(settings, arguments)
        case "generate":
            sys.exit(generate(settings.client_url, arguments))
        case "chat":
            chat(settings.client_url, arguments)
        case "status":
            sys.exit(print_status(settings.client_url, arguments["json"]))
        case service:
            die_of_interrupt()
            from midspan.cli.serve import serve

            serve(service, settings)
