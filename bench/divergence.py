"""What a setting costs in quality: the mean KL divergence of its next-token distribution from float32's.

The text is Python's own language reference. It is cut into chunks, and the second half of each is scored,
as llama-perplexity does. Every contender is held against the same float32 figures.
"""

import re
import struct
import tempfile
from array import array
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from midspan.bench.llama_cpp import Install
from midspan.kernels.batch import Batch, Chunk, blocks_for
from midspan.shared.link.calibration import calibration_prompts, secret_of
from midspan.shared.link.encoding import BITS, Codec, PayloadSpec
from midspan.shared.loader.weights import Weights
from midspan.shared.models.families import build_model
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.runner.model_runner import ModelRunner
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.private_layers import edge_weights

CHUNKS, CHUNK_TOKENS = 4, 512
SCORED = CHUNK_TOKENS // 2 - 1
FLOOR = -16.0
"""llama-perplexity leaves out tokens of a lower log-probability, so we do too."""


def measure_divergence(deployment: Deployment, llama_cpp: Install | None) -> dict[str, float]:
    tokenizer = Tokenizer.from_file(str(deployment.checkpoint.file("tokenizer.json")))
    text = " ".join(word for name in sorted(topics) for word in topics[name].split() if re.search(r"\w", word))
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    chunks = [tokens[len(tokens) * index // CHUNKS :][:CHUNK_TOKENS] for index in range(CHUNKS)]
    exact = {"dtype": "float32", "quantize": "none", "kv_cache_dtype": "auto", "wire": "full"}
    base = _log_probabilities(deployment, chunks, exact)
    terms = base.exp() * (base - _log_probabilities(deployment, chunks, {}))
    results = {"midspan": float(terms[base > FLOOR].sum(dtype=torch.float64)) / len(base)}
    if llama_cpp:
        results["llama.cpp"] = _of_llama_cpp(llama_cpp, chunks, base)
    return results


def _log_probabilities(deployment: Deployment, chunks: list[list[int]], changes: dict[str, str]) -> torch.Tensor:
    """Through the same stages and codecs as a cluster's, so that the wire's rounding counts."""
    deployment = Deployment(deployment.settings.model_copy(update=changes | {"kv_cache_tokens": CHUNK_TOKENS}))
    config, edge = deployment.config, build_model(deployment.config, edge_weights(deployment))
    middle = build_model(config, Weights(deployment.checkpoint)).layers(deployment.middle)
    stages = edge.head(deployment.head), middle, edge.tail(deployment.tail)
    runner = ModelRunner(deployment, [ops for ops in stages if ops])
    runner.allocate()
    bits = BITS.get(deployment.settings.wire, 0) if middle else 0
    codecs = _calibrate(runner) if bits else []
    logits = torch.empty(len(chunks), SCORED, config.vocab_size, device=runner.backend.device)
    for chunk, out in zip(chunks, logits, strict=True):
        hidden = _outputs(runner, chunk[:-1], SCORED, codecs, bits)[-1]
        runner.stages[-1].run(_batch(len(chunk) - 1, SCORED), hidden, out)
    return logits.flatten(0, 1).log_softmax(1).cpu()


def _calibrate(runner: ModelRunner) -> list[Codec]:
    prompts = calibration_prompts(runner.deployment, secret_of(runner.ops[0]))
    crossings = [_outputs(runner, prompt, len(prompt)) for prompt in prompts]
    return [Codec.fit(torch.cat([rows[1:] for rows in direction])) for direction in zip(*crossings, strict=True)]


def _outputs(
    runner: ModelRunner, tokens: list[int], sampled: int, codecs: Sequence[Codec] = (), bits: int = 0
) -> list[torch.Tensor]:
    """What each stage before the tail gives, as the next one receives it."""
    backend, width = runner.backend, runner.deployment.config.hidden_size
    outputs: list[torch.Tensor] = []
    for stage, codec in zip_longest(runner.stages[:-1], codecs):
        hidden = torch.empty(len(tokens), width, dtype=backend.dtype, device=backend.device)
        hidden = hidden[: stage.run(_batch(len(tokens), sampled), outputs[-1] if outputs else tokens, hidden)]
        if codec:
            # The model's last layer drops the rows that are not sampled, the first among them.
            payload_spec = PayloadSpec(len(hidden), bits, (0,) if len(hidden) == len(tokens) else ())
            codec.pack(hidden, payload_spec)
            codec.unpack(hidden, payload_spec)
        outputs.append(hidden)
    return outputs


def _batch(rows: int, sampled: int) -> Batch:
    return [Chunk(0, rows, sampled, array("i", range(blocks_for(rows))))]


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
