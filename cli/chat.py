"""`midspan chat`: a conversation in the terminal."""

import contextlib
import re
import sys
from typing import Any

from midspan.cli.answer import printed, summary
from midspan.cli.generate import opening_of, options_of
from midspan.shared.clients.client import Client
from midspan.shared.host.text import printable
from midspan.shared.protocol.errors import MidspanError

HELP = "/new starts again, /stats shows the last answer's times, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


def chat(url: str, flags: dict[str, Any]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing)
    with Client(url) as client:
        print(f"{printable(client.status()['model'])}\n{HELP}", file=sys.stderr)
        messages, times = opening_of(flags), "no answer has finished yet"
        while (line := _next_line()) != "/exit":
            if line == "/new":
                messages = opening_of(flags)
            elif line == "/stats":
                print(times.strip(), file=sys.stderr)
            elif re.fullmatch("/[a-z?]+", line):
                print(f"{line} is not a command. {HELP}", file=sys.stderr)
            elif line:
                asked, answer = [*messages, {"role": "user", "content": line}], ""
                try:
                    for reply in printed(client, None, messages=asked, **options_of(flags)):
                        answer += reply.text
                    times = summary(reply)
                except KeyboardInterrupt:
                    pass
                except MidspanError as error:
                    print(f"error: {printable(error.message)}", file=sys.stderr)
                print(flush=True)
                if answer:
                    messages = [*asked, {"role": "assistant", "content": answer}]


def _next_line() -> str:
    try:
        line = input("\n> " if sys.stdin.isatty() else "")
    except EOFError:
        return "/exit"
    except UnicodeDecodeError:
        raise MidspanError("the input is not in the terminal's encoding; UTF-16 never is") from None
    if "\0" in line:
        raise MidspanError("the input has NUL bytes, so it is UTF-16 or is not text")
    return line.removeprefix("\ufeff").strip()
