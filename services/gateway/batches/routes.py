"""The routes of files and batches."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from midspan.services.gateway.batches import file_routes
from midspan.services.gateway.batches.batch_routes import Batches
from midspan.services.gateway.dialect import Json
from midspan.services.gateway.exchange import json_response
from midspan.services.gateway.guard import Guard
from midspan.services.gateway.relay import Relay
from midspan.shared.clients.client import AsyncClient
from midspan.shared.protocol.statuses import HUNG_UP

Answer: TypeAlias = Callable[[Relay, Request, bytes], Awaitable[Json | Response]]


def storage_routes(batches: Batches, client: AsyncClient, guard: Guard) -> list[Route]:
    async def respond(path: str, answers: dict[str, Answer], request: Request) -> Response:
        """A caller who hangs up cancels nothing, so no write stops halfway."""
        relay = Relay(client, guard.admit(request), path, logs_request=False)
        try:
            body = await guard.body(request)
        except ClientDisconnect:
            return Response(status_code=HUNG_UP)
        answer = await answers[request.method.replace("HEAD", "GET")](relay, request, body)
        return answer if isinstance(answer, Response) else json_response(answer)

    table: dict[str, dict[str, Answer]] = {
        "/v1/files": {"POST": file_routes.upload, "GET": file_routes.list_files},
        "/v1/files/{id}": {"GET": file_routes.retrieve, "DELETE": file_routes.delete},
        "/v1/files/{id}/content": {"GET": file_routes.download},
        "/v1/batches": {"POST": batches.create, "GET": batches.list},
        "/v1/batches/{id}": {"GET": batches.retrieve, "DELETE": batches.delete},
        "/v1/batches/{id}/cancel": {"POST": batches.cancel},
    }
    return [Route(path, partial(respond, path, answers), methods=list(answers)) for path, answers in table.items()]
