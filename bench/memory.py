"""Each worker's peak memory, against its weights and KV."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from msgspec import Struct
from safetensors.torch import save_file

from midspan.bench.own import ONE_RANK, private_cluster
from midspan.launcher.cluster import Cluster
from midspan.launcher.relay import NO_EMULATION
from midspan.shared.clients.client import Client
from midspan.shared.loader.weights import Weights
from midspan.shared.models.families import build_model
from midspan.shared.split.deployment import Deployment


class Memory(Struct):
    """In bytes, over all of a worker's ranks. `ratio` is the peak above the bare runtime, over weights and KV."""

    peak: int
    bare_runtime: int
    weights: int
    kv: int
    ratio: float


def measure_memory(cluster: Cluster, deployment: Deployment) -> dict[str, Memory]:
    """The bare runtime is the same cluster on a speck of a model."""
    with tempfile.TemporaryDirectory() as folder:
        _write_speck(Path(folder), deployment)
        changes = {"model": folder, "edge_layers": (1, 1), "quantize": "none", "kv_cache_tokens": 64}
        # Its own warm-up must add nothing to it.
        changes |= {"step_tokens": 1, "chunk_tokens": None, "max_running": 1, "kv_spill_tokens": 0}
        changes |= {"speculate": "off", "edge_model": None, "edge_adapter": None, **ONE_RANK}
        with (
            private_cluster(cluster.settings, **changes, **NO_EMULATION) as bare,
            Client(bare.settings.client_url) as client,
        ):
            client.generate(prompt_token_ids=[0, 0], max_tokens=2)
            runtimes = {role: _peak(worker["pid"]) - worker["weight_bytes"] for role, worker in _workers(bare).items()}
    with Client(cluster.settings.client_url) as client:
        kv_tokens, memory = client.status()["kv_touched_tokens"], {}
    for role, worker in _workers(cluster).items():
        peaks = [_peak(rank["pid"]) for rank in worker["ranks"] or [worker]]
        runtime, weights, kv = len(peaks) * runtimes[role], worker["weight_bytes"], worker["kv_bytes_per_token"]
        kv *= kv_tokens
        memory[role] = Memory(sum(peaks), runtime, weights, kv, (sum(peaks) - runtime) / (weights + kv))
    return memory


def _workers(cluster: Cluster) -> dict[str, dict[str, Any]]:
    with Client(cluster.settings.client_url) as client:
        return dict(sorted(client.status()["workers"].items()))


def _peak(pid: int) -> int:
    """Since the process began, so loading counts. Only Linux keeps that figure; elsewhere, the size now."""
    if psutil.LINUX:
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    return int(psutil.Process(pid).memory_info().rss)


def _write_speck(folder: Path, deployment: Deployment) -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 32, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 1, "vocab_size": deployment.config.vocab_size}
    config = {"model_type": "llama", "dtype": deployment.config.dtype, "tie_word_embeddings": True, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(deployment.checkpoint.file("tokenizer.json"), folder / "tokenizer.json")
    tensors: dict[str, torch.Tensor] = {}

    def make(name: str, *shape: int) -> torch.Tensor:
        return tensors.setdefault(name, torch.ones(shape, dtype=torch.bfloat16))

    speck = Deployment(deployment.settings.model_copy(update={"model": str(folder), "unsplit": True}))
    model = build_model(speck.config, cast(Weights, make))
    model.embed(), model.layers(speck.head), model.logits()
    save_file(tensors, folder / "model.safetensors")
