"""The HTTP gateway."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from midspan.shared.config.group import USER_PATH, Group
from midspan.shared.protocol.addresses import join_address, reachable_host

ANY_MODEL_NAME = "*"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class HttpSettings(Group):
    heading = "HTTP gateway"

    http_port: int = Field(8000, ge=1, le=65535, description="the gateway's port")
    http_host: str = Field("127.0.0.1", description="the gateway's address")
    https_certificate: Annotated[Path | None, USER_PATH] = Field(
        None, description="a PEM file with the gateway's certificate and its chain; it then serves HTTPS alone"
    )
    https_key: Annotated[Path | None, USER_PATH] = Field(
        None, description="a PEM file with that certificate's private key (the certificate's file)"
    )
    allow_plain_http: bool = Field(False, description="serve or call plain HTTP beyond loopback")
    cors_origins: str | None = Field(None, description="ORIGIN,...: the sites whose pages may call it with a key")
    max_body_mb: int = Field(8, ge=1, le=1024, description="the largest HTTP request")
    served_model_name: str | None = Field(None, description="NAME,...: what HTTP clients may call the model too")

    @field_validator("cors_origins")
    @classmethod
    def _check_origins(cls, origins: str | None) -> str | None:
        """Spells each as browsers send it, since they are compared as text."""
        if origins is None:
            return None
        spelt = [origin.strip().lower().removesuffix("/") for origin in origins.split(",")]
        if not all(map(_ORIGIN.fullmatch, spelt)):
            raise ValueError("each must look like https://HOST or https://HOST:PORT, with no path and no *")
        return ",".join(_DEFAULT_PORT.sub(r"\1\2", origin) for origin in spelt)

    @property
    def model_aliases(self) -> list[str]:
        return [name.strip() for name in (self.served_model_name or "").split(",") if name.strip()]

    def served_names(self, model: str) -> list[str]:
        return list(dict.fromkeys(name for name in [*self.model_aliases, model] if name != ANY_MODEL_NAME))

    @property
    def http_address(self) -> tuple[str, int]:
        """Where the gateway is reached from its own machine."""
        return reachable_host(self.http_host), self.http_port

    @property
    def http_url(self) -> str:
        scheme = "https" if self.https_certificate else "http"
        return f"{scheme}://{join_address(*self.http_address)}"
