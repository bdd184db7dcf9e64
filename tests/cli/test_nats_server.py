import hashlib
import io
import subprocess
import tarfile

import pytest
from servers import http_server

from midspan import MidspanError
from midspan.cli import nats_server


@pytest.fixture
def release(monkeypatch, tmp_path):
    """A machine with no broker and no package manager, and a release page on loopback."""
    target, packed, program = nats_server.release_platform(), io.BytesIO(), b"#!/bin/sh\necho released\n"
    name = f"nats-server-v{nats_server.VERSION}-{target}"
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        entry = tarfile.TarInfo(f"{name}/nats-server")
        entry.size = len(program)
        archive.addfile(entry, io.BytesIO(program))
    requests = []

    def answer(_, path, __):
        requests.append(path)
        return (200, {}, packed.getvalue()) if path == f"/v{nats_server.VERSION}/{name}.tar.gz" else (404, {}, b"")

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(nats_server, "SYSTEM_FOLDERS", ())
    with http_server(answer) as url:
        monkeypatch.setattr(nats_server, "RELEASES", url)
        yield {target: hashlib.sha256(packed.getvalue()).hexdigest()}, requests


def test_the_release_is_downloaded_once(release, monkeypatch, tmp_path):
    checksums, requests = release
    monkeypatch.setattr(nats_server, "CHECKSUMS", checksums)
    assert subprocess.check_output(nats_server.find_nats_server(tmp_path)) == b"released\n"
    assert nats_server.find_nats_server(tmp_path) == tmp_path / "bin" / "nats-server" and len(requests) == 1


def test_a_download_with_another_checksum_is_refused_and_not_kept(release, tmp_path):
    with pytest.raises(MidspanError, match="does not match its pinned checksum"):
        nats_server.find_nats_server(tmp_path)
    assert not list((tmp_path / "bin").iterdir())
