"""Where a client finds its server, if not on a broker."""

from pydantic import Field

from midspan.shared.config.group import Group


class ClientSettings(Group):
    heading = "Clients"

    url: str | None = Field(None, description="https://HOST:PORT of a gateway, for a client on another machine (none)")
