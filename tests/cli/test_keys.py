"""`midspan keys` and `midspan usage`, and the files that they read."""

import json
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from midspan import MidspanError
from midspan.cli.arguments import parse_arguments
from midspan.cli.keys import add_key
from midspan.cli.main import run_command
from midspan.shared.access.keyring import Keyring, keyring_of
from midspan.shared.access.keys_file import read_keys
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.identity import proof_of


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.json"


@pytest.fixture
def keys(file, capsys):
    def run(action, *words):
        run_command(parse_arguments(["keys", action, "--keys-file", str(file), *words]))
        return capsys.readouterr().out

    return run


def test_a_key_is_printed_alone_and_once_and_counts_until_it_is_revoked(keys, file):
    (key,) = keys("add", "Zoë", "--max-requests", "2", "--models", "a, b", "--best-priority", "-3").splitlines()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    keyring = Keyring(file, None)
    assert keyring.find(proof_of(key)).models == ["a", "b"]
    assert not [secret for secret in (key, proof_of(key)) if secret in file.read_text() + keys("list")]
    file.chmod(0o640)
    keys("set", "Zoe\u0308", "--models", "any", "--may-opt-out")
    name, _, *limits = keys("list").splitlines()[1].split()
    assert (name, limits) == ("Zoë", ["any", "2", "-3", "any", "yes"])
    assert json.loads(keys("list", "--json"))["keys"][0]["max_requests"] == 2
    owner = keyring.find(proof_of(key)).owner
    assert keys("revoke", "Zoë") == "" and keyring.find(proof_of(key)) is None
    assert json.loads(keys("list", "--json")) == {"keys": []}
    assert keyring.find(proof_of(keys("add", "Zoë").strip())).owner != owner
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_keys_that_are_added_at_once_are_all_kept(file):
    with ThreadPoolExecutor(8) as pool:
        added = list(pool.map(lambda number: add_key(file, f"person {number}", {}), range(24)))
    keyring = Keyring(file, None)
    assert [keyring.find(proof_of(key)).name for key in added] == [f"person {number}" for number in range(24)]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["add", "ANNA"], "named 'anna' already"),
        (["add"], "needs a NAME"),
        (["add", "a\nb"], "all printable"),
        (["add", "(api-key)"], "start with a letter"),
        (["add", "ben", "--max-requests", "0"], "--max-requests cannot be 0"),
        (["add", "ben", "--models", "a,"], "--models cannot be"),
        (["revoke", "ben"], "no key is named 'ben'"),
        (["revoke", "anna", "--models", "a"], "--models has no effect"),
        (["set", "anna"], "needs one of"),
    ],
)
def test_a_command_that_is_refused_changes_nothing(keys, file, words, cause):
    add_key(file, "anna", {})
    before = file.read_bytes()
    with pytest.raises(MidspanError, match=cause):
        keys(*words)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: "", "truncated"),
        (lambda text: text.replace('"version": 1', '"version": 2, "new": 1'), "has version 2"),
        (lambda text: text.replace("max_requests", "max_request"), "unknown field `max_request`"),
        (lambda text: text.replace("ben", "anna"), "name or the hash of another"),
    ],
)
def test_a_damaged_file_stops_a_start_and_is_not_written_over(file, change, cause):
    add_key(file, "anna", {"max_requests": 1})
    add_key(file, "ben", {})
    file.write_text(damaged := change(file.read_text()))
    for use in (lambda: Keyring(file, "sesame"), lambda: add_key(file, "cleo", {})):
        with pytest.raises(MidspanError, match=cause):
            use()
    assert file.read_text() == damaged


def test_a_server_refuses_a_missing_file_and_a_named_key_as_its_api_key(file):
    with pytest.raises(MidspanError, match="does not exist; `midspan keys add NAME` makes it"):
        read_keys(file)
    with pytest.raises(MidspanError, match="would escape its limits"):
        keyring_of(Settings(keys_file=file, api_key=add_key(file, "anna", {})))


def test_usage_goes_by_local_days_over_all_the_files_and_names_a_line_that_it_cannot_read(tmp_path, capsys, caplog):
    def line(hour, status, **rest):
        fields = {"version": 1, "time": f"2026-03-01T{hour}:30:00Z", "key": "anna", "route": "/", "status": status}
        return json.dumps(fields | rest) + "\n"

    (log := tmp_path / "access.jsonl").write_text(line(23, 503) + '{"version": 1, "ti\n' + line(23, 429, count=7))
    (tmp_path / "access.jsonl.1").write_text(line(21, 200, prompt_tokens=1000) + line(22, 499, prompt_tokens=5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        run_command(parse_arguments(["usage", "--data-dir", str(tmp_path)]))
    time.tzset()
    rows = [" ".join(row.split()) for row in capsys.readouterr().out.splitlines()[1:]]
    assert rows == ["2026-03-01 anna 2 0 0 1,005 0 0", "2026-03-02 anna 8 7 1 0 0 0"]
    assert f"1 unreadable lines of {log}, from line 2" in caplog.text
    log.write_text('{"version": 2}')
    with pytest.raises(MidspanError, match="has version 2"):
        run_command(parse_arguments(["usage", "--access-log", str(log)]))
