"""Midspan runs one language model across two sites. These names are its public Python interface."""

from midspan.shared.client import AsyncClient, Client
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Choice, Logprob, Reply, Stats, Step, Usage

__all__ = ["AsyncClient", "Choice", "Client", "Logprob", "MidspanError", "Reply", "Stats", "Step", "Usage"]
