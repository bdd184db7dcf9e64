"""The prompts whose hidden states the link's codecs are fitted to.

They cross the link like any other prompt. A public text would hand the cloud known inputs to the edge's layers, which
may be private. So the tokens are random, seeded by a digest of those layers.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch

from midspan.kernels.graph import Graph, weights_of
from midspan.shared.split.deployment import Deployment

NUM_PROMPTS = 8
PROMPT_TOKENS = 64
"""The prompts are short, since the hidden states of a long run of random tokens all look alike."""
ZIPF_OFFSET = 30
"""An id is sampled in proportion to 1 / (id + ZIPF_OFFSET). Low ids are frequent, but the lowest are special."""


def secret_of(graphs: Sequence[Graph]) -> bytes:
    """A digest of a few rows of each weight.

    The rows are spaced geometrically, since training moves the embeddings of frequent tokens, the low ids, most.
    """
    digest = hashlib.sha256()
    for weight in weights_of(graphs):
        num_rows = weight.shape[0]
        for shift in (1, 3, 5, 7):
            first = num_rows >> shift
            rows = weight.read(first, min(first + 8, num_rows))
            digest.update(rows.contiguous().view(torch.uint8).numpy().tobytes())
    return digest.digest()


def calibration_prompts(deployment: Deployment, secret: bytes) -> list[list[int]]:
    config = deployment.config
    length = min(PROMPT_TOKENS, deployment.settings.step_tokens, config.max_position_embeddings)
    # The random module would not do, because its state can be worked out from its output.
    stream = hashlib.shake_256(secret).digest(4 * NUM_PROMPTS * length)
    uniform = np.frombuffer(stream, "<u4").reshape(NUM_PROMPTS, length) / 2**32
    token_ids = ZIPF_OFFSET * (config.vocab_size / ZIPF_OFFSET + 1) ** uniform - ZIPF_OFFSET
    prompts: list[list[int]] = token_ids.astype(int).tolist()
    return prompts
