"""Who may use the cluster."""

from pydantic import Field, field_validator

from midspan.shared.config.group import Group, check_names

LISTENERS = "gateway", "broker", "link", "ranks"


class AccessSettings(Group):
    heading = "Authentication"

    api_key: str | None = Field(
        None, pattern=r"^[!-~]+$", description="what callers must present, over HTTP and NATS (none)"
    )
    allow_unauthenticated: str | None = Field(
        None, description=f"some of {','.join(LISTENERS)}: what may listen beyond loopback without it"
    )

    @field_validator("allow_unauthenticated")
    @classmethod
    def _check_listeners(cls, listeners: str | None) -> str | None:
        return check_names(listeners, LISTENERS)

    def allows_unauthenticated(self, listener: str) -> bool:
        return listener in (self.allow_unauthenticated or "").split(",")
