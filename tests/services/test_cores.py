"""The three state machines together, under random delays, cancels and a shortage of blocks.

The model is a checksum of the tokens that a row can see in its KV blocks, on both sites. A block that was
shared, reused early or left unwritten changes the stream.
"""

import random
import zlib
from collections import deque

import pytest

from midspan.kernels.batch import BLOCK_TOKENS
from midspan.services.cloud.backlog import Backlog
from midspan.services.edge.pipeline import Pipeline
from midspan.services.scheduler import planner as planning
from midspan.shared.messages import CHANNELS, Announcement, Clean, Extent, Plan, Sampling

EOS = 0


def next_token(context):
    return zlib.crc32(bytes(context)) % 150


def solo(tokens, max_length):
    tokens = [*tokens, next_token(tokens)]
    while len(tokens) < max_length and tokens[-1] != EOS:
        tokens.append(next_token(tokens))
    return tokens


def run_layers(cache, batch, rows):
    sampled, rows = [], iter(rows)
    for span in batch:
        slots = [(span.blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS) for at in range(span.start + span.rows)]
        cache.update((slot, next(rows)) for slot in slots[span.start :])
        sampled += [next_token([cache[slot] for slot in slots])] * span.sampled
    return sampled


class World:
    def __init__(self, blocks, step_tokens, max_running):
        self.planner = planning.Planner(1, blocks, max_running)
        self.edge, self.cloud = Pipeline(step_tokens), Backlog(step_tokens, blocks)
        self.edge_cache, self.cloud_cache = {}, {}
        self.plans, self.results, self.control = deque(), deque(), deque()
        self.up, self.down = ([deque() for _ in CHANNELS] for _ in range(2))
        self.numbers, self.due = [0, 0], [0, 0]
        self.admissions = 0
        self.actors = [self.hear_plan, self.hear_result, self.hear_control, self.head, self.middle]
        self.actors += [lambda c=channel, act=act: act(c) for channel in CHANNELS for act in (self.cross, self.tail)]

    def schedule(self):
        self.plans += [message for _, message in self.planner.schedule()]
        owned = [block for sequence in self.planner.running.values() for block in sequence.blocks]
        assert len(owned) == len(set(owned)) and all(0 <= block < self.planner.kv_blocks for block in owned)

    def report(self, edits):
        released = self.edge.take_released()
        self.results.append((edits, released))
        self.control += [Clean(1, handle) for handle in released]
        return True

    def hear_plan(self):
        if self.plans:
            if isinstance(message := self.plans.popleft(), Plan):
                self.admissions += bool(message.admission)
                self.edge.plan(message)
            else:
                self.edge.clean(message.handle)
            return self.report([])
        return False

    def hear_result(self):
        if self.results:
            edits, released = self.results.popleft()
            for edit in edits:
                self.planner.edit(edit)
            for handle in released:
                self.planner.release(handle)
            self.schedule()
            return True
        return False

    def head(self):
        if step := self.edge.start():
            self.control.append(Announcement(1, step.channel, self.numbers[step.channel], step.extents))
            self.numbers[step.channel] += 1
            self.up[step.channel].append((step.channel, step.tokens))
        return step

    def hear_control(self):
        if self.control:
            if isinstance(message := self.control.popleft(), Clean):
                self.cloud.clean(message.handle)
            else:
                self.cloud.announce(message)
                self.due[message.channel] += 1
            return True
        return False

    def cross(self, channel):
        if self.due[channel]:
            self.due[channel] -= 1
            self.cloud.arrive(channel, self.up[channel].popleft())
            return True
        return False

    def middle(self):
        if ready := self.cloud.next():
            task, (channel, rows) = ready
            self.down[channel].append(run_layers(self.cloud_cache, task.batch, rows))
        return ready

    def tail(self, channel):
        if self.down[channel]:
            step, sampled = self.edge.oldest(channel), self.down[channel].popleft()
            assert run_layers(self.edge_cache, step.batch, step.tokens) == sampled
            return self.report(self.edge.finish(channel, sampled))
        return False


def simulate(seed):
    chance = random.Random(seed)
    blocks = chance.choice([4, 5, 8, 40])
    world = World(blocks, chance.choice([3, 16, 64]), chance.choice([1, 3, 16]))
    arrivals, expected, cancelled = 8, {}, set()
    speeds = [chance.choice([0.05, 1, 1]) for _ in world.actors]
    for _ in range(200_000):
        order = sorted(range(len(speeds)), key=lambda index: chance.expovariate(speeds[index]))
        busy = any(world.actors[index]() for index in order)
        if arrivals and (not busy or chance.random() < 0.05):
            arrivals -= 1
            prompt = [chance.randrange(150) for _ in range(chance.choice([1, 2, 31, 32, 33, 100]))]
            max_length = min(len(prompt) + chance.choice([1, 5, 90]), blocks * BLOCK_TOKENS)
            sequence = planning.Sequence(list(prompt), max_length, [EOS], Sampling(0, 0, 1, 0))
            expected[sequence] = solo(prompt, max_length)
            world.planner.submit(sequence)
            world.schedule()
        elif not busy:
            break
        elif chance.random() < 0.002:
            cancelled.add(victim := chance.choice(list(expected)))
            world.planner.remove(victim)
            world.schedule()
    else:
        pytest.fail("the cluster never came to rest")
    for sequence, tokens in expected.items():
        assert sequence.tokens == (tokens[: len(sequence.tokens)] if sequence in cancelled else tokens)
    assert world.planner.free_blocks == blocks and not world.cloud.tables and not world.planner.waiting
    return world


@pytest.mark.parametrize("seeds", [range(first, first + 50) for first in range(0, 300, 50)], ids=str)
def test_every_stream_equals_its_solo_run_and_no_block_leaks(seeds, monkeypatch):
    monkeypatch.setattr(planning, "PLAN_TOKENS", 40)
    preempting = 0
    for seed in seeds:
        print("seed", seed)
        preempting += simulate(seed).admissions > 8
    assert preempting > 0


@pytest.mark.parametrize(
    ("number", "extent", "cause"),
    [
        (1, Extent(0, 0, 1, 0, [0]), "in place of 0"),
        (0, Extent(0, 0, 9, 0, [0]), "limit is 8"),
        (0, Extent(0, 0, 1, 0, [0, 1, 2]), "more blocks"),
    ],
)
def test_the_cloud_refuses_an_announcement_that_it_cannot_run(number, extent, cause):
    with pytest.raises(ValueError, match=cause):
        Backlog(8, 2).announce(Announcement(1, 0, number, [extent]))
