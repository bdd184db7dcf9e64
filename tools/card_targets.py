"""Sets the clusters' figures beside the speed targets. Those whose steps did not run, or failed, are left out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from card_roofline import DECODE_TARGET, PREFILL_TARGET, Shape, made_up_graphs, prefill_flops


class Result(NamedTuple):
    measured: float
    target: float


def results(
    steps: Mapping[str, Any], shape: Shape, prefill_tokens: int, gb_per_s: float, tflops: float
) -> dict[str, Result]:
    passed = {name: step for name, step in steps.items() if step["ok"]}
    if not (plain := passed.get("bfloat16")):
        return {}
    rate = plain["decode_tokens_per_s"]
    step_bytes = sum(worker["step_bytes"] for worker in plain["status"]["workers"].values())
    # A server's last layer does little but for the sampled row, so it is not counted.
    flops = prefill_flops(made_up_graphs(shape._replace(layers=shape.layers - 1), torch.bfloat16), prefill_tokens)
    found = {
        "batch-1 decode, of memory bandwidth": Result(rate * step_bytes / gb_per_s / 1e9, DECODE_TARGET),
        "prefill, of peak FLOPs": Result(flops / plain["prefill_ms"] / tflops / 1e9, PREFILL_TARGET),
        "many streams, over one": Result(plain["streams_tokens_per_s"] / rate, 35),
    }
    for name, target in ("int8", 1.6), ("int4", 2.3):
        if name in passed:
            found[f"{name} decode, over bfloat16"] = Result(passed[name]["decode_tokens_per_s"] / rate, target)
    if "reference" in passed:
        found["batch-1 decode, over transformers"] = Result(rate / passed["reference"]["decode_tokens_per_s"], 2)
    return found
