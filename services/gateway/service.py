"""The gateway service: its routes."""

import asyncio
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from midspan.services.gateway.anthropic.messages import Messages
from midspan.services.gateway.batches.batch_routes import Batches
from midspan.services.gateway.batches.routes import storage_routes
from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.dialect import Dialect, Json
from midspan.services.gateway.documents import documents
from midspan.services.gateway.exchange import NOTES_HEADER, Exchange, json_response, refusal_response
from midspan.services.gateway.guard import Guard
from midspan.services.gateway.job_api import job_api_routes
from midspan.services.gateway.metrics import Metrics, cause_of
from midspan.services.gateway.openai.chat import Chat
from midspan.services.gateway.openai.completions import Completions
from midspan.services.gateway.openai.responses import Responses
from midspan.services.gateway.page.routes import page_routes
from midspan.services.gateway.plain_route import PlainRoute
from midspan.services.gateway.relay import Relay
from midspan.services.gateway.retrieval import embeddings, rerank
from midspan.services.gateway.server import Server
from midspan.services.gateway.tokenizing import Tokenizing
from midspan.services.gateway.visit import VisitLog, visit_of
from midspan.shared.access.access_log import AccessLog
from midspan.shared.clients.client import AsyncClient
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import PreviewRequest, decode_body
from midspan.shared.tracing.tracer import Tracer
from midspan.shared.transport.expiry import HTTPS_RENEWAL, ExpiryLog
from midspan.shared.transport.https import https_certificate, listen_for_http

EXPIRY_CHECK_SECONDS = 3600
DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}


class Gateway:
    def __init__(self, settings: Settings, tracer: Tracer) -> None:
        self._settings = settings
        self._client = AsyncClient(settings.client_url, recovery_timeout=settings.recovery_timeout)
        self._guard = Guard(settings)
        self._metrics = Metrics()
        self._certificate = https_certificate(settings)
        self._catalogue = Catalogue(self._client, settings)
        self._batches = Batches(self._catalogue)
        self._access_log = AccessLog(settings)
        generating_routes = []
        for path, dialect in DIALECTS.items():
            exchange = Exchange(path, dialect, self._client, self._guard, self._catalogue, self._metrics, tracer)
            generating_routes.append(Route(path, exchange, methods=["POST"]))
        plain_routes = []
        tokenizing = Tokenizing(self._catalogue)
        for path, answer in (
            ("/v1/embeddings", embeddings),
            ("/v1/rerank", rerank),
            ("/v1/preview", _preview),
            ("/v1/documents", documents),
            ("/v1/messages/count_tokens", tokenizing.count_tokens),
            ("/tokenize", tokenizing.tokenize),
            ("/detokenize", tokenizing.detokenize),
        ):
            route = PlainRoute(path, answer, self._client, self._guard, self._metrics)
            plain_routes.append(Route(path, route.respond, methods=["POST"]))
        self.app = Starlette(
            routes=[
                *generating_routes,
                *plain_routes,
                *storage_routes(self._batches, self._client, self._guard),
                *job_api_routes(self._client, self._guard, self._metrics),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/health", self._health),
                Route("/metrics", self._metrics_page),
                *page_routes(settings, self._client, self._guard),
            ],
            middleware=[Middleware(VisitLog, self._access_log), *_cors(settings)],
            exception_handlers={MidspanError: _refuse, HTTPException: _refuse},
        )
        self._server = Server(self.app)

    async def serve(self) -> None:
        listener = listen_for_http(self._settings)
        watching = asyncio.create_task(self._log_days_left())
        try:
            await self._server.serve_on(listener, self._certificate.context if self._certificate else None)
        finally:
            watching.cancel()
            await self._batches.close()
            self._access_log.flush()
            await asyncio.sleep(0.05)  # The requests that it has cut short cancel their jobs.
            await self._client.close()

    async def _log_days_left(self) -> None:
        expiry = ExpiryLog("gateway", HTTPS_RENEWAL)
        while self._certificate:
            expiry.note(self._certificate.expires)
            await asyncio.sleep(EXPIRY_CHECK_SECONDS)

    async def drain(self) -> None:
        await self._server.drain()

    async def _models(self, request: Request) -> Response:
        key = self._guard.admit(request).key
        names = [name for name in await self._catalogue.names() if not key or key.may_use(name)]
        return json_response({"object": "list", "data": [self._catalogue.describe(name) for name in names]})

    async def _model(self, request: Request) -> Response:
        key = self._guard.admit(request).key
        name = await self._catalogue.resolve(request.path_params["name"])
        if key and not key.may_use(name):
            raise MidspanError(f"this key may not use the model {name[:200]!r}", "forbidden")
        return json_response(self._catalogue.describe(name))

    async def _status(self) -> dict[str, Any] | None:
        try:
            return await self._client.status()
        except MidspanError:
            return None

    async def _health(self, _: Request) -> Response:
        """It needs no key, so its cause is one of a few fixed words."""
        status = await self._status()
        if status and status["ready"]:
            return json_response({"ready": True})
        return json_response({"ready": False, "cause": cause_of(status)}, 503)

    async def _metrics_page(self, request: Request) -> Response:
        self._guard.admit(request)
        expires = self._certificate.expires if self._certificate else None
        return Response(self._metrics.render(await self._status(), expires), media_type=CONTENT_TYPE_LATEST)


async def _preview(relay: Relay, body: bytes) -> Json:
    request = decode_body(body, PreviewRequest)
    return msgspec.structs.asdict(await relay.preview(request.text, hide=request.hide))


def _cors(settings: Settings) -> list[Middleware]:
    """A page must send a key itself, so no cookie is ever let through. SDKs add many headers of their own."""
    if not settings.cors_origins:
        return []
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.cors_origins.split(","),
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["retry-after", NOTES_HEADER],
    )
    return [cors]


async def _refuse(request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        code = "not_found" if error.status_code == 404 else "method_not_allowed"
        headers = dict(error.headers or {})
        error = MidspanError(f"there is no route {request.method} {request.scope['path'][:200]}", code)
    assert isinstance(error, MidspanError)
    dialect = Messages if request.scope["path"].startswith("/v1/messages") else Chat
    refusal = dialect.refuse(error)
    visit_of(request.scope).refuse(error, refusal.status)
    response = refusal_response(refusal, error)
    response.headers.update(headers)
    return response
