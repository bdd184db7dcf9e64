"""Measures what a setting costs in quality: the mean KL divergence of its next-token distribution from float32's.

The text is Python's own language reference. It is cut into passages, and the second half of each is scored, as
llama-perplexity does. Midspan and llama.cpp are compared with the same float32 logprobs.
"""

import re
import struct
import tempfile
from array import array
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from pydoc_data.topics import topics
from typing import BinaryIO

import torch
from tokenizers import Tokenizer

from midspan.bench.llama_cpp import Install
from midspan.kernels.batch import Batch, Chunk, blocks_for
from midspan.shared.link.calibration import calibration_prompts, secret_of
from midspan.shared.link.encoding import BITS, Codec, PayloadSpec
from midspan.shared.loader.weights import Weights
from midspan.shared.models.decoder import Model
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.runner.model_runner import ModelRunner
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.private_layers import edge_weights

NUM_PASSAGES = 4
PASSAGE_TOKENS = 512
SCORED_TOKENS = PASSAGE_TOKENS // 2 - 1
MIN_LOGPROB = -16.0
"""llama-perplexity leaves out tokens of a lower logprob, so we do too."""
LOSSLESS = {"dtype": "float32", "quantize": "none", "kv_cache_dtype": "auto", "wire": "full"}


def measure_divergence(deployment: Deployment, llama_cpp: Install | None) -> dict[str, float]:
    passages = _passages(deployment)
    reference = _logprobs(deployment, passages, LOSSLESS)
    terms = reference.exp() * (reference - _logprobs(deployment, passages, {}))
    total = terms[reference > MIN_LOGPROB].sum(dtype=torch.float64)
    results = {"midspan": float(total) / len(reference)}
    if llama_cpp:
        results["llama.cpp"] = _llama_cpp_divergence(llama_cpp, passages, reference)
    return results


def _passages(deployment: Deployment) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(deployment.checkpoint.file("tokenizer.json")))
    words = [word for name in sorted(topics) for word in topics[name].split() if re.search(r"\w", word)]
    tokens = tokenizer.encode(" ".join(words), add_special_tokens=False).ids
    starts = [len(tokens) * index // NUM_PASSAGES for index in range(NUM_PASSAGES)]
    return [tokens[start : start + PASSAGE_TOKENS] for start in starts]


def _logprobs(deployment: Deployment, passages: list[list[int]], overrides: dict[str, str]) -> torch.Tensor:
    """Returns [scored tokens, vocab]. It uses a cluster's stages and codecs, so that the wire's rounding counts."""
    settings = deployment.settings.model_copy(update=overrides | {"kv_cache_tokens": PASSAGE_TOKENS})
    deployment = Deployment(settings)
    runner = _load(deployment)
    bits = BITS.get(settings.wire, 0) if deployment.middle else 0
    codecs = _calibrate(runner) if bits else []
    logits = torch.empty(len(passages), SCORED_TOKENS, deployment.config.vocab_size, device=runner.backend.device)
    for passage, out in zip(passages, logits, strict=True):
        inputs = passage[:-1]
        hidden = _hidden_states(runner, inputs, SCORED_TOKENS, codecs, bits)[-1]
        runner.stages[-1].run(_batch(len(inputs), SCORED_TOKENS), hidden, out)
    return logits.flatten(0, 1).log_softmax(1).cpu()


def _load(deployment: Deployment) -> ModelRunner:
    """Loads the stages of both sites into this process."""
    edge = Model(deployment.config, edge_weights(deployment))
    cloud = Model(deployment.config, Weights(deployment.checkpoint))
    stages = [edge.head(deployment.head), cloud.layers(deployment.middle), edge.tail(deployment.tail)]
    runner = ModelRunner(deployment, [ops for ops in stages if ops])
    runner.allocate()
    return runner


def _calibrate(runner: ModelRunner) -> list[Codec]:
    """Fits a codec for each direction of the link, as the edge does."""
    prompts = calibration_prompts(runner.deployment, secret_of(runner.graphs[0]))
    by_prompt = [_hidden_states(runner, prompt, len(prompt)) for prompt in prompts]
    by_direction = zip(*by_prompt, strict=True)
    return [Codec.fit(torch.cat([rows[1:] for rows in direction])) for direction in by_direction]


def _hidden_states(
    runner: ModelRunner, tokens: list[int], sampled: int, codecs: Sequence[Codec] = (), bits: int = 0
) -> list[torch.Tensor]:
    """The output of each stage before the tail, as the next stage receives it."""
    backend = runner.backend
    hidden_size = runner.deployment.config.hidden_size
    outputs: list[torch.Tensor] = []
    for stage, codec in zip_longest(runner.stages[:-1], codecs):
        inputs = outputs[-1] if outputs else tokens
        buffer = torch.empty(len(tokens), hidden_size, dtype=backend.dtype, device=backend.device)
        num_rows = stage.run(_batch(len(tokens), sampled), inputs, buffer)
        hidden = buffer[:num_rows]
        if codec:
            # The model's last layer drops the rows that are not sampled, and the first row is among them.
            unencoded = (0,) if num_rows == len(tokens) else ()
            payload_spec = PayloadSpec(num_rows, bits, unencoded)
            codec.pack(hidden, payload_spec)
            codec.unpack(hidden, payload_spec)
        outputs.append(hidden)
    return outputs


def _batch(rows: int, sampled: int) -> Batch:
    return [Chunk(0, rows, sampled, array("i", range(blocks_for(rows))))]


def _llama_cpp_divergence(install: Install, passages: list[list[int]], reference: torch.Tensor) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "base"
        with path.open("wb") as file:
            _write_kl_base(file, passages, reference)
        flags = ["-c", PASSAGE_TOKENS, "-b", PASSAGE_TOKENS, "--kl-divergence", "--kl-divergence-base", path]
        output = install.output("llama-perplexity", *flags)
    found = re.search(r"Mean +KLD: +(-?[0-9.]+)", output)
    if not found:
        raise MidspanError("llama-perplexity printed no mean KL divergence")
    return float(found[1])


def _write_kl_base(file: BinaryIO, passages: list[list[int]], logprobs: torch.Tensor) -> None:
    """Writes the format of --kl-divergence-base, where a logprob is a count of 16-bit steps above its row's floor."""
    vocab_size = logprobs.shape[1]
    padding = b"\0\0" if vocab_size % 2 else b""
    step = -MIN_LOGPROB / 65535
    file.write(b"_logits_" + struct.pack("iii", PASSAGE_TOKENS, vocab_size, len(passages)))
    file.writelines(array("i", passage) for passage in passages)
    for row in logprobs:
        floor = float(row.max()) + MIN_LOGPROB
        levels = ((row - floor) / step).round().clamp(0, 65535).numpy().astype("uint16")
        file.write(struct.pack("ff", step, floor) + levels.tobytes() + padding)
