"""A download that fails says why, and leaves nothing that a later start would take for the file."""

import hashlib
import os
import resource
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

FILES = {"config.json": b"{}", "model.safetensors": bytes(range(256)) * 4096}
FETCH = """
import sys, time
from midspan import MidspanError
from midspan.shared.loader.checkpoint import Checkpoint
time.sleep = lambda _: None  # The hub's client waits between its tries.
try:
    sys.stdout.buffer.write(Checkpoint("some/model").file("model.safetensors").read_bytes())
except MidspanError as error:
    sys.exit(f"refused: {error}")
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = FILES.get(self.path.rpartition("/")[2], b"")
        first = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(404 if not content else 206 if first else 200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content) - first))
        self.end_headers()
        return content[first : self.server.cut_at]

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("fault", "cause"), [("cut", "without sending complete"), ("full", "File too large")])
def test_a_cut_off_download_or_a_full_disk_is_named_and_the_next_try_gets_the_whole_file(tmp_path, fault, cause):
    def fetch(most_bytes=None):
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        return subprocess.run(
            [sys.executable, "-P", "-c", FETCH],
            env={name: value for name, value in os.environ.items() if not name.startswith("HF_")} | own,
            preexec_fn=most_bytes and (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))),
            capture_output=True,
            timeout=120,
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.cut_at = 300_000 if fault == "cut" else None
        refusal = fetch(300_000 if fault == "full" else None).stderr.decode().splitlines()[-1]
        assert refusal.startswith("refused: cannot get model.safetensors") and cause in refusal
        hub.cut_at = None
        assert fetch().stdout == FILES["model.safetensors"]
        hub.shutdown()


def test_a_file_that_a_mirror_lacks_is_not_asked_for_again(tmp_path):
    program = FETCH.replace('.file("model.safetensors").read_bytes()', '.find("absent/file.json") or b"missing"')

    def find():
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | own
        return subprocess.check_output([sys.executable, "-P", "-c", program], env=environment, timeout=120)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.cut_at = None
        assert find() == b"missing"
        hub.shutdown()
    assert find() == b"missing"
