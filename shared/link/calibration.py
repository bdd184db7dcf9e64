"""The token sequences whose hidden states the link's codecs are fitted to.

They cross the link like any prompt. A public text would hand the cloud known inputs to the edge's layers, which
may be private, so they are drawn from a digest of those layers.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch

from midspan.kernels.ops import Embed, Op, linears
from midspan.shared.deployment import Deployment

PROMPTS, PROMPT_TOKENS = 8, 64
"""Short ones, since a run of random tokens soon settles into one kind of state."""
FLAT = 30
"""An id is drawn in proportion to 1 / (id + FLAT): low ids are frequent in text, but the lowest are special."""


def secret_of(ops: Sequence[Op]) -> bytes:
    """From a few rows of each weight. They are spaced geometrically, as training moves frequent tokens' rows most."""
    digest = hashlib.sha256()
    for op in ops:
        vectors = [linear.bias for linear in linears(op)] + ([] if isinstance(op, Embed) else [op.norm.weight])
        samples = [vector.read() for vector in vectors if vector]
        for weight in (linear.weight for linear in linears(op)):
            firsts = [weight.shape[0] >> shift for shift in (1, 3, 5, 7)]
            samples += [weight.read(first, min(first + 4, weight.shape[0])) for first in firsts]
        for sample in samples:
            digest.update(sample.view(torch.uint8).numpy().tobytes())
    return digest.digest()


def calibration_prompts(deployment: Deployment, secret: bytes) -> list[list[int]]:
    config = deployment.config
    length = min(PROMPT_TOKENS, deployment.settings.step_tokens, config.max_position_embeddings)
    # Not the random module: its state can be worked out from what it has drawn.
    stream = hashlib.shake_256(secret).digest(4 * PROMPTS * length)
    draws = np.frombuffer(stream, "<u4").reshape(PROMPTS, length) / 2**32
    prompts: list[list[int]] = (FLAT * (config.vocab_size / FLAT + 1) ** draws - FLAT).astype(int).tolist()
    return prompts
