"""Runs the made-up model in transformers: as the peer to beat, and as the reference for the clusters' logits."""

import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from card_cluster import CHECKED_LOGITS, Answer, Workload
from transformers import AutoModelForCausalLM

MAX_ERROR_RATIO = 2.0
"""Of a cluster's error to that of transformers in bfloat16, both against transformers in float32."""


@torch.inference_mode()
def compare(
    folder: Path, device: torch.device, workload: Workload, answers: Mapping[str, Sequence[Answer]]
) -> dict[str, Any]:
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, attn_implementation="sdpa", device_map=device
    )
    rate = _decode_rate(model, workload)
    rounded = {name: _logits(model, own) for name, own in answers.items()}
    model.float()
    errors = {}
    for name, own in answers.items():
        expected = _logits(model, own)
        served = torch.tensor([row for answer in own for row in answer.logits])
        errors[name] = {"served": _error(served, expected), "transformers": _error(rounded[name], expected)}
    is_right = all(error["served"] <= MAX_ERROR_RATIO * error["transformers"] for error in errors.values())
    return {"ok": is_right and bool(errors), "decode_tokens_per_s": rate, "logit_errors": errors}


def _decode_rate(model: Any, workload: Workload) -> float:
    def seconds(new_tokens: int) -> float:
        prompt = torch.randint(model.config.vocab_size, (1, workload.prompt_tokens), device=model.device)
        began = time.perf_counter()
        model.generate(prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False).tolist()
        return time.perf_counter() - began

    # Its rate hardly depends on the answer's length, and a card is rented by the minute.
    new_tokens = max(2, workload.new_tokens // 4)
    seconds(new_tokens)
    return statistics.median((new_tokens - 1) / (seconds(new_tokens) - seconds(1)) for _ in range(workload.rounds))


def _logits(model: Any, answers: Sequence[Answer]) -> torch.Tensor:
    """A row for each token that was served, given the tokens that were served before it."""
    length = max(len(answer.prompt) + len(answer.tokens) for answer in answers)
    # Attention is causal, so padding on the right changes nothing.
    padded = [(answer.prompt + answer.tokens + [0] * length)[:length] for answer in answers]
    logits = model(torch.tensor(padded, device=model.device), use_cache=False).logits[..., :CHECKED_LOGITS]
    rows = [own[len(one.prompt) - 1 :][: len(one.tokens)] for own, one in zip(logits, answers, strict=True)]
    return torch.cat(rows).float().cpu()


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Of the worst row, beside its length."""
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
