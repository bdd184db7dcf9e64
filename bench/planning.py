"""What one decode step of many sequences costs outside the model: planning, detokenizing and publishing."""

import asyncio
import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterator

from midspan.bench.cases import Case
from midspan.bench.own import private_cluster
from midspan.cli.relay import NO_WIRE
from midspan.services.edge.pace import Pace
from midspan.services.edge.pipeline import Pipeline
from midspan.services.edge.step import Step
from midspan.services.scheduler.account import Account
from midspan.services.scheduler.banks import BlockPool
from midspan.services.scheduler.docket import Docket
from midspan.services.scheduler.intake import Intake
from midspan.services.scheduler.job import Job
from midspan.services.scheduler.outlet import Outlet
from midspan.services.scheduler.planner import Orders, Planner, Sequence
from midspan.services.scheduler.step_spans import StepSpans
from midspan.shared.bus import Bus
from midspan.shared.costs import LinkCosts, Route, StageCosts
from midspan.shared.deployment import Deployment
from midspan.shared.jobs import Request
from midspan.shared.messages import DECODE, Plan, Result, Sampling, Subjects, Timing
from midspan.shared.telemetry import Tracer

STEPS = 128
QUEUES = (0, 10_000)


def _sequences(count: int) -> list[Sequence]:
    """Of mixed lengths, so that each step fills and asks for its share of blocks."""
    prompts = (range(index, index + 2 + index % 30) for index in range(count))
    return [Sequence([token % 64 for token in p], 2 * STEPS + 64, [], Sampling(0, 0, 1, 0), b"salt") for p in prompts]


def _plan(deployment: Deployment, running: int, waiting: int) -> tuple[float, float, list[Result]]:
    """The mean ms of a step in the scheduler's planner and in the edge's, and the steps' results."""
    settings = deployment.settings.model_copy(update={"step_tokens": running, "speculate": "off"})
    planner, chance = Planner(1, BlockPool(16 * running), running), random.Random(0)
    pipeline = Pipeline(1, settings, Pace(Route(StageCosts(), StageCosts(), StageCosts(), LinkCosts(), 0), settings))

    def tell(orders: Orders) -> None:
        for _, plan in orders:
            assert isinstance(plan, Plan)
            pipeline.plan(plan, 0.0)

    for sequence in _sequences(running + waiting):
        planner.submit([sequence], 0.0)
    tell(planner.schedule())
    results: list[Result] = []
    full: list[tuple[float, float]] = []
    while len(full) < STEPS:
        began = time.perf_counter()
        step = pipeline.next()
        gathered = time.perf_counter()
        assert isinstance(step, Step)
        tokens = [chance.randrange(deployment.config.vocab_size) for span in step.batch if span.sampled]
        results.append(Result(1, len(results), pipeline.finish(step.channel, tokens), [], Timing(*[0] * 11)))
        heard = time.perf_counter()
        for edit in results[-1].edits:
            planner.edit(edit)
        orders = planner.schedule()
        if step.channel == DECODE and len(step.batch) == running:
            full.append((time.perf_counter() - heard, gathered - began))
        tell(orders)
    scheduler, edge = (1000 * sum(times) / STEPS for times in zip(*full, strict=True))
    return scheduler, edge, results


async def _stream(deployment: Deployment, url: str, running: int, results: list[Result]) -> float:
    """The mean ms of the scheduler's whole work on a result, with every job streaming to a real broker."""
    await (bus := Bus()).connect(url)
    planner = Planner(1, BlockPool(16 * running), running)
    docket, intake = Docket(bus, Subjects("bench"), planner, StepSpans(Tracer(), deployment)), Intake(deployment)
    request = Request(stream=True)
    for index, sequence in enumerate(_sequences(running)):
        outlet, account = Outlet(bus, bus.connection.new_inbox(), True), Account(request, Tracer(), "", True, None)
        docket.accept(job := Job(str(index), request, outlet, account, intake), index)
        docket.submit(job, sequence)
    times = []
    for result in results:
        began = time.perf_counter()
        docket.apply(result)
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
    with private_cluster(deployment.settings, **NO_WIRE) as cluster:
        yield run
