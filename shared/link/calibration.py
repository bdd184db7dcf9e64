"""The token sequences whose hidden states the link's codecs are fitted to.

They cross the link like any prompt. A public text would hand the cloud known inputs to the edge's layers, which
may be private, so they are drawn from a digest of those layers.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch

from midspan.kernels.ops import Op
from midspan.shared.loader.weights import weights_of
from midspan.shared.split.deployment import Deployment

PROMPTS, PROMPT_TOKENS = 8, 64
"""Short ones, since a run of random tokens soon settles into one kind of state."""
FLAT = 30
"""An id is drawn in proportion to 1 / (id + FLAT): low ids are frequent in text, but the lowest are special."""


def secret_of(ops: Sequence[Op]) -> bytes:
    """From a few rows of each weight. They are spaced geometrically, as training moves frequent tokens' rows most."""
    digest = hashlib.sha256()
    for weight in weights_of(ops):
        rows = weight.shape[0]
        for first in (rows >> shift for shift in (1, 3, 5, 7)):
            digest.update(weight.read(first, min(first + 8, rows)).contiguous().view(torch.uint8).numpy().tobytes())
    return digest.digest()


def calibration_prompts(deployment: Deployment, secret: bytes) -> list[list[int]]:
    config = deployment.config
    length = min(PROMPT_TOKENS, deployment.settings.step_tokens, config.max_position_embeddings)
    # Not the random module: its state can be worked out from what it has drawn.
    stream = hashlib.shake_256(secret).digest(4 * PROMPTS * length)
    draws = np.frombuffer(stream, "<u4").reshape(PROMPTS, length) / 2**32
    prompts: list[list[int]] = (FLAT * (config.vocab_size / FLAT + 1) ** draws - FLAT).astype(int).tolist()
    return prompts
