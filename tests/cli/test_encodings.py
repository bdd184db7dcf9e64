"""Wherever a user's text is read, a file in another encoding than UTF-8 is refused with the cause."""

import io
import sys

import pytest

from midspan import MidspanError
from midspan.cli.arguments import parse_arguments
from midspan.cli.main import run_command
from midspan.launcher.user_config import UserConfig
from midspan.shared.loader.checkpoint import Checkpoint

TEXT = '{\r\n"prompt": "Grüße"}\r\n'


def command(words):
    return lambda file: run_command(parse_arguments(words.format(file).split()))


READERS = {
    "settings": command("status --config {}"),
    "requests": command("generate --no-stdin --file {}"),
    "piped requests": command("generate --file -"),
    "piped text": command("generate --stdin"),
    "checkpoint": lambda file: Checkpoint(str(file.parent)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("encoding", "cause"), [("utf-16", "UTF-16"), ("utf-16-be", "UTF-16"), ("cp1252", "line 2 is not UTF-8")]
)
def test_the_message_names_the_encoding_or_the_line(tmp_path, monkeypatch, reader, encoding, cause):
    (file := tmp_path / "config.json").write_bytes(TEXT.encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
    with pytest.raises(MidspanError, match=f"cannot read .*{cause}.*save it as UTF-8"):
        READERS[reader](file)


def test_a_brokers_file_may_have_comments_in_a_code_page_but_not_be_utf_16(tmp_path):
    file = tmp_path / "nats.conf"
    file.write_bytes("# Grüße\nauthorization {}".encode("cp1252"))
    assert UserConfig(file).access_options == ["authorization"]
    file.write_bytes("authorization {}".encode("utf-16"))
    with pytest.raises(MidspanError, match="UTF-16"):
        UserConfig(file)
