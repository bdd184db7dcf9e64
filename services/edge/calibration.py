"""Fits the link's codecs, once: a few stand-alone prompts go through the head and the middle with nothing lost."""

from collections import deque

import torch

from midspan.shared.link.encoding import Codec


class Calibration:
    def __init__(self, prompts: list[list[int]]) -> None:
        self.unsent = deque(prompts)
        self._count = len(prompts)
        self._sent: list[torch.Tensor] = []
        self._returned: list[torch.Tensor] = []

    def note_sent(self, hidden: torch.Tensor) -> None:
        self._sent.append(hidden[1:].to("cpu", copy=True))

    def note_returned(self, hidden: torch.Tensor) -> None:
        self._returned.append(hidden[1:].to("cpu", copy=True))

    def codecs(self) -> list[Codec]:
        """For the way up and the way down, once every prompt has come back. Until then, none."""
        if len(self._returned) < self._count:
            return []
        return [Codec.fit(torch.cat(rows)) for rows in (self._sent, self._returned)]
