"""Midspan runs one language model across two sites. These names are its public Python interface."""

from midspan.shared.client import AsyncClient, Client
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Choice, Reply, Stats, Usage

__all__ = ["AsyncClient", "Choice", "Client", "MidspanError", "Reply", "Stats", "Usage"]
