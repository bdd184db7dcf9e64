"""The HTTP gateway."""

from pydantic import Field

from midspan.shared.config.group import Group
from midspan.shared.protocol.addresses import join_address, reachable_host


class HttpSettings(Group):
    heading = "HTTP gateway"

    http_port: int = Field(8000, ge=1, le=65535, description="the gateway's port")
    http_host: str = Field("127.0.0.1", description="the gateway's address")
    max_body_mb: int = Field(8, ge=1, le=1024, description="the largest HTTP request")
    served_model_name: str | None = Field(None, description="NAME,...: what HTTP clients may call the model too")

    @property
    def http_address(self) -> tuple[str, int]:
        """Where the gateway is reached from its own machine."""
        return reachable_host(self.http_host), self.http_port

    @property
    def http_url(self) -> str:
        return f"http://{join_address(*self.http_address)}"
