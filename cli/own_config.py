"""What a --nats-config file sets, as far as that decides what Midspan may add to it."""

import re
from collections.abc import Iterator
from pathlib import Path

from midspan.cli.broker_config import premises_accounts
from midspan.shared.errors import MidspanError
from midspan.shared.settings import SITE_NAME

ACCESS_OPTIONS = {"accounts", "authorization", "no_auth_user", "operator", "operators", "cluster", "gateway"}
ACCESS_OPTIONS |= {"leaf", "leafnodes", "system_account", "trusted", "trusted_keys"}
"""With one of these, the file says who may connect, or joins other brokers, whose accounts must match."""
MAX_INCLUDE_DEPTH = 8
_TOKEN = re.compile(r"""(?:\#|//).*|"(?:\\.|[^"\\])*"|'[^']*'|[{}\[\]]|[^\s{}\[\]:=,;"']+(?:://[^\s,;\]}]*)?""")


def _tokens(text: str) -> list[str]:
    return [token for token in _TOKEN.findall(text) if not token.startswith(("#", "//"))]


def _words(file: Path, depth: int = 0, includes: int = 0) -> Iterator[tuple[int, str]]:
    """Keys and values alike, each with its depth in brackets. Included files count, and comments do not."""
    try:
        text = file.read_text("utf-8", "replace")
    except OSError as error:
        raise MidspanError(f"cannot read {file}, for --nats-config: {error.strerror}") from None
    tokens = _tokens(text)
    if tokens[:1] == ["{"]:  # The whole file is a JSON object.
        depth -= 1
    previous = ""
    for token in tokens:
        word = token.strip("\"'")
        if token in ("{", "["):
            depth += 1
        elif token in ("}", "]"):
            depth -= 1
        elif previous == "include":
            if includes == MAX_INCLUDE_DEPTH:
                raise MidspanError(f"the includes of --nats-config go more than {MAX_INCLUDE_DEPTH} deep, at {file}")
            yield from _words(file.parent / word, depth, includes + 1)
        else:
            yield depth, word.lower()
        previous = token.lower()


class OwnConfig:
    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise MidspanError(f"--nats-config {file} is not a file")
        words = list(_words(file))
        self.words = {word for _, word in words}
        options = {word for depth, word in words if depth == 0}
        self.site = _site_of(file.read_text("utf-8", "replace"))
        """The site, if the file has the accounts that `midspan init` writes for one."""
        if self.site:
            options -= {"accounts", "no_auth_user", "leafnodes"}
        self.access_options = sorted(options & ACCESS_OPTIONS)


def _site_of(text: str) -> str | None:
    named = re.search(rf"midspan\.span\.({SITE_NAME})\.up", text)
    if named and " ".join(_tokens(premises_accounts(named[1]))) in " ".join(_tokens(text)):
        return named[1]
    return None
