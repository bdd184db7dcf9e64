"""Every flag and variable acts or is refused by name, and no message steers the terminal."""

import re
import subprocess
import sys
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from processes import midspan
from torch_npu_stand_in import VERSION

from midspan import MidspanError
from midspan.cli import scope
from midspan.cli.arguments import COMMANDS, parse_arguments
from midspan.cli.main import settings_from
from midspan.shared.config.settings import Settings
from midspan.shared.config.sites import SERVICES

ROOT = Path(__file__).parents[2]


def settings_of(words):
    return settings_from(parse_arguments(words.split()))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("plan --http-port 9", "--http-port has no effect on `midspan plan`; it is for the gateway"),
        ("plan --edge-model a/b", "--edge-model has no effect on `midspan plan`"),
        ("plan --speculate ngram", "--speculate has no effect on a forecast"),
        ("cloud --draft-model a/b", "--draft-model has no effect on `midspan cloud`; it is for the edge"),
        ("cloud --edge-adapter a/b", "--edge-adapter has no effect"),
        ("cloud --wire int4", "--wire has no effect"),
        ("cloud --site a --sites b", "--site has no effect beside --sites"),
        ("edge --tp 2", "--tp has no effect on `midspan edge`; it is for the cloud"),
        ("edge --no-prefix-cache", "--prefix-cache has no effect on `midspan edge`; it is for the scheduler"),
        ("edge --nats-url nats://a:b@c --nats-credentials d", "--nats-credentials has no effect beside"),
        ("scheduler --services edge", "--services has no effect"),
        ("demo --api-key k", "--api-key has no effect"),
        ("audit FILE --rtt-ms 5", "--rtt-ms has no effect"),
        ("bench --nats-port 9", "--nats-port has no effect"),
        ("up --services cloud --draft-model a/b", "--draft-model has no effect on this `midspan up`"),
        ("up --draft-model a/b --speculate off", "--draft-model has no effect with --speculate off"),
        ("up --kv-spill-dir a", "--kv-spill-dir has no effect without --kv-spill-tokens"),
        ("up --unsplit --tp 2", "--tp has no effect .* --unsplit"),
        ("up --unsplit --edge-layers 2,2", "--edge-layers has no effect with --unsplit"),
        ("up --link-port 9", "--link-port has no effect without --link tls"),
        ("up --cloud-start-command wake", "--cloud-start-command has no effect without a cloud on another machine"),
        ("up --services edge --cloud-address a", "--cloud-address has no effect without --link tls"),
        ("up --leader a", "--leader has no effect without --hosts"),
        ("up --no-overlap --decode-batches 2", "--decode-batches has no effect with --no-overlap"),
        ("up --model . --revision v2", "--revision has no effect on the folder"),
        ("up --nats-url nats://a --data-dir b", "--data-dir has no effect with --nats-url"),
        ("status --nats-url nats://a --nats-port 9", "--nats-port has no effect beside --nats-url"),
    ],
)
def test_a_flag_that_cannot_act_is_refused_by_name(words, cause):
    with pytest.raises(MidspanError, match=cause):
        settings_of(words)


@pytest.mark.parametrize("service", SERVICES)
def test_every_service_takes_the_flags_that_a_cluster_shares(service, caplog):
    shared = "--model a/b --revision c --edge-layers 2,2 --dtype float32 --step-tokens 8 --link tls --device cpu"
    assert settings_of(f"{service} {shared}").step_tokens == 8
    assert ("--device has no effect" in caplog.text) == (service in ("gateway", "scheduler", "encoder"))


def test_a_file_and_the_environment_may_hold_other_commands_settings(tmp_path, monkeypatch, caplog):
    (file := tmp_path / "midspan.toml").write_text('http_port = 9\ndraft_model = "a/b"')
    monkeypatch.setenv("MIDSPAN_API_KEY", "k")
    assert settings_of(f"plan --config {file}").http_port == 9
    assert not caplog.messages
    settings_of(f"up --config {file} --speculate off")
    assert caplog.messages == ["the setting draft_model has no effect with --speculate off"]


def test_help_lists_only_what_acts_in_its_groups(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["cloud", "--help"])
    text = capsys.readouterr().out
    assert "--tp" in text.partition("\nParallelism:\n")[2].partition("\n\n")[0]
    assert "--draft-model" not in text and "Speculative decoding" not in text


def test_every_setting_has_a_reader_and_every_command_a_scope():
    assert scope.ACTING.keys() >= COMMANDS.keys()
    assert scope._read_by(scope._PROCESSES) | scope._LAUNCHER | {*scope.CLIENT_SETTINGS} >= Settings.model_fields.keys()


@pytest.mark.parametrize("service", SERVICES)
def test_a_service_takes_every_setting_that_its_code_reads(service):
    code = "".join(file.read_text() for file in (ROOT / "services" / service).glob("*.py"))
    read = set(re.findall(r"settings\.(\w+)", code)) & Settings.model_fields.keys()
    assert read and read <= scope.ACTING[service]


@pytest.mark.parametrize(
    "words", ["up --sites a --sites=b", "generate --file a --file b", "status --config a --config b"]
)
def test_a_second_value_does_not_silently_replace_the_first(words, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(words.split())
    assert f"{words.split()[1]} is given twice" in capsys.readouterr().err


def test_a_misspelt_variable_is_refused_without_its_value(monkeypatch):
    monkeypatch.setenv("MIDSPAN_APIKEY", "secret")
    with pytest.raises(MidspanError, match=r"^MIDSPAN_APIKEY is not a setting; did you mean MIDSPAN_API_KEY\?$"):
        settings_of("up")


def test_another_programs_variable_stops_nothing(monkeypatch, caplog):
    for name, value in {"SERVICE_HOST": "10.0.0.1", "PORT": "tcp://10.0.0.1:80", "HOME": "/opt"}.items():
        monkeypatch.setenv(f"MIDSPAN_{name}", value)
    settings_of("up")
    assert caplog.messages == ["MIDSPAN_HOME is not a setting, and has no effect"]


@pytest.mark.parametrize("words", [["status", "--\x1b[2J"], ["status", "--config", "\x1b[2J"]])
def test_an_error_shows_escapes_as_text(words):
    errors = midspan(*words).stderr
    assert r"\x1b[2J" in errors and "\x1b" not in errors


def test_log_lines_and_tracebacks_show_escapes_as_text():
    program = """
import logging, warnings
from midspan.cli.stderr import log_to_stderr
log_to_stderr("midspan edge")
logging.getLogger("nats").warning("%s", "a\\x1b[2J\\nmidspan edge: forged")
warnings.warn("b\\x1b[2J")
raise ValueError("c\\x1b[2J")
"""
    errors = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True).stderr
    time, _, rest = errors.partition(" ")
    assert abs(datetime.now(UTC) - datetime.fromisoformat(time)) < timedelta(minutes=5)
    assert rest.startswith("midspan edge: a\\x1b[2J\\nmidspan edge: forged\n")
    assert errors.count(r"\x1b[2J") >= 3 and "\x1b" not in errors


def test_the_npu_extra_allows_only_the_release_that_is_tested():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"torch_npu>={VERSION},<={VERSION}" in extras["npu"]
