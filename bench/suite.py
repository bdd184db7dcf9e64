"""`midspan bench`: starts a cluster and its peers, races them on each case, and gathers the report."""

import contextlib
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from midspan.bench.cases import PEERS, Case, Contender
from midspan.bench.divergence import measure_divergence
from midspan.bench.extras import Http, span_sink
from midspan.bench.llama_cpp import Install, LlamaAnswers, LlamaBench, LlamaRpc, LlamaServer
from midspan.bench.memory import measure_memory
from midspan.bench.own import ONE_RANK, Midspan, private_cluster
from midspan.bench.replay import RealModels, Replay
from midspan.bench.report import Figure, Machine, Report
from midspan.bench.roofs import Roofs
from midspan.bench.rounds import race
from midspan.bench.scenarios import SCENARIOS
from midspan.bench.transformers_peer import Transformers
from midspan.kernels.native import library
from midspan.launcher.cluster import Cluster
from midspan.launcher.relay import NO_EMULATION, EmulatedLink
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.clients.client import Client
from midspan.shared.host.machine import cpu_name, usable_cores
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.split.deployment import Deployment

OTHERWISE: dict[str, dict[str, Any]] = {
    "unsplit": {"unsplit": True, **NO_EMULATION, **ONE_RANK},
    "collective": {"link": "collective"},
    "lossless": {"wire": "full"},
    "one-rank": {"threads": None, **ONE_RANK},
}
"""The peers that are Midspan with other settings."""


def _one_token_a_trip(case: Case) -> list[str]:
    """The peers whose speed is the same on any text. They are also the slowest, so they answer fewer."""
    return ["llama-remote", "stepwise", *["off"] * (case.kind != "json")] if case.has_text and case.streams == 1 else []


@dataclass
class Suite:
    deployment: Deployment
    cases: Sequence[Case]
    peers: Sequence[str]
    runs: int
    llama_cpp: Path | None
    gguf: Path | None
    draft_gguf: Path | None = None

    def __post_init__(self) -> None:
        self._settings, context = self.deployment.settings, self.deployment.config.max_position_embeddings
        self._threads = self._settings.threads or usable_cores()
        for peer in set(self.peers) - set(PEERS):
            raise MidspanError(f"--peers has {peer!r}; the peers are {', '.join(PEERS)}")
        if any(peer.startswith("llama") for peer in self.peers):
            self._install()
        if "llama-remote-draft" in self.peers and not (self.draft_gguf and self.draft_gguf.is_file()):
            raise MidspanError("the peer llama-remote-draft needs --draft-gguf FILE")
        self._plain: Cluster | None = None
        for case in self.cases:
            if case.prompt_tokens + case.new_tokens > context:
                raise MidspanError(f"{case.name} does not fit in the model's context of {context} tokens")
            if case.streams > self._settings.max_running and case.kind not in SCENARIOS:
                raise MidspanError(f"{case.name} needs --max-running {case.streams}")

    def run(self) -> Report:
        deployment, settings = self.deployment, self._settings
        with contextlib.ExitStack() as stack:
            cluster = stack.enter_context(private_cluster(settings, {}, "http" in self.peers))
            peers = {name: self._peer(name, stack, cluster) for name in self.peers}
            with Client(cluster.settings.client_url) as client:
                workers = client.status()["workers"]
            report = Report(
                model=settings.model,
                dtype=deployment.dtype,
                quantize=settings.quantize,
                split=deployment.identity().split,
                backend=workers["edge"]["backend"],
                machine=Machine(cpu_name(), self._threads),
                rtt_ms=settings.rtt_ms,
                jitter_ms=settings.jitter_ms,
                bandwidth_mbit=settings.bandwidth_mbit,
            )
            if races := [case for case in self.cases if case.kind not in ("kl", *SCENARIOS)]:
                self._race(races, {"midspan": Midspan(cluster, deployment), **peers}, workers.values(), report)
                report.memory = measure_memory(cluster, deployment)
        for case in (case for case in self.cases if case.kind in SCENARIOS):
            with SCENARIOS[case.kind](case, deployment) as scenario:
                runs = [scenario() for _ in range(self.runs)]
            series = {name: [run[name] for run in runs] for name in runs[0]}
            report.scenarios[case.name] = {name: Figure(statistics.median(one), one) for name, one in series.items()}
        if any(case.kind == "kl" for case in self.cases):
            report.kl_divergence = measure_divergence(deployment, self._install() if "llama.cpp" in peers else None)
        return report

    def _race(
        self, cases: Sequence[Case], contenders: dict[str, Contender], workers: Collection[Any], report: Report
    ) -> None:
        # The roofs are the CPU's, and it takes the native library to find them.
        roofs = Roofs(library.Engine(library.load(), self._threads)) if "native" in report.backend else None
        bandwidths = []
        for case in cases:
            results = race(case, contenders | ({"roofs": roofs} if roofs else {}), self.runs, _one_token_a_trip(case))
            roof = results.pop("roofs", None)
            figures = report.cases[case.name] = {name: Figure.of(series) for name, series in results.items()}
            if roof:
                context = case.prompt_tokens + case.new_tokens // 2
                read = sum(worker["step_bytes"] + worker["kv_bytes_per_token"] * context for worker in workers)
                figures["midspan"].roofline_share = read * figures["midspan"].median / roof.median
                bandwidths.append(roof.median)
        if roofs:
            report.machine.memory_bytes_per_second = statistics.median(bandwidths or [roofs.bandwidth()])
            report.machine.float32_flops = roofs.flops()

    def _peer(self, name: str, stack: contextlib.ExitStack, cluster: Cluster) -> Contender:
        settings = self._settings
        if name == "http":
            return Http(cluster, self.deployment)
        if name == "traced":
            traced = private_cluster(settings, otlp_endpoint=stack.enter_context(span_sink()))
            return Midspan(stack.enter_context(traced), self.deployment)
        if name in ("off", "stepwise"):
            self._plain = self._plain or stack.enter_context(private_cluster(settings, speculate="off"))
            return Midspan(self._plain, self.deployment, jump_forward=name == "off")
        if name.startswith("simulated"):
            return Replay(self._real_models, speculate="off" if name == "simulated-off" else settings.speculate)
        if name in OTHERWISE:
            return Midspan(stack.enter_context(private_cluster(settings, **OTHERWISE[name])), self.deployment)
        if name == "transformers":
            return Transformers(settings, self._threads)
        if name == "llama-server":
            return LlamaServer(self._install(), stack, self.deployment.config.vocab_size)
        wire = EmulatedLink.of(settings) if settings.emulates_link else None
        if name.startswith("llama-remote"):
            draft = self.draft_gguf if name == "llama-remote-draft" else None
            return LlamaAnswers(self._install(), stack, wire, InputProcessor(self.deployment), draft)
        return LlamaRpc(self._install(), stack, wire) if name == "llama-rpc" else LlamaBench(self._install())

    @cached_property
    def _real_models(self) -> RealModels:
        return RealModels(self.deployment)

    def _install(self) -> Install:
        if not self.llama_cpp or not self.gguf:
            raise MidspanError("llama.cpp's peers need --llama-cpp FOLDER and --gguf FILE")
        if not self.gguf.is_file():
            raise MidspanError(f"--gguf {self.gguf} is not a file")
        return Install(self.llama_cpp, self.gguf, self._threads)
