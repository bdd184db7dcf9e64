"""The spans of a timed step, made from what the edge and the cloud report of it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from midspan.shared.protocol.messages import DECODE, CloudTimes, Laps, Timing
from midspan.shared.split.deployment import Deployment
from midspan.shared.tracing.span import Attributes, Context, Span
from midspan.shared.tracing.tracer import Tracer

T = TypeVar("T")
Key = tuple[int, int, int]
"""A frame's epoch, channel and number."""

MAX_UNMATCHED = 256
MAX_LINKS = 32


class _CloudVisit(NamedTuple):
    """A frame's time on the cloud, on the edge's clock, and the spans of it that await their slices."""

    parents: list[Context]
    received: int
    answered: int


class StepSpans:
    def __init__(self, tracer: Tracer, deployment: Deployment) -> None:
        self._tracer = tracer
        self._head = ["embed", *_layer_names(deployment.head)]
        self._middle = _layer_names(deployment.middle)
        self._tail = [*_layer_names(deployment.tail), "logits"]
        # The two reports come by different ways, so either may be first.
        self._visits: dict[Key, _CloudVisit] = {}
        self._times: dict[Key, CloudTimes] = {}

    def hear_edge(self, epoch: int, step: Timing, laps: Laps, traced: list[Context], links: Sequence[Context]) -> None:
        """The step goes in the traces of the `traced` requests, and links to all that were batched in it."""
        middles = [self._record_step(request, step, laps, links[:MAX_LINKS]) for request in traced]
        if self._middle:
            key = (epoch, laps.channel, laps.number)
            parents = [middle for middle in middles if middle]
            _keep(self._visits, key, _CloudVisit(parents, step.began + step.received, step.began + step.answered))
            self._match(key)

    def hear_cloud(self, times: CloudTimes) -> None:
        layers = sum(max(1, len(one.laps)) for one in times.slices)
        if layers <= len(self._middle):  # The cloud is not trusted to keep its report small.
            key = (times.epoch, times.channel, times.number)
            _keep(self._times, key, times)
            self._match(key)

    def _record_step(self, request: Context, step: Timing, laps: Laps, links: Sequence[Context]) -> Context | None:
        def part(service: str, name: str, began: int, ended: int) -> Context:
            return self._record(service, name, context, step.began + began, step.began + ended)

        attributes: Attributes = {
            "midspan.rows": step.rows,
            "midspan.channel": "decode" if laps.channel == DECODE else "prefill",
        }
        context = request.child()
        ended = step.began + step.verified
        self._tracer.record(Span("edge", "step", context, request, step.began, ended, attributes, links))
        head = part("edge", "head", 0, step.sent)
        self._record_laps("edge", head, self._head, laps.head, step.began, ended)
        tail = part("edge", "tail", step.resumed, step.computed)
        self._record_laps("edge", tail, self._tail, laps.tail, step.began + step.resumed, ended)
        part("edge", "sample", step.computed, step.sampled)
        part("edge", "verify", step.sampled, step.verified)
        if not self._middle:
            return None
        part("link", "uplink", step.sent, step.received)
        part("link", "downlink", step.answered, step.returned)
        return part("cloud", "middle", step.received, step.answered)

    def _match(self, key: Key) -> None:
        if key not in self._visits or key not in self._times:
            return
        parents, received, answered = self._visits.pop(key)
        slices = self._times.pop(key).slices
        if slices:
            # The frame may have lain unnoticed, so it is the answer that places the cloud's times.
            received = max(received, answered - max(0, slices[-1].ended))
        for parent in parents:
            names = iter(self._middle)
            for one in slices:
                # The cloud's word is not trusted to lie within the time that it had the frame.
                began = min(received + max(0, one.began), answered)
                ended = max(began, min(received + one.ended, answered))
                context = self._record("cloud", "slice", parent, began, ended)
                self._record_laps("cloud", context, names, one.laps, began, ended)

    def _record_laps(
        self, service: str, parent: Context, names: Iterable[str], laps: list[int], began: int, latest: int
    ) -> None:
        for lap, name in zip(laps, names, strict=False):
            ended = min(began + max(0, lap), latest)
            self._record(service, name, parent, began, ended)
            began = ended

    def _record(self, service: str, name: str, parent: Context, began: int, ended: int) -> Context:
        context = parent.child()
        self._tracer.record(Span(service, name, context, parent, began, ended))
        return context


def _layer_names(layers: range) -> list[str]:
    return [f"layer {index}" for index in layers]


def _keep(waiting: dict[Key, T], key: Key, report: T) -> None:
    waiting[key] = report
    if len(waiting) > MAX_UNMATCHED:
        del waiting[next(iter(waiting))]
