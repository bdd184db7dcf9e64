import hashlib
import io
import os
import socket
import subprocess
import tarfile
import time

import pytest
from processes import program
from servers import http_server

from midspan import MidspanError
from midspan.launcher import nats_server
from midspan.launcher.nats_server import Suite, find_nats_server, version_of
from midspan.shared.config.settings import Settings


def script(version):
    return f"#!/bin/sh\necho nats-server: v{version}\n".encode()


def install(folder, content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nats-server").write_bytes(content)
    (folder / "nats-server").chmod(0o755)
    return folder / "nats-server"


@pytest.fixture
def release(monkeypatch, tmp_path):
    """A machine with no broker and no package manager, and a release page on loopback. Gives the requests to it."""
    target = nats_server.release_platform()
    name = f"nats-server-v{nats_server.VERSION}-{target}"
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(install(tmp_path / "release", script("2.14.5")), f"{name}/nats-server")
    requests = []

    def answer(_, path, __):
        requests.append(path)
        return (200, {}, packed.getvalue()) if path == f"/v{nats_server.VERSION}/{name}.tar.gz" else (404, {}, b"")

    monkeypatch.setattr(nats_server, "CHECKSUMS", {target: hashlib.sha256(packed.getvalue()).hexdigest()})
    monkeypatch.setattr(nats_server, "SYSTEM_FOLDERS", ())
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    with http_server(answer) as url:
        monkeypatch.setattr(nats_server, "RELEASES", url)
        yield requests


def test_the_version_of_a_real_broker_is_read():
    assert (2, 10, 27) <= version_of(find_nats_server(Settings().cache_dir)) < (3, 0)


def test_the_release_is_downloaded_once(release, tmp_path):
    assert version_of(find_nats_server(tmp_path)) == (2, 14, 5)
    assert find_nats_server(tmp_path) == tmp_path / "bin" / "nats-server"
    assert len(release) == 1


@pytest.mark.parametrize(
    "content", [*map(script, ["2.9.10", "2.10.26", "2.11.0"]), b"\x7fELF of another machine", b"#!/bin/sh\nexit 1\n"]
)
def test_an_old_or_broken_broker_is_passed_over_on_the_path_and_replaced_in_the_cache(release, tmp_path, content):
    on_path = install(tmp_path / "path", content)
    cached = install(tmp_path / "bin", content)
    assert find_nats_server(tmp_path) == cached
    assert version_of(cached) == (2, 14, 5)
    assert on_path.read_bytes() == content


def test_a_recent_broker_behind_an_old_one_on_the_path_is_used(release, monkeypatch, tmp_path):
    install(tmp_path / "first", script("2.9.25"))
    recent = install(tmp_path / "second", script("2.12.0-RC.1"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'first'}:{tmp_path / 'second'}")
    assert find_nats_server(tmp_path) == recent
    assert not release


def test_a_download_with_another_checksum_is_refused_and_not_kept(release, monkeypatch, tmp_path):
    monkeypatch.setattr(nats_server, "CHECKSUMS", {nats_server.release_platform(): "0" * 64})
    with pytest.raises(MidspanError, match=r"2\.10\.27 or later .* does not match its pinned checksum"):
        find_nats_server(tmp_path)
    assert not list((tmp_path / "bin").iterdir())


def test_a_silent_host_is_given_up_on(release, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(nats_server, "RELEASES", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(nats_server, "MAX_SILENCE_SECONDS", 0.1)
        began = time.monotonic()
        with pytest.raises(MidspanError, match="timed out; there is no apt"):
            find_nats_server(tmp_path)
        assert time.monotonic() - began < 5


class Mirror:
    """A signed archive in a folder, and the only source of the real apt."""

    def __init__(self, folder):
        self.folder = folder
        self.keyring = folder / "keyring.gpg"
        (folder / "keys").mkdir(mode=0o700, parents=True)
        self._gpg = [program("gpg"), "--homedir", folder / "keys", "--batch", "--quiet", "--passphrase", ""]
        for name in ("archive", "stranger"):
            subprocess.run([*self._gpg, "--quick-generate-key", name, "ed25519"], check=True, capture_output=True)
        subprocess.run([*self._gpg, "--output", self.keyring, "--export", "archive"], check=True)

    def publish(self, label, suite, component, version, signer="archive"):
        tree = self.folder / "trees" / suite
        install(tree / "usr" / "sbin", script(version))
        control = f"Package: nats-server\nVersion: {version}\nArchitecture: all\nMaintainer: a\nDescription: b\n"
        (tree / "DEBIAN").mkdir()
        (tree / "DEBIAN" / "control").write_text(control)
        package = self.folder / f"{suite}.deb"
        subprocess.run(["dpkg-deb", "--build", tree, package], check=True, capture_output=True)
        dist = self.folder / "dists" / suite
        index = dist / component / "binary-all" / "Packages"
        index.parent.mkdir(parents=True)
        index.write_text(f"{control}Filename: {package.name}\nSize: {package.stat().st_size}\nSHA256: {sha(package)}\n")
        (dist / "Release").write_text(
            f"Label: {label}\nSuite: {suite}\nDate: Mon, 01 Jan 2024 00:00:00 UTC\n"
            f"SHA256:\n {sha(index)} {index.stat().st_size} {index.relative_to(dist)}\n"
        )
        sign = ["--local-user", signer, "--output", dist / "InRelease", "--clearsign", dist / "Release"]
        subprocess.run([*self._gpg, *sign], check=True)


def sha(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """On a machine of the suite `old`, which is pinned to it and has a dead source too. No release is pinned."""
    program("apt-get")
    mirror = Mirror(tmp_path / "mirror")
    etc = tmp_path / "etc"
    (etc / "apt.conf.d").mkdir(parents=True)
    (etc / "sources.list").write_text(
        f"deb copy:{tmp_path}/gone old main\ndeb [signed-by={mirror.keyring}] copy:{mirror.folder} old main\n"
    )
    (etc / "preferences").write_text("Package: *\nPin: release a=trixie\nPin-Priority: -1\n")
    (etc / "apt.conf").write_text(
        f'Dir::Etc "{etc}"; Dir::State::status "{os.devnull}"; APT::Default-Release "old"; APT::Sandbox::User "root";'
    )
    monkeypatch.setenv("APT_CONFIG", str(etc / "apt.conf"))
    monkeypatch.setattr(nats_server, "CHECKSUMS", {})
    monkeypatch.setattr(nats_server, "installed_nats_server", lambda cache: None)
    for label, suite in nats_server.LATER_SUITES.items():
        monkeypatch.setitem(nats_server.LATER_SUITES, label, Suite(suite.name, suite.component, str(mirror.keyring)))
    yield mirror
    subprocess.run(["gpgconf", "--homedir", mirror.folder / "keys", "--kill", "gpg-agent"], check=True)


@pytest.mark.parametrize(
    ("label", "suite", "component"), [("Debian", "trixie", "main"), ("Ubuntu", "resolute", "universe")]
)
def test_an_old_system_gets_the_package_of_a_later_suite_from_its_own_mirror(mirror, tmp_path, label, suite, component):
    mirror.publish(label, "old", "main", "2.9.10")
    mirror.publish(label, suite, component, "2.10.27")
    assert version_of(find_nats_server(tmp_path)) == (2, 10, 27)
    assert [file.name for file in (tmp_path / "bin").iterdir()] == ["nats-server"]


def test_the_systems_own_package_is_taken_if_it_is_recent(mirror, tmp_path):
    mirror.publish("Debian", "old", "main", "2.11.1")
    mirror.publish("Debian", "trixie", "main", "2.10.27")
    assert version_of(find_nats_server(tmp_path)) == (2, 11, 1)


def test_a_later_suite_that_a_stranger_signed_is_refused(mirror, tmp_path):
    mirror.publish("Debian", "old", "main", "2.9.10")
    mirror.publish("Debian", "trixie", "main", "2.10.27", signer="stranger")
    with pytest.raises(MidspanError, match="is not signed"):
        find_nats_server(tmp_path)
    assert not list((tmp_path / "bin").iterdir())


def test_the_release_comes_before_apt(mirror, monkeypatch, tmp_path, request):
    mirror.publish("Debian", "old", "main", "2.11.1")
    path = os.environ["PATH"]
    request.getfixturevalue("release")
    monkeypatch.setenv("PATH", path)
    assert version_of(find_nats_server(tmp_path)) == (2, 14, 5)
