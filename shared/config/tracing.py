"""Where spans are sent, and where they are viewed."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from midspan.shared.config.group import Group


class TracingSettings(Group):
    heading = "Tracing"

    otlp_endpoint: str | None = Field(
        None, description="where the gateway and the scheduler send spans, over OTLP/HTTP"
    )
    jaeger_url: str = Field("http://127.0.0.1:16686", description="where the web page's links to traces lead")

    @field_validator("otlp_endpoint", "jaeger_url")
    @classmethod
    def _check_http_url(cls, url: str | None) -> str | None:
        if url is not None and urlsplit(url).scheme not in ("http", "https"):
            raise ValueError("must start with http:// or https://")
        return url
