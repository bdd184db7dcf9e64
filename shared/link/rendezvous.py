"""Lets the two ends of a link find each other by messages, so that no port has to be opened for a TCPStore."""

import ipaddress
import threading
from collections.abc import Callable
from datetime import timedelta

from torch._C._distributed_c10d import Store

from midspan.shared.transport.ports import route_to

RENDEZVOUS_SECONDS = 20
MAX_KEYS = 64


class Rendezvous(Store):
    """A torch store in which each end's keys are published to the other."""

    def __init__(self, publish: Callable[[str, bytes], None]) -> None:
        super().__init__()
        self._publish = publish
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._failure: str | None = None

    def learn(self, key: str, value: bytes) -> None:
        """Records a key, such as one that the other end has published."""
        with self._changed:
            if len(self._values) < MAX_KEYS:
                self._values[key] = value
            self._changed.notify_all()

    def fail(self, reason: str) -> None:
        """Ends every wait for a key that has not come."""
        with self._changed:
            self._failure = reason
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self.learn(key, data)
        self._publish(key, data)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self.check(keys), RENDEZVOUS_SECONDS)
            if not self.check(keys):
                raise OSError(self._failure or f"the other end did not answer within {RENDEZVOUS_SECONDS} seconds")


def address_for(peer: str, toward_broker: str) -> str:
    """The address to listen on. A peer that reaches the broker by loopback is on the broker's host."""
    return toward_broker if ipaddress.ip_address(peer).is_loopback else route_to(peer)
