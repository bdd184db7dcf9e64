"""Runs a split model as a cluster would, and records the hidden states that its cloud holds."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from midspan.audit.stage import Stage
from midspan.kernels.backend import Backend
from midspan.kernels.sampling import BROKEN, SamplingParams, sampling_key
from midspan.shared.link.calibration import calibration_prompts, secret_of
from midspan.shared.link.encoding import Codec, PayloadSpec
from midspan.shared.models.decoder import Model
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.split.deployment import Deployment


@dataclass(frozen=True)
class Wire:
    """One direction of the link. Without a codec it is lossless."""

    codec: Codec | None = None
    bits: int = 0

    def __call__(self, rows: torch.Tensor, start: int = 0) -> torch.Tensor:
        """Returns a sequence's rows from position `start` on, as the other end receives them."""
        rows = rows.clone()
        if self.codec:
            unencoded = (0,) if start == 0 else ()
            payload_spec = PayloadSpec(len(rows), self.bits, unencoded)
            self.codec.pack(rows, payload_spec)
            self.codec.unpack(rows, payload_spec)
        return rows


class Capture(NamedTuple):
    """All that the attacks get of a sequence. Both are [tokens, hidden]."""

    received: torch.Tensor
    returned: torch.Tensor
    """The cloud's own output, before it is encoded."""


class Answer(NamedTuple):
    tokens: torch.Tensor
    capture: Capture
    """It covers the prompt and the answer, but for the last token, which never goes to the cloud."""


class _StepOutput(NamedTuple):
    capture: Capture
    logits: torch.Tensor
    """The last row's, [1, vocab]."""


class Victim:
    def __init__(
        self, deployment: Deployment, edge: tuple[Backend, Model], cloud: tuple[Backend, Model], max_tokens: int
    ) -> None:
        edge_backend, edge_model = edge
        cloud_backend, cloud_model = cloud
        head = edge_model.head(deployment.head)
        self._calibration_prompts = calibration_prompts(deployment, secret_of(head))
        max_tokens = max(max_tokens, *map(len, self._calibration_prompts))
        self._backend = edge_backend
        self._head = Stage(edge_backend, head, max_tokens)
        self._middle = Stage(cloud_backend, cloud_model.layers(deployment.middle), max_tokens)
        self._tail = Stage(edge_backend, edge_model.tail(deployment.tail), max_tokens)
        self._codecs: list[Codec] = []

    def wires(self, bits: int) -> tuple[Wire, Wire]:
        """Returns the direction to the cloud, and the direction back."""
        if not bits:
            return Wire(), Wire()
        if not self._codecs:
            self._codecs = self._calibrate()
        up, down = self._codecs
        return Wire(up, bits), Wire(down, bits)

    def _calibrate(self) -> list[Codec]:
        sent = [self._head.run(torch.tensor(prompt)) for prompt in self._calibration_prompts]
        returned = [self._middle.run(rows) for rows in sent]
        return [Codec.fit(torch.cat([rows[1:] for rows in direction])) for direction in (sent, returned)]

    def answer(self, prompt: torch.Tensor, count: int, wires: tuple[Wire, Wire]) -> list[Answer]:
        """Returns a greedy answer and a sampled one. Both ignore EOS, so that they have `count` tokens."""
        prefill = self._step(prompt, 0, wires)
        return [self._decode(prefill, count, temperature, wires) for temperature in (0.0, 1.0)]

    def _decode(self, prefill: _StepOutput, count: int, temperature: float, wires: tuple[Wire, Wire]) -> Answer:
        prompt_length = len(prefill.capture.received)
        steps = [prefill]
        tokens: list[int] = []
        for position in range(prompt_length, prompt_length + count):
            if tokens:
                steps.append(self._step(torch.tensor(tokens[-1:]), position - 1, wires))
            params = SamplingParams(sampling_key(0, 0, position), temperature)
            [token] = self._backend.sample(steps[-1].logits, [params])
            if token == BROKEN:
                raise MidspanError("the model's logits are not finite; try --dtype float32")
            tokens.append(token)
        received = torch.cat([step.capture.received for step in steps])
        returned = torch.cat([step.capture.returned for step in steps])
        return Answer(torch.tensor(tokens), Capture(received, returned))

    def _step(self, tokens: torch.Tensor, start: int, wires: tuple[Wire, Wire]) -> _StepOutput:
        up, down = wires
        received = up(self._head.run(tokens, start), start)
        returned = self._middle.run(received, start)
        logits = self._tail.run(down(returned, start), start)
        return _StepOutput(Capture(received, returned), logits[-1:].clone())
