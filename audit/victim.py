"""Runs a split as a cluster would, and records what its cloud holds."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from midspan.audit.stage import Stage
from midspan.kernels.ops import Backend
from midspan.kernels.sampling import BROKEN, SamplingParams, draw_key
from midspan.shared.link.calibration import calibration_prompts, secret_of
from midspan.shared.link.encoding import Codec, PayloadSpec
from midspan.shared.models.families import Model
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.split.deployment import Deployment


@dataclass(frozen=True)
class Wire:
    """One direction of the link."""

    codec: Codec | None = None
    bits: int = 0

    def __call__(self, rows: torch.Tensor, start: int = 0) -> torch.Tensor:
        """A sequence's rows from `start` on, as they arrive."""
        rows, payload_spec = rows.clone(), PayloadSpec(len(rows), self.bits, () if start else (0,))
        if self.codec:
            self.codec.pack(rows, payload_spec)
            self.codec.unpack(rows, payload_spec)
        return rows


class Capture(NamedTuple):
    """All that the attacks get of a sequence."""

    received: torch.Tensor
    returned: torch.Tensor
    """Before it is encoded."""


class Answer(NamedTuple):
    tokens: torch.Tensor
    capture: Capture
    """Of the prompt and the answer. The last token never goes up."""


class Victim:
    def __init__(self, deployment: Deployment, edge: tuple[Backend, Model], cloud: tuple[Backend, Model], tokens: int):
        (self._backend, own), (rented, public) = edge, cloud
        self._prompts = calibration_prompts(deployment, secret_of(head := own.head(deployment.head)))
        tokens = max(tokens, *map(len, self._prompts))
        self._head = Stage(self._backend, head, tokens)
        self._middle = Stage(rented, public.layers(deployment.middle), tokens)
        self._tail = Stage(self._backend, own.tail(deployment.tail), tokens)
        self._codecs: list[Codec] = []

    def wires(self, bits: int) -> tuple[Wire, Wire]:
        """Up and down."""
        if not bits:
            return Wire(), Wire()
        if not self._codecs:
            sent = [self._head.run(torch.tensor(prompt)) for prompt in self._prompts]
            both = sent, [self._middle.run(rows) for rows in sent]
            self._codecs = [Codec.fit(torch.cat([rows[1:] for rows in sample])) for sample in both]
        return Wire(self._codecs[0], bits), Wire(self._codecs[1], bits)

    def answer(self, prompt: torch.Tensor, count: int, wires: tuple[Wire, Wire]) -> list[Answer]:
        """A greedy answer and a sampled one. Both run past any end token, so that they have `count` tokens."""
        (up, down), answers = wires, []

        def step(tokens: torch.Tensor, start: int) -> tuple[Capture, torch.Tensor]:
            received = up(self._head.run(tokens, start), start)
            returned = self._middle.run(received, start)
            return Capture(received, returned), self._tail.run(down(returned, start), start)[-1:].clone()

        prefill = step(prompt, 0)
        for temperature in (0.0, 1.0):
            steps, tokens = [prefill], list[int]()
            for position in range(len(prompt), len(prompt) + count):
                if tokens:
                    steps.append(step(torch.tensor(tokens[-1:]), position - 1))
                tokens += self._backend.sample(steps[-1][1], [SamplingParams(draw_key(0, 0, position), temperature)])
                if tokens[-1] == BROKEN:
                    raise MidspanError("the model's logits are not finite; try --dtype float32")
            sides = zip(*(capture for capture, _ in steps), strict=True)
            answers.append(Answer(torch.tensor(tokens), Capture(*map(torch.cat, sides))))
        return answers
