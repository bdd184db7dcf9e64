"""The `midspan` command."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from midspan.cli.arguments import parse_arguments
from midspan.cli.audit import print_audit
from midspan.cli.bench import print_bench
from midspan.cli.chat import chat
from midspan.cli.doctor import print_doctor
from midspan.cli.extract import extract
from midspan.cli.generate import generate
from midspan.cli.init import init
from midspan.cli.keys import manage_keys
from midspan.cli.plan import print_plan
from midspan.cli.preview import print_preview
from midspan.cli.scope import check_flags
from midspan.cli.server import Server
from midspan.cli.status import print_status
from midspan.cli.stderr import log_to_stderr
from midspan.cli.usage import print_usage
from midspan.launcher.interrupts import die_of_interrupt, interruptible
from midspan.shared.config.settings import Settings
from midspan.shared.config.sources import check_variables, read_settings
from midspan.shared.protocol.errors import MidspanError

log = logging.getLogger(__name__)


def main() -> None:
    try:
        arguments = parse_arguments(sys.argv[1:])
        log_to_stderr(f"midspan {arguments['command']}")
        run_command(arguments)
    except MidspanError as error:
        log.error("error: %s", error)
        sys.exit(2)
    except ModuleNotFoundError as error:
        log.error("error: %s; install Midspan with its [all] extra", error)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python flushes standard output as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def settings_from(arguments: dict[str, Any]) -> Settings:
    check_variables()
    file = arguments.get("config") or os.environ.get("MIDSPAN_CONFIG")
    flags = {name: value for name, value in arguments.items() if name in Settings.model_fields}
    settings = read_settings(flags, Path(file) if file else None)
    check_flags(arguments["command"], settings, flags.keys())
    return settings


def run_command(arguments: dict[str, Any]) -> None:
    settings = settings_from(arguments)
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
            with interruptible():
                print_bench(settings, arguments)
        case "init":
            init(settings, arguments)
        case "doctor":
            with interruptible():
                sys.exit(print_doctor(settings, arguments["json"]))
        case "audit":
            die_of_interrupt()
            print_audit(settings, arguments)
        case "plan":
            die_of_interrupt()
            print_plan(settings, arguments)
        case "generate":
            sys.exit(generate(Server.named_in(settings), arguments))
        case "chat":
            chat(Server.named_in(settings), arguments)
        case "extract":
            sys.exit(extract(Server.named_in(settings), arguments))
        case "preview":
            print_preview(Server.named_in(settings), arguments)
        case "status":
            sys.exit(print_status(Server.named_in(settings), arguments["json"]))
        case "keys":
            manage_keys(settings, arguments)
        case "usage":
            print_usage(settings, arguments)
        case service:
            die_of_interrupt()
            from midspan.cli.serve import serve

            serve(service, settings)
