"""The three real cores, joined by events in virtual time. The same seed gives the same run."""

import heapq
import random
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from midspan.services.cloud.backlog import Backlog, Slice
from midspan.services.edge.core.batch_policy import BatchPolicy, Observation
from midspan.services.edge.core.pipeline import Pipeline
from midspan.services.edge.core.sequence import Guide
from midspan.services.edge.core.speculation import Drafted
from midspan.services.edge.core.step import Drafting, EdgeStep
from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.services.scheduler.core.scheduler import Scheduler
from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.shared.config.settings import Settings
from midspan.shared.cost_model.costs import Load, Route, StageCosts, Trip
from midspan.shared.protocol.messages import CHANNELS, DECODE, Admission, Announcement, Clean, Edit, Move, Plan, Role
from midspan.shared.worker.kv_partition import KVPartition

Action = Callable[[], object]
LOCAL_SECONDS = 0.0003
"""A message between the scheduler and the edge."""
LANES = "plans", "results", "grammars", "control", "up 0", "up 1", "down 0", "down 1"


class Model:
    """What the stages compute. This one computes nothing, which is enough to learn the times."""

    def move(self, site: Role, moves: Sequence[Move]) -> None:
        """Blocks go to the second tier or come back."""

    def wipe(self, site: Role) -> None:
        """The site's KV is lost."""

    def head(self, step: EdgeStep) -> None:
        """The head stage runs."""

    def middle(self, step: EdgeStep, part: Slice) -> None:
        """`part` has the batch as the cloud knows it."""

    def tail(self, step: EdgeStep) -> list[int]:
        return [0] * sum(span.sampled for span in step.batch)

    def draft(self, drafting: Drafting) -> list[Drafted]:
        return [Drafted(0, 1.0) for span in drafting.batch if span.sampled]

    def guide(self, admission: Admission) -> Guide | str:
        return "this model has no grammars"


class _Worker:
    """Like the real ones, it hears nothing while a stage runs."""

    def __init__(self, work: Callable[[], tuple[float, Action] | None]) -> None:
        self.work = work
        self.inbox: deque[Action] = deque()
        self.busy = False
        self.alive = True


