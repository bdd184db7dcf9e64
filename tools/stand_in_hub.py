"""Serves one model as the Hugging Face hub does, from this machine's cache, to containers that have no way out."""

import contextlib
import hashlib
import shutil
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from midspan.launcher.downloads import TEXT_FILES
from midspan.shared.loader.checkpoint import Checkpoint


def download(model: str) -> Path:
    """Its folder in the cache. A second time needs no network."""
    checkpoint = Checkpoint(model)
    for name in (*TEXT_FILES, *checkpoint.shards()):
        checkpoint.find(name)
    return checkpoint.file("config.json").parent


@contextlib.contextmanager
def hub(snapshot: Path, host: str, token: str) -> Iterator[str]:
    """Gives its URL. It has the model under every name, for those who present the token."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self) -> None:
            self._describe()

        def do_GET(self) -> None:
            if file := self._describe():
                with file.open("rb") as content, contextlib.suppress(ConnectionError):
                    shutil.copyfileobj(content, self.wfile)

        def _describe(self) -> Path | None:
            file = snapshot / Path(self.path).name
            if self.headers["Authorization"] != f"Bearer {token}":
                self._begin(401, {"X-Error-Code": "GatedRepo"})
                return None
            if not file.is_file():
                self._begin(404, {"X-Error-Code": "EntryNotFound"})
                return None
            tag = hashlib.sha256(file.name.encode()).hexdigest()
            self._begin(200, {"ETag": f'"{tag}"', "Content-Length": str(file.stat().st_size)})
            return file

        def _begin(self, status: int, headers: dict[str, str]) -> None:
            self.send_response_only(status)
            for name, value in ({"X-Repo-Commit": snapshot.name, "Content-Length": "0"} | headers).items():
                self.send_header(name, value)
            self.end_headers()

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()
