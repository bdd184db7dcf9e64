"""The gateway's shell: its routes."""

import asyncio
import base64
import contextlib
import hashlib
import re
from importlib.resources import files
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from midspan.services.gateway.anthropic.messages import Messages
from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.dialect import Dialect
from midspan.services.gateway.exchange import Exchange, json_response
from midspan.services.gateway.guard import Guard
from midspan.services.gateway.metrics import Metrics
from midspan.services.gateway.openai.chat import Chat
from midspan.services.gateway.openai.completions import Completions
from midspan.services.gateway.server import Server
from midspan.shared.clients.client import AsyncClient
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.tracing.tracer import Tracer
from midspan.shared.transport.ports import listen_for_http

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/messages": Messages,
}


class Gateway:
    def __init__(self, settings: Settings, tracer: Tracer) -> None:
        self._settings = settings
        self._client = client = AsyncClient(settings.client_url, recovery_timeout=settings.recovery_timeout)
        self._guard, self._metrics = Guard(settings), Metrics()
        self._catalogue = Catalogue(client, settings.served_model_name)
        self._page = files("midspan.services.gateway").joinpath("page.html").read_text("utf-8")
        shared = client, self._guard, self._catalogue, self._metrics, tracer
        self.app = Starlette(
            routes=[
                *(
                    Route(path, Exchange(path, dialect, *shared), methods=["POST"])
                    for path, dialect in DIALECTS.items()
                ),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/health", self._health),
                Route("/metrics", self._measurements),
                Route("/", self._front),
                Route("/page/status", self._page_status),
            ],
            exception_handlers={MidspanError: _refuse, HTTPException: _refuse},
        )
        self._server = Server(self.app)

    async def serve(self) -> None:
        listener = listen_for_http(self._settings)
        try:
            await self._server.serve_on(listener)
        finally:
            await asyncio.sleep(0.05)  # The requests that it has cut short cancel their jobs.
            await self._client.close()

    async def drain(self) -> None:
        await self._server.drain()

    async def _models(self, request: Request) -> Response:
        self._guard.admit(request)
        return json_response(
            {"object": "list", "data": list(map(self._catalogue.describe, await self._catalogue.names()))}
        )

    async def _model(self, request: Request) -> Response:
        self._guard.admit(request)
        return json_response(self._catalogue.describe(await self._catalogue.resolve(request.path_params["name"])))

    async def _status(self) -> dict[str, Any] | None:
        with contextlib.suppress(MidspanError):
            return await self._client.status()
        return None

    async def _health(self, _: Request) -> Response:
        """It needs no key, so it says no more than this."""
        ready = bool((status := await self._status()) and status["ready"])
        return json_response({"ready": ready}, 200 if ready else 503)

    async def _measurements(self, request: Request) -> Response:
        self._guard.admit(request)
        return Response(self._metrics.render(await self._status()), media_type=CONTENT_TYPE_LATEST)

    async def _front(self, _: Request) -> Response:
        """Only the page's own script and style may run, whatever ends up in it."""
        policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
        for kind, source in re.findall(r"<(script|style)>(.*?)</\1>", self._page, re.DOTALL):
            policy += f"; {kind}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
        return HTMLResponse(self._page, headers={"content-security-policy": policy})

    async def _page_status(self, request: Request) -> Response:
        self._guard.admit(request)
        return json_response(await self._client.status() | {"jaeger_url": self._settings.jaeger_url.rstrip("/")})


async def _refuse(request: Request, error: Exception) -> Response:
    allowed = {}
    if isinstance(error, HTTPException):
        code, allowed = "not_found" if error.status_code == 404 else "method_not_allowed", dict(error.headers or {})
        error = MidspanError(f"there is no route {request.method} {request.scope['path'][:200]}", code)
    assert isinstance(error, MidspanError)
    refusal = (Messages if request.scope["path"].startswith("/v1/messages") else Chat).refuse(error)
    response = json_response(refusal.body, refusal.status)
    response.headers.update(allowed)
    return response
