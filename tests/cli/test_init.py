import stat
import subprocess

import pytest
from processes import midspan

from midspan.cli.authority import certificate_in
from midspan.cli.main import _parser, _run
from midspan.cli.nats_server import find_nats_server
from midspan.shared.errors import MidspanError
from midspan.shared.ports import free_port
from midspan.shared.settings import Settings, read_settings_file


def init(*arguments):
    _run(vars(_parser().parse_args(["init", *map(str, arguments)])))


def settings(root, name):
    return read_settings_file(root / name / "midspan.toml")


def test_running_it_again_adds_revokes_and_renews_and_keeps_what_was_there(tmp_path):
    init(tmp_path, "--cloud", "gpu.example.org", "--sites", "a=4096,b", "--model", 'odd/"ü\\', "--edge-layers", "2,3")
    with (tmp_path / "cloud" / "midspan.toml").open("a") as file:
        file.write("threads = 3")
    first = {name: certificate_in(tmp_path / name) for name in ("cloud", "site-a", "site-b")}
    init(tmp_path, "--cloud", "[2001:db8::1]:9000", "--sites", "c=64", "--revoke", "site-b")
    assert settings(tmp_path, "cloud").quotas == {"a": 4096, "c": 64} == settings(tmp_path, "cloud-2").quotas
    assert settings(tmp_path, "cloud").threads == 3 and settings(tmp_path, "cloud-2").link_host == "::"
    assert {(one.model, one.edge_layers) for one in (settings(tmp_path, name) for name in ("site-c", "cloud-2"))} == {
        ('odd/"ü\\', (2, 3))
    }
    init(tmp_path, "--sites", "a", "--revoke", "site-a")
    assert [name for name, was in first.items() if certificate_in(tmp_path / name) != was] == ["site-a"]
    assert f"{first['site-a'].serial_number:x}" not in (tmp_path / "cloud" / "nats.conf").read_text()
    for name in ("cloud", "cloud-2", "site-a", "site-c"):
        subprocess.run(
            [find_nats_server(Settings().cache_dir), "-t", "-c", "nats.conf"], cwd=tmp_path / name, check=True
        )
    assert "[2001:db8::1]:8999" in (tmp_path / "site-a" / "nats.conf").read_text()
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*")} == {0o600}
    with pytest.raises(MidspanError, match="this deployment has another model"):
        init(tmp_path, "--sites", "d", "--model", "other/model")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --cloud HOST"),
        (["--cloud", 'a"b'], "each must look like HOST:PORT"),
        (["--cloud", "host:99999"], "each must look like HOST:PORT"),
        (["--cloud", "host", "--sites", "a.b"], "--sites cannot be 'a.b'"),
        (["--cloud", "host", "--sites", "a,a"], "different lower-case names"),
        (["--cloud", "host", "--site", "../up"], "--site cannot be"),
        (["--cloud", "host", "--days", "0"], "--days must be"),
        (["--cloud", "host", "--unsplit"], "no place in a deployment"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, flags, cause):
    with pytest.raises(MidspanError, match=cause):
        init(tmp_path, *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["up", "gateway"])
def test_a_gateway_refuses_to_listen_beyond_loopback_with_no_key(command):
    done = midspan(command, "--http-host", "0.0.0.0", "--http-port", free_port(), "--nats-port", free_port())
    assert done.returncode == 2 and "give --api-key, or --allow-unauthenticated gateway" in done.stderr
