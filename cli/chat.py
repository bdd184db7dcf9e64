"""`midspan chat`: a conversation in the terminal."""

import contextlib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from midspan.cli.answer import print_replies, summary
from midspan.cli.document_file import read_attachment, with_documents
from midspan.cli.generate import options_of, system_messages
from midspan.cli.other_models import chat_heading
from midspan.cli.server import Server
from midspan.shared.clients.client import Client
from midspan.shared.documents.reading import Document
from midspan.shared.host.text import printable
from midspan.shared.protocol.errors import MidspanError

HELP = (
    "/attach FILE adds a document to your next message, /new starts again, /stats shows the last answer's times,\n"
    "Ctrl-C stops an answer, and /exit or Ctrl-D leaves."
)


def chat(server: Server, flags: dict[str, Any]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing)
    documents = [read_attachment(path) for path in flags.get("attach", ())]
    with server.client() as client:
        print(f"{printable(chat_heading(client.status(), flags.get('model_name')))}\n{HELP}", file=sys.stderr)
        conversation = _Conversation(client, flags)
        conversation.documents = documents
        while (line := _next_line()) != "/exit":
            if line == "/new":
                conversation.restart()
            elif line == "/stats":
                print(conversation.last_summary, file=sys.stderr)
            elif line.startswith("/attach "):
                conversation.attach(line.removeprefix("/attach ").strip())
            elif re.fullmatch("/[a-z?]+", line):
                print(f"{line} is not a command. {HELP}", file=sys.stderr)
            elif line:
                conversation.ask(line)


class _Conversation:
    def __init__(self, client: Client, flags: dict[str, Any]) -> None:
        self._client = client
        self._flags = flags
        self.last_summary = "no answer has finished yet"
        self.restart()

    def restart(self) -> None:
        self._messages = system_messages(self._flags)
        self.documents: list[Document] = []
        """For the next message."""

    def attach(self, typed: str) -> None:
        """A terminal quotes the name of a file that is dropped on it, and a person may not."""
        names = [typed]
        if not os.path.lexists(os.path.expanduser(typed)):  # noqa: PTH111  (Path's raises for a user who is unknown)
            with contextlib.suppress(ValueError):
                names = shlex.split(typed)
        for name in names:
            try:
                document = read_attachment(Path(os.path.expanduser(name)))  # noqa: PTH111
            except MidspanError as error:
                print(f"error: {printable(error.message)}", file=sys.stderr)
                continue
            self.documents.append(document)
            print(f"attached {printable(document.name)}, {len(document.text):,} characters", file=sys.stderr)

    def ask(self, question: str) -> None:
        """An answer that is cut short stays in the history. A question that gets none does not."""
        messages = [*self._messages, {"role": "user", "content": with_documents(self.documents, question)}]
        answer = ""
        try:
            for reply in print_replies(self._client, None, messages=messages, **options_of(self._flags)):
                answer += reply.text
            self.last_summary = summary(reply).strip()
        except KeyboardInterrupt:
            pass
        except MidspanError as error:
            print(f"error: {printable(error.message)}", file=sys.stderr)
        print(flush=True)
        if answer:
            self._messages = [*messages, {"role": "assistant", "content": answer}]
            self.documents = []
        elif self.documents:
            print("the documents stay attached; /new drops them", file=sys.stderr)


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
