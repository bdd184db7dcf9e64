"""What one decode step of many sequences costs outside the model: planning, detokenizing and publishing."""

import asyncio
import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterator

from midspan.bench.cases import Case
from midspan.bench.cluster import private_cluster
from midspan.launcher.relay import NO_EMULATION
from midspan.services.edge.core.batch_policy import BatchPolicy
from midspan.services.edge.core.pipeline import Pipeline
from midspan.services.edge.core.step import EdgeStep
from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.services.scheduler.core.scheduler import Orders, Scheduler
from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.jobs.job import Job
from midspan.services.scheduler.jobs.request_stats import RequestStats
from midspan.services.scheduler.jobs.request_tracker import RequestTracker
from midspan.services.scheduler.jobs.response_stream import ResponseStream
from midspan.services.scheduler.jobs.step_spans import StepSpans
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.cost_model.costs import LinkCosts, Route, StageCosts
from midspan.shared.protocol.jobs import Request
from midspan.shared.protocol.messages import DECODE, Plan, Result, Sampling, Subjects, Timing
from midspan.shared.split.deployment import Deployment
from midspan.shared.tracing.tracer import Tracer
from midspan.shared.transport.bus import Bus

STEPS = 128
QUEUES = (0, 10_000)


def _sequences(count: int) -> list[ScheduledSequence]:
    """Of mixed lengths, so that each step fills and asks for its share of blocks."""
    prompts = (range(index, index + 2 + index % 30) for index in range(count))
    return [
        ScheduledSequence([token % 64 for token in prompt], 2 * STEPS + 64, [], Sampling(0, 0, 1, 0), b"salt")
        for prompt in prompts
    ]


def _plan(deployment: Deployment, running: int, waiting: int) -> tuple[float, float, list[Result]]:
    """The mean ms of a step in the scheduler's core and in the edge's, and the steps' results."""
    settings = deployment.settings.model_copy(update={"step_tokens": running, "speculate": "off"})
    scheduler = Scheduler(1, KVCacheManager(16 * running), running)
    route = Route(StageCosts(), StageCosts(), StageCosts(), LinkCosts(), 0)
    pipeline = Pipeline(1, settings, BatchPolicy(route, settings))
    chance = random.Random(0)

    def tell(orders: Orders) -> None:
        for _, plan in orders:
            assert isinstance(plan, Plan)
            pipeline.plan(plan, 0.0)

    for sequence in _sequences(running + waiting):
        scheduler.submit([sequence], 0.0)
    tell(scheduler.schedule())
    results: list[Result] = []
    scheduler_times: list[float] = []
    edge_times: list[float] = []
    while len(edge_times) < STEPS:
        began = time.perf_counter()
        step = pipeline.next()
        gathered = time.perf_counter()
        assert isinstance(step, EdgeStep)
        tokens = [chance.randrange(deployment.config.vocab_size) for chunk in step.batch if chunk.sampled]
        results.append(Result(1, len(results), pipeline.finish(step.channel, tokens), [], Timing(*[0] * 11)))
        heard = time.perf_counter()
        for edit in results[-1].edits:
            scheduler.edit(edit)
        orders = scheduler.schedule()
        if step.channel == DECODE and len(step.batch) == running:
            scheduler_times.append(time.perf_counter() - heard)
            edge_times.append(gathered - began)
        tell(orders)
    return 1000 * sum(scheduler_times) / STEPS, 1000 * sum(edge_times) / STEPS, results


async def _stream(deployment: Deployment, url: str, running: int, results: list[Result]) -> float:
    """The mean ms of the scheduler's whole work on a result, with every job streaming to a real broker."""
    bus = Bus()
    await bus.connect(url)
    scheduler = Scheduler(1, KVCacheManager(16 * running), running)
    tracker = RequestTracker(bus, Subjects("bench"), scheduler, StepSpans(Tracer(), deployment))
    input_processor = InputProcessor(deployment)
    request = Request(stream=True)
    for index, sequence in enumerate(_sequences(running)):
        response = ResponseStream(bus, bus.connection.new_inbox(), True)
        stats = RequestStats(request, Tracer(), "", True, None)
        job = Job(str(index), request, response, stats, input_processor)
        tracker.accept(job, index)
        tracker.submit(job, sequence)
    times = []
    for result in results:
        began = time.perf_counter()
        tracker.apply(result)
        await bus.flush()
        await asyncio.sleep(0)
        times.append(time.perf_counter() - began)
    await bus.connection.close()
    return 1000 * sum(times[-STEPS:]) / STEPS


@contextlib.contextmanager
def planning(case: Case, deployment: Deployment) -> Iterator[Callable[[], dict[str, float]]]:
    def run() -> dict[str, float]:
        figures: dict[str, float] = {}
        for waiting in QUEUES:
            scheduler, edge, results = _plan(deployment, case.streams, waiting)
            figures |= {f"scheduler_ms_at_{waiting}": scheduler, f"edge_ms_at_{waiting}": edge}
        whole = asyncio.run(_stream(deployment, cluster.url_for("scheduler"), case.streams, results))
        return figures | {"detokenize_and_publish_ms": whole - scheduler}

    gc.freeze()  # As the services do, once their imports are done.
    with private_cluster(deployment.settings, **NO_EMULATION) as cluster:
        yield run
