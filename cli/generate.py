"""The flags of `midspan generate` and `midspan chat`, and the requests that they stand for."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import Any

from midspan.cli import piped
from midspan.cli.answer import print_answer
from midspan.cli.document_file import read_attachment, with_documents
from midspan.cli.server import Server
from midspan.shared.config.group import flag_of
from midspan.shared.protocol.errors import MidspanError

log = logging.getLogger(__name__)

OPTIONS = {
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "seed", "beam_width", "timeout_ms"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p", "length_penalty"), float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), float),
}


def add_option_flags(command: argparse.ArgumentParser) -> None:
    # Its value is kept apart from the setting of the same name, which says what a cluster loads.
    command.add_argument("--model", dest="model_name", metavar="NAME", help="the served model that is to answer")
    command.add_argument("--system", metavar="TEXT", help="the system message")
    command.add_argument("--stop", action="append", metavar="TEXT", help="may be given several times")
    for option, kind in OPTIONS.items():
        command.add_argument(flag_of(option), type=kind, metavar="N")


def add_chat_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--attach", action="append", type=Path, metavar="FILE", help="a PDF, DOCX or text; may be given several times"
    )
    add_option_flags(command)


def add_generate_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("prompt", nargs="?", default=None, help="the user's message, after any text that is piped in")
    command.add_argument(
        "--stdin", action=argparse.BooleanOptionalAction, help="wait for standard input, or leave it (if it is piped)"
    )
    command.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    command.add_argument("--file", type=Path, help="a JSONL or JSON file of requests, or - for standard input")
    command.add_argument("--concurrency", type=int, default=32, metavar="N", help="of a file's requests (%(default)s)")
    add_chat_flags(command)


def options_of(flags: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in flags.items() if name in (*OPTIONS, "stop")}
    if "model_name" in flags:
        options["model"] = flags["model_name"]
    return options


def system_messages(flags: dict[str, Any]) -> list[dict[str, str]]:
    return [{"role": "system", "content": flags["system"]}] if "system" in flags else []


def generate(server: Server, flags: dict[str, Any]) -> int:
    """Returns the exit status."""
    if "raw" in flags and "system" in flags:
        raise MidspanError("--system needs the chat template, which --raw leaves out")
    if "file" in flags:
        return _answer_file(server, flags)
    if "concurrency" in flags["typed"]:
        raise MidspanError("--concurrency has no effect without --file")
    _answer_prompt(server, flags)
    return 0


def _answer_file(server: Server, flags: dict[str, Any]) -> int:
    from midspan.cli.answer_file import answer_file

    if flags["prompt"] is not None:
        raise MidspanError("give a prompt or --file, and not both")
    if "attach" in flags:
        raise MidspanError("--attach adds to one prompt; for many documents, see `midspan extract`")
    if flags.get("stdin"):
        raise MidspanError("--stdin adds to a prompt; for a file of requests on standard input, give --file -")
    reads_stdin = str(flags["file"]) in ("-", "/dev/stdin", "/dev/fd/0")
    if not reads_stdin and "stdin" not in flags and piped.has_unread_text():
        log.warning("standard input has no part in the requests of --file %s", flags["file"])
    return answer_file(server, flags["file"], flags["concurrency"], options_of(flags), partial(_request, flags))


def _answer_prompt(server: Server, flags: dict[str, Any]) -> None:
    argument = None if flags["prompt"] == "-" else flags["prompt"]
    reads_stdin = _should_read_stdin(flags)
    text = piped.read_piped() if reads_stdin else ""
    if text.strip() and argument:
        prompt = f"{text.rstrip()}\n\n{argument}"
    elif text.strip():
        prompt = text if "raw" in flags else text.rstrip()
    elif argument is not None:
        prompt = argument
    else:
        raise MidspanError("give a prompt or --file, or pipe a text in")
    prompt = with_documents([read_attachment(path) for path in flags.get("attach", ())], prompt)
    print_answer(server, **_request(flags, prompt), **options_of(flags))

    # A pipe that was silent at first may have been meant for us after all.
    was_passed_over = not reads_stdin and "stdin" not in flags
    if was_passed_over and piped.has_unread_text() and not piped.is_file():
        raise MidspanError("text came on standard input after the prompt had gone without it; give --stdin")


def _should_read_stdin(flags: dict[str, Any]) -> bool:
    if "stdin" in flags:
        return bool(flags["stdin"])
    if flags["prompt"] == "-":
        return True
    if flags["prompt"] is None:
        return piped.is_piped()
    return piped.is_piped() and piped.is_meant_for_us()


def _request(flags: dict[str, Any], entry: str | dict[str, Any]) -> dict[str, Any]:
    """A string stands for PROMPT. An object keeps its own system message, if it has one."""
    if isinstance(entry, str):
        if "raw" in flags:
            return {"prompt": entry}
        return {"prompt": None, "messages": [*system_messages(flags), {"role": "user", "content": entry}]}
    if "system" not in flags:
        return entry
    for field in ("prompt", "prompt_token_ids"):
        if field in entry:
            reason = f"--system needs the chat template, which `{field}` leaves out; give `messages` or a string"
            raise MidspanError(reason, "invalid_request")
    messages = entry.get("messages")
    if not isinstance(messages, list) or not messages:
        return entry  # The scheduler says what is wrong with it.
    if any(isinstance(message, dict) and message.get("role") in ("system", "developer") for message in messages):
        return entry
    return entry | {"messages": [*system_messages(flags), *messages]}
