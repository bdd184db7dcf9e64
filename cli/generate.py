"""The flags of `midspan generate` and `midspan chat`, and the requests that they stand for."""

import argparse
from pathlib import Path
from typing import Any

from midspan.cli.answer import print_answer
from midspan.shared.errors import MidspanError

OPTIONS = {
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "seed", "beam_width", "timeout_ms"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p", "length_penalty"), float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), float),
}


def add_option_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--system", metavar="TEXT", help="the system message")
    command.add_argument("--stop", action="append", metavar="TEXT", help="may be given several times")
    for option, kind in OPTIONS.items():
        command.add_argument(f"--{option.replace('_', '-')}", type=kind, metavar="N")


def add_generate_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("prompt", nargs="?", default=None, help="the user's message")
    command.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    command.add_argument("--file", type=Path, help="a JSONL file of requests, or - for standard input")
    command.add_argument("--concurrency", type=int, default=32, metavar="N", help="of a file's requests (%(default)s)")
    add_option_flags(command)


def options_of(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in (*OPTIONS, "stop")}


def opening_of(flags: dict[str, Any]) -> list[dict[str, str]]:
    return [{"role": "system", "content": flags["system"]}] if "system" in flags else []


def generate(url: str, flags: dict[str, Any]) -> int:
    """Returns the exit status."""

    def asking(text: str) -> dict[str, Any]:
        if "raw" in flags:
            return {"prompt": text}
        return {"prompt": None, "messages": [*opening_of(flags), {"role": "user", "content": text}]}

    if (flags["prompt"] is not None) == ("file" in flags):
        raise MidspanError("give a prompt or --file, and not both")
    if "raw" in flags and "system" in flags:
        raise MidspanError("--system needs the chat template, which --raw leaves out")
    if "file" not in flags:
        print_answer(url, **asking(flags["prompt"]), **options_of(flags))
        return 0
    from midspan.cli.prompt_file import answer_file

    return answer_file(url, flags["file"], flags["concurrency"], options_of(flags), asking)
