"""The web page's routes: its files, and the status that it polls."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from midspan.services.gateway.dialect import Json
from midspan.services.gateway.exchange import json_response
from midspan.services.gateway.guard import Guard
from midspan.shared.access.keys_file import Key
from midspan.shared.clients.client import AsyncClient
from midspan.shared.config.settings import Settings

MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # Only the sanitiser may turn a string into elements.
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    # A browser would otherwise look up the host of a link in an answer, and a host's name can carry text.
    "x-dns-prefetch-control": "off",
    # The browser asks each time, so that it never mixes the modules of two releases.
    "cache-control": "no-cache",
}


@dataclass(frozen=True)
class Asset:
    content: bytes
    media_type: str

    def respond(self, request: Request) -> Response:
        tag = f'"{hashlib.sha256(self.content).hexdigest()[:32]}"'
        headers = HEADERS | {"etag": tag}
        if request.headers.get("if-none-match") == tag:
            return Response(status_code=304, headers=headers)
        return Response(self.content, headers=headers, media_type=self.media_type)


def page_routes(settings: Settings, client: AsyncClient, guard: Guard) -> list[Route]:
    """The files need no key, since it is the page that asks for one."""
    assets = _read_assets(Path(__file__).parent)
    index = assets.pop("index.html")

    async def show_index(request: Request) -> Response:
        return index.respond(request)

    async def show_asset(request: Request) -> Response:
        asset = assets.get(request.path_params["file"])
        if asset is None:
            raise HTTPException(404)
        return asset.respond(request)

    async def show_status(request: Request) -> Response:
        key = guard.admit(request).key
        status = await client.status()
        status["chat_models"] = chat_models(status, settings, key)
        status["jaeger_url"] = settings.jaeger_url.rstrip("/")
        status["max_body_mb"] = settings.max_body_mb
        return json_response(status)

    return [Route("/", show_index), Route("/page/status", show_status), Route("/page/{file:path}", show_asset)]


def chat_models(status: Json, settings: Settings, key: Key | None) -> list[Json]:
    """Those that the key may use. Unlike /v1/models, this gives a model once however many names it has."""

    def is_allowed(name: str) -> bool:
        return key is None or key.may_use(name)

    models = []
    if name := next(filter(is_allowed, settings.served_names(status["model"])), None):
        main = {
            "name": name,
            "runs_on": "split" if status["edge_layers"] else "premises",
            "pseudonyms": status["pseudonyms"],
            "problem": status["problem"],
            "max_tokens": status["max_sequence_tokens"] or status["context_tokens"],
        }
        models.append(main)
    for other in status["models"]:
        if other["kind"] == "chat" and is_allowed(other["name"]):
            models.append(other | {"pseudonyms": False})
    return models


def _read_assets(folder: Path) -> dict[str, Asset]:
    """They are read once, so an upgrade on disk cannot give a running gateway a page that it does not fit."""
    return {
        file.relative_to(folder).as_posix(): Asset(file.read_bytes(), MEDIA_TYPES[file.suffix])
        for file in folder.rglob("*")
        if file.suffix in MEDIA_TYPES
    }
