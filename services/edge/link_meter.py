"""The network's own round trip and bandwidth, and how much of a frame's absence was spent on it.

A frame that finds the cloud busy may lie unnoticed there, which looks like a slow link. So only a frame that left with
nothing else in flight measures the network.
"""

import statistics
from collections import deque

from midspan.shared.costs import LinkCosts
from midspan.shared.messages import CHANNELS

SAMPLES = 9


class LinkMeter:
    def __init__(self, probed: LinkCosts, prompt: bool) -> None:
        """A `prompt` cloud notices a frame at once, even while it computes, as it does over TLS."""
        self._prompt = prompt
        self.costs = probed
        self._rtts = deque([probed.rtt], maxlen=SAMPLES)
        self._rates = deque([probed.bytes_per_second], maxlen=SAMPLES)
        self._uplink_free = [0.0 for _ in CHANNELS]

    def place(self, channel: int, sent: float, crossing: float, size: int, lone: bool) -> tuple[float, float]:
        """The seconds of the way up and of the way down, for a frame that was away for `crossing` beyond its stay."""
        rtt, rate = self.costs
        self._uplink_free[channel] = max(sent, self._uplink_free[channel]) + size / rate
        if lone:
            self._observe(crossing, size)
            return crossing / 2, crossing / 2
        down = min(crossing / 2, rtt / 2 + size / rate)
        if self._prompt:
            return crossing - down, down
        return min(crossing - down, rtt / 2 + self._uplink_free[channel] - sent), down

    def _observe(self, crossing: float, size: int) -> None:
        rtt, rate = self.costs
        transfer = 2 * size / rate
        if transfer <= crossing / 3:
            self._rtts.append(crossing - transfer)
        if transfer > rtt / 2 and crossing > rtt:
            self._rates.append(2 * size / (crossing - rtt))
        # As with ping, all that disturbs a round trip makes it longer.
        self.costs = LinkCosts(min(self._rtts), statistics.median(self._rates))
