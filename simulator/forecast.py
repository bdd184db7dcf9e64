"""What a model, two machines and a link will give: the real cores, run on a roofline's stage times."""

import statistics
from typing import NamedTuple

from msgspec import Struct

from midspan.kernels.batch import BLOCK_TOKENS, blocks_for
from midspan.services.scheduler.blocks import BlockPool
from midspan.services.scheduler.planner import Sequence
from midspan.shared.costs import LinkCosts, Route
from midspan.shared.deployment import Deployment
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Chosen
from midspan.shared.link.frames import FrameShape
from midspan.shared.messages import Sampling
from midspan.simulator.roofline import Hardware, Roofline, made_up_model
from midspan.simulator.world import Model, World

CROSSING_SECONDS = 0.0008
"""What the sockets and the link's threads add to a round trip."""
RUNTIME_BYTES = 260_000_000
"""Python and the CPU build of torch."""


class Workload(NamedTuple):
    """Requests that all arrive at once."""

    streams: int
    prompt_tokens: int
    new_tokens: int


class SiteForecast(Struct):
    gb_per_second: float
    tflops: float
    weight_bytes: int
    kv_bytes: int
    memory_bytes: int


class Forecast(Struct, kw_only=True):
    version: int = 1
    simulated: bool = True
    sites: dict[str, SiteForecast]
    first_token_ms: float
    """The median over the streams."""
    stream_tokens_per_second: float
    """Of one stream, after its first token."""
    tokens_per_second: float
    """Of all the streams, over the whole time."""
    chosen: Chosen


def forecast(deployment: Deployment, workload: Workload, edge: Hardware, cloud: Hardware, shared: bool) -> Forecast:
    settings, config, (streams, prompt_tokens, new_tokens) = deployment.settings, deployment.config, workload
    running, length = min(streams, settings.max_running), prompt_tokens + new_tokens
    blocks = blocks_for(settings.kv_cache_tokens) if settings.kv_cache_tokens else running * blocks_for(length)
    for limit, name in (
        (config.max_position_embeddings, "the model's context"),
        (blocks * BLOCK_TOKENS, "the KV cache"),
    ):
        if length > limit:
            raise MidspanError(f"a prompt and its answer have {length} tokens, and {name} holds {limit}")
    model, roofline = made_up_model(deployment), Roofline(deployment)
    head, middle, tail = model.head(deployment.head), model.layers(deployment.middle), model.tail(deployment.tail)
    link = LinkCosts(settings.rtt_ms / 1000 + CROSSING_SECONDS, (settings.bandwidth_mbit or float("inf")) * 1e6 / 8)
    route = Route(
        *(roofline.costs(head, edge), roofline.costs(middle, cloud), roofline.costs(tail, edge)),
        link if middle else LinkCosts(),
        deployment.row_bytes,
        shared,
    )
    # How often guesses are right depends on the text, so the forecast is without them.
    wires = FrameShape.of(deployment).wires(settings.wire)
    world = World(settings.model_copy(update={"speculate": "off"}), route, BlockPool(blocks), Model(), wires=wires)
    for _ in range(streams):
        world.submit([Sequence([0] * prompt_tokens, length, [], Sampling(0, 0, 1, 0))])
    while world.advance():
        pass

    sites = {}
    for name, ops, hardware, logit_rows in (("edge", head + tail, edge, running), ("cloud", middle, cloud, 0)):
        if ops:
            weights, kv = roofline.weight_bytes(ops), roofline.kv_bytes_per_token(ops) * blocks * BLOCK_TOKENS
            numbers = settings.step_tokens * (4 * config.hidden_size + config.intermediate_size)
            memory = RUNTIME_BYTES + weights + kv + 4 * (numbers + logit_rows * config.vocab_size)
            sites[name] = SiteForecast(hardware.bytes_per_second / 1e9, hardware.flops / 1e12, weights, kv, memory)
    times = list(world.token_times.values())
    return Forecast(
        sites=sites,
        first_token_ms=1000 * statistics.median(one[0] for one in times),
        stream_tokens_per_second=statistics.median((new_tokens - 1) / (one[-1] - one[0]) for one in times),
        tokens_per_second=streams * new_tokens / max(one[-1] for one in times),
        chosen=world.pace.chosen,
    )
