"""The server that a command calls: a broker, or a gateway."""

from typing import NamedTuple, Self

from midspan.shared.clients.client import AsyncClient, Client
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.addresses import gateway_url


class Server(NamedTuple):
    url: str
    api_key: str | None = None
    allow_plain_http: bool = False

    @classmethod
    def named_in(cls, settings: Settings) -> Self:
        url = gateway_url(settings.url, settings.allow_plain_http) if settings.url else settings.broker_url
        return cls(url, settings.api_key, settings.allow_plain_http)

    def client(self) -> Client:
        return Client(self.url, api_key=self.api_key, allow_plain_http=self.allow_plain_http)

    def async_client(self) -> AsyncClient:
        return AsyncClient(self.url, api_key=self.api_key, allow_plain_http=self.allow_plain_http)
