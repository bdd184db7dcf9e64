"""The gateway's connection to the job API, lent to one HTTP request so that its jobs run under the caller's key."""

from urllib.parse import quote

from midspan.services.gateway.storage.files import Files
from midspan.services.gateway.storage.object_store import ObjectStore
from midspan.services.gateway.visit import Visit
from midspan.shared.clients.client import AsyncClient
from midspan.shared.clients.nats_transport import NatsTransport
from midspan.shared.protocol import identity
from midspan.shared.protocol.parts import Headers
from midspan.shared.transport.connection import Connection

MAX_MODEL_CHARACTERS = 1024


class _OnBehalf(NatsTransport):
    def __init__(self, shared: NatsTransport, visit: Visit, route: str, model: str | None, logs_request: bool) -> None:
        super().__init__(shared.broker, shared.recovery_timeout)
        self._visit = visit
        self._route = route
        self._model = model
        self._logs_request = logs_request

    async def connect(self) -> Connection:
        connection = await super().connect()
        if self._logs_request:
            self._visit.reached_scheduler = True
        return connection

    def headers(self) -> Headers:
        headers = {identity.ROUTE_HEADER: self._route}
        if self._visit.address:
            headers[identity.ADDRESS_HEADER] = self._visit.address
        if self._visit.key:
            headers[identity.KEY_HEADER] = self._visit.secret
            if self._model:
                headers[identity.MODEL_HEADER] = quote(self._model[:MAX_MODEL_CHARACTERS], errors="replace")
        return headers


class Relay(AsyncClient):
    def __init__(
        self, shared: AsyncClient, visit: Visit, route: str, model: str | None = None, logs_request: bool = True
    ) -> None:
        """`model` is the name that the caller used. With `logs_request`, the scheduler's line in the log is enough."""
        assert isinstance(shared.transport, NatsTransport)
        self._shared = shared
        self._visit = visit
        self._route = route
        self._logs_request = logs_request
        self.transport = _OnBehalf(shared.transport, visit, route, model, logs_request)
        self.objects = ObjectStore(_OnBehalf(shared.transport, visit, route, model, logs_request=False))
        self.max_jobs = visit.key.max_requests if visit.key else None

    def asking_for(self, model: str | None) -> "Relay":
        return Relay(self._shared, self._visit, self._route, model, self._logs_request)

    async def load_file(self, id: str) -> tuple[str, bytes]:
        """The name and the bytes of a file that the caller has uploaded."""
        files = Files(self.objects)
        file = await files.get(id)
        return file.filename, await files.content(file)