class World:
    """With `chaos`, each stage and message takes up to that many times longer, and a message that many more ms."""

    def __init__(
        self,
        settings: Settings,
        route: Route,
        kv_cache: KVCacheManager,
        model: Model,
        seed: int = 0,
        chaos: float = 0.0,
        draft: StageCosts | None = None,
        wire: str = "full",
        pools: int = 1,
    ) -> None:
        self._pools = pools
        self.now = 0.0
        self.scheduler = Scheduler(1, kv_cache, settings.max_running)
        self.policy = BatchPolicy(route, settings, draft=draft, wire=wire)
        self._draft = draft or StageCosts()
        self._settings = settings
        groups = len(kv_cache.cache_groups)
        self._partitions = {
            site: KVPartition(kv_cache.capacity, kv_cache.slots, groups=groups) for site in ("edge", "cloud")
        }
        self._wiped = False
        self.token_times: dict[ScheduledSequence, list[float]] = {}
        self._route, self._model, self._jitter = route, model, settings.jitter_ms / 1000
        self._chance, self._chaos = random.Random(seed), chaos
        self._events: list[tuple[float, int, Action]] = []
        self._serials = count()
        self._free_at: dict[object, float] = {}
        self._link_up()

    def _link_up(self) -> None:
        capacity = self.scheduler.kv_cache.capacity
        self.pipeline = Pipeline(self.scheduler.epoch, self._settings, self.policy, capacity)
        layers, sliced = self._route.middle.layers, self._route.depth * self._pools == 1
        self.backlog = Backlog(
            self._settings.step_tokens, self._partitions["cloud"], layers, sliced, self.scheduler.kv_cache.max_tokens
        )
        self._edge, self._cloud = _Worker(self._edge_stage), _Worker(self._cloud_stage)
        self._cut: set[str] = set()
        self._frames: list[deque[EdgeStep]] = [deque() for _ in CHANNELS]
        """Those that the cloud has and has not answered."""
        self._unclaimed = [0 for _ in CHANNELS]

    # What a caller does.

    def at(self, moment: float, action: Action) -> None:
        heapq.heappush(self._events, (moment, next(self._serials), action))

    def submit(self, choices: list[ScheduledSequence]) -> None:
        self.token_times |= {sequence: [] for sequence in choices}
        self.scheduler.submit(choices, self.now)
        self.schedule()

    def cancel(self, sequence: ScheduledSequence) -> None:
        self.scheduler.remove(sequence)
        self.schedule()

    def cut(self, *lanes: str) -> None:
        """These lanes, or else all, deliver nothing more in this epoch. No one has noticed yet."""
        self._cut.update(lanes or LANES)

    def kill(self, site: Role) -> None:
        """It comes back with an empty cache."""
        (self._edge if site == "edge" else self._cloud).alive, self._wiped = False, True
        self._model.wipe(site)

    def freeze(self, site: Role, seconds: float) -> None:
        self._occupy("cores" if self._route.shared else self._edge if site == "edge" else self._cloud, seconds)

    def pause(self) -> None:
        """The scheduler notices. The workers go on with what they have, until they get its next order."""
        self.scheduler.pause()

    def resume(self) -> None:
        old, wiped, self._wiped = self.scheduler.kv_cache, self._wiped, False
        self._edge.alive = self._cloud.alive = False
        fresh = KVCacheManager(old.capacity, old.slots, len(old.banks), old.cache_groups)
        self.scheduler.resume(self.scheduler.epoch + 1, fresh if wiped else None)
        for partition in self._partitions.values() if wiped else ():
            partition.moved = 0
        self._link_up()
        self.schedule()

    def advance(self) -> bool:
        """One event. False when nothing more will happen."""
        if not self._events:
            return False
        self.now, _, action = heapq.heappop(self._events)
        action()
        return True

    # Time.

    def _stretched(self, seconds: float) -> float:
        return seconds * (1 + self._chaos * self._chance.random() ** 4)

    def _occupy(self, resource: object, seconds: float) -> float:
        self._free_at[resource] = end = max(self.now, self._free_at.get(resource, 0.0)) + seconds
        return end

    def _send(self, lane: str, action: Action, far: bool = False, transfer: float = 0.0) -> None:
        """A lane keeps its own order, and no other's."""
        across = max(0.0, self._route.link.rtt + self._jitter * self._chance.uniform(-1, 1)) / 2
        due = self._occupy((lane, "wire"), transfer) + self._stretched(across if far else LOCAL_SECONDS)
        due += self._stretched(0.001) - 0.001
        self._free_at[lane] = due = max(due, self._free_at.get(lane, 0.0))
        self.at(due, partial(self._deliver, lane, self.scheduler.epoch, action))

    def _deliver(self, lane: str, epoch: int, action: Action) -> None:
        if epoch == self.scheduler.epoch and lane not in self._cut:
            action()

    def _tell(self, worker: _Worker, action: Action) -> None:
        worker.inbox.append(action)
        self._stir(worker)

    def _stir(self, worker: _Worker) -> None:
        if worker.busy or not worker.alive:
            return
        while worker.inbox:
            worker.inbox.popleft()()
        if stage := worker.work():
            seconds, finish = stage

            def done() -> None:
                if worker.alive:
                    finish()
                worker.busy = False
                self._stir(worker)

            worker.busy = True
            self.at(self._occupy("cores" if self._route.shared else worker, self._stretched(seconds)), done)

    def _trip(self, step: EdgeStep) -> Trip:
        return self._route.trip(Load.of(step.batch))

    # The scheduler.

    def schedule(self) -> None:
        for _, message in self.scheduler.schedule():
            self._send("plans", partial(self._tell, self._edge, partial(self._hear_plan, message)))

    def _hear_result(self, edits: list[Edit], released: list[int], moved: int) -> None:
        if self.scheduler.paused:
            return
        self.scheduler.kv_cache.moves.confirm(moved)
        for edit in edits:
            if sequence := self.scheduler.edit(edit):
                self.token_times.setdefault(sequence, []).extend([self.now] * len(edit.tokens))
        for handle in released:
            self.scheduler.release(handle)
        self.schedule()

    # The edge.

    def _hear_plan(self, message: Plan | Clean) -> None:
        if isinstance(message, Plan):
            self._model.move("edge", self._partitions["edge"].place(message.moves))
            self.pipeline.plan(message, self.now)
            if message.admission and message.admission.grammar:
                guide = self._model.guide(message.admission)
                self._send(
                    "grammars",
                    partial(self._tell, self._edge, lambda: self._report(self.pipeline.guide(message.handle, guide))),
                )
        else:
            self.pipeline.clean(message.handle)
            self._report([])

    def _report(self, edits: list[Edit]) -> None:
        released = [sequence.handle for sequence in self.pipeline.take_released()]
        if voided := self.pipeline.take_voided():
            self._send("control", partial(self._tell, self._cloud, partial(self.backlog.void, voided)), far=True)
        self._send("results", partial(self._hear_result, edits, released, self.pipeline.moved))
        for handle in released:
            self._send("control", partial(self._tell, self._cloud, partial(self.backlog.clean, handle)), far=True)

    def _edge_stage(self) -> tuple[float, Action] | None:
        if not (step := self.pipeline.next()):
            return None
        if isinstance(step, Drafting):
            return self._draft.seconds(Load.of(step.batch)), partial(self._end_drafting, step)
        trip = self._trip(step)
        if step.voided:
            return 0.0, lambda: self._report(self.pipeline.finish(DECODE, []))
        if step.returned:
            return trip.tail, partial(self._end_tail, step, trip)
        if self._route.middle.layers:
            hear = partial(self._hear_announcement, step.announcement)
            self._send("control", partial(self._tell, self._cloud, hear), far=True)
        return trip.head, partial(self._end_head, step, trip)

    def _end_drafting(self, drafting: Drafting) -> None:
        self.pipeline.drafted(drafting, self._model.draft(drafting))

    def _end_head(self, step: EdgeStep, trip: Trip) -> None:
        self._model.head(step)
        if self._route.middle.layers:
            hear = partial(self._tell, self._cloud, partial(self._hear_frame, step))
            self._send(f"up {step.channel}", hear, far=True, transfer=trip.up)
        else:
            self.pipeline.arrive(step.channel)

    def _end_tail(self, step: EdgeStep, trip: Trip) -> None:
        self._report(self.pipeline.finish(step.channel, self._model.tail(step)))
        times = trip.head, trip.middle, trip.tail, self._route.link.rtt + trip.up + trip.down
        head, middle, tail, link = map(self._stretched, times)
        self.policy.observe(Observation(step.channel, Load.of(step.batch), head, middle, tail, link, True))

    # The cloud.

    def _hear_announcement(self, announcement: Announcement) -> None:
        self._model.move("cloud", self.backlog.announce(announcement))
        self._claim(announcement.channel)

    def _hear_frame(self, step: EdgeStep) -> None:
        self._frames[step.channel].append(step)
        self._unclaimed[step.channel] += 1
        self._claim(step.channel)

    def _claim(self, channel: int) -> None:
        """A frame counts as there once its announcement is too."""
        if self._unclaimed[channel] and self.backlog.announced[channel]:
            self._unclaimed[channel] -= 1
            self.backlog.arrive(channel)

    def _cloud_stage(self) -> tuple[float, Action] | None:
        if not self.backlog.due():
            return None
        part = self.backlog.next()
        trip = self._trip(step := self._frames[part.task.channel][0])
        share = 0 if part.task.voided else len(part.layers) / self._route.middle.layers
        # The leader has the first pipeline stage of the first pool.
        pool, seconds = part.task.channel % self._pools, trip.middle * share / self._route.depth
        later = [(pool, stage) for stage in range(not pool, self._route.depth)]
        return seconds * (not pool), partial(self._end_slice, step, part, trip, later, seconds)

    def _end_slice(self, step: EdgeStep, part: Slice, trip: Trip, later: list[tuple[int, int]], seconds: float) -> None:
        if not part.task.voided:
            self._model.middle(step, part)
        if part.last:
            self._frames[step.channel].popleft()
            self._pass_on(step, trip, later, seconds)

    def _pass_on(self, step: EdgeStep, trip: Trip, stages: list[tuple[int, int]], seconds: float) -> None:
        lane = f"down {step.channel}"
        if stages:
            rest = partial(self._pass_on, step, trip, stages[1:], seconds)
            self.at(
                self._occupy(stages[0], self._stretched(seconds)),
                partial(self._deliver, lane, self.scheduler.epoch, rest),
            )
        else:
            hear = partial(self._tell, self._edge, partial(self.pipeline.arrive, step.channel))
            self._send(lane, hear, far=True, transfer=trip.down)
