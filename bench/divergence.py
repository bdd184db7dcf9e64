"""What a setting costs in quality: the mean KL divergence of its next-token distribution from float32's.

The text is Python's own language reference. It is cut into chunks, and the second half of each is scored,
as llama-perplexity does. Every contender is held against the same float32 figures.
"""

import re
import struct
import tempfile
from array import array
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from midspan.bench.llama_cpp import Install
from midspan.kernels.batch import Span, blocks_for
from midspan.shared.compute import Compute
from midspan.shared.deployment import Deployment
from midspan.shared.errors import MidspanError
from midspan.shared.models.llama import Llama
from midspan.shared.weights import Weights

CHUNKS, CHUNK_TOKENS = 4, 512
SCORED = CHUNK_TOKENS // 2 - 1
FLOOR = -16.0
"""llama-perplexity leaves out tokens of a lower log-probability, so we do too."""


def measure_divergence(deployment: Deployment, llama_cpp: Install | None) -> dict[str, float]:
    tokenizer = Tokenizer.from_file(str(deployment.checkpoint.file("tokenizer.json")))
    text = " ".join(word for name in sorted(topics) for word in topics[name].split() if re.search(r"\w", word))
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    chunks = [tokens[len(tokens) * index // CHUNKS :][:CHUNK_TOKENS] for index in range(CHUNKS)]
    exact = {"dtype": "float32", "quantize": "none", "kv_cache_dtype": "auto"}
    base = _log_probabilities(deployment, chunks, exact)
    terms = base.exp() * (base - _log_probabilities(deployment, chunks, {}))
    results = {"midspan": float(terms[base > FLOOR].sum(dtype=torch.float64)) / len(base)}
    if llama_cpp:
        results["llama.cpp"] = _of_llama_cpp(llama_cpp, chunks, base)
    return results


def _log_probabilities(deployment: Deployment, chunks: list[list[int]], changes: dict[str, str]) -> torch.Tensor:
    """Through the same stages as a cluster's, so that the wire's rounding counts."""
    deployment = Deployment(deployment.settings.model_copy(update=changes | {"kv_cache_tokens": CHUNK_TOKENS}))
    config, model = deployment.config, Llama(deployment.config, Weights(deployment.checkpoint))
    stages = model.head(deployment.head), model.layers(deployment.middle), model.tail(deployment.tail)
    compute = Compute(deployment, [ops for ops in stages if ops])
    compute.allocate()
    rows, backend = CHUNK_TOKENS - 1, compute.backend
    batch = [Span(0, rows, SCORED, array("i", range(blocks_for(rows))))]
    logits = torch.empty(len(chunks), SCORED, config.vocab_size, device=backend.device)
    for chunk, out in zip(chunks, logits, strict=True):
        state: list[int] | torch.Tensor = chunk[:rows]
        for stage in compute.stages[:-1]:
            hidden = torch.empty(rows, config.hidden_size, dtype=backend.dtype, device=backend.device)
            state = hidden[: stage.run(batch, state, hidden)]
        compute.stages[-1].run(batch, state, out)
    return logits.flatten(0, 1).log_softmax(1).cpu()


def _of_llama_cpp(install: Install, chunks: list[list[int]], base: torch.Tensor) -> float:
    """Writes the base figures in the format of its --kl-divergence-base: 16-bit steps above a row's floor."""
    vocabulary = base.shape[1]
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "base").open("wb") as file:
            file.write(b"_logits_" + struct.pack("iii", CHUNK_TOKENS, vocabulary, len(chunks)))
            file.writelines(array("i", chunk) for chunk in chunks)
            for row in base:
                floor, step = float(row.max()) + FLOOR, -FLOOR / 65535
                levels = ((row - floor) / step).round().clamp(0, 65535).numpy().astype("uint16")
                file.write(struct.pack("ff", step, floor) + levels.tobytes() + bytes(vocabulary % 2 * 2))
        flags = "-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "--kl-divergence", "--kl-divergence-base", path
        found = re.search(r"Mean +KLD: +(-?[0-9.]+)", install.output("llama-perplexity", *flags))
    if not found:
        raise MidspanError("llama-perplexity printed no mean KL divergence")
    return float(found[1])
