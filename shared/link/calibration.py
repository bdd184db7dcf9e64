"""The token sequences whose hidden states the link's codecs are fitted to.

They cross the link like any prompt. A public text would hand the cloud known inputs to the edge's layers, which
may be private, so they are drawn from a digest of those layers.
"""

import hashlib
import random
from collections.abc import Sequence

import torch

from midspan.kernels.ops import Op, linears
from midspan.shared.deployment import Deployment

TOKENS, MOST_PROMPTS, LONGEST = 512, 8, 256


def secret_of(ops: Sequence[Op]) -> bytes:
    digest = hashlib.sha256()
    for weight in (linear.weight for op in ops for linear in linears(op)):
        digest.update(weight.read(0, 1).view(torch.uint8).numpy().tobytes())
    return digest.digest()


def calibration_prompts(deployment: Deployment, secret: bytes) -> list[list[int]]:
    config, draw = deployment.config, random.Random(secret).random
    length = min(LONGEST, deployment.settings.step_tokens, config.max_position_embeddings)
    count = min(MOST_PROMPTS, -(-TOKENS // length))
    return [[int(config.vocab_size ** draw()) for _ in range(length)] for _ in range(count)]
