"""A simulated contender: the real models' guesses and verdicts, in virtual time, with a GPU's stage times."""

import asyncio
from array import array

from midspan.bench import texts
from midspan.bench.cases import Case, Sample
from midspan.kernels.batch import Chunk, blocks_for
from midspan.services.edge.core.sequence import Guide, Sequence, shared_length
from midspan.services.edge.core.speculation import Drafted
from midspan.services.edge.core.step import Drafting, EdgeStep
from midspan.services.edge.sampling.grammars import Grammars
from midspan.services.edge.spec_decode.draft_model import DraftModel
from midspan.services.scheduler.core.kv_cache_manager import KVCacheManager
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.cost_model.costs import Route, StageCosts
from midspan.shared.protocol.messages import Admission
from midspan.shared.runner.model_runner import ModelRunner
from midspan.shared.split.deployment import Deployment
from midspan.shared.split.stages import whole_model
from midspan.simulator.forecast import emulated_link
from midspan.simulator.world import Model, World

KV_TOKENS = 2048


def _stage(layers: int, one_ms: float, many_ms: float) -> StageCosts:
    return StageCosts(layers, [(1, one_ms / 1000), (128, many_ms / 1000)])


# Assumed, not measured: for one row and for 128, of a 70B model with 8-bit weights. The cloud reads 2.5 TB/s and
# sustains 500 TFLOP/s. The edge, which also has a 1B draft, reads 0.8 TB/s and sustains 100 TFLOP/s.
GPU_STAGES = _stage(1, 1.5, 3), _stage(78, 28, 42), _stage(1, 3, 6)
GPU_DRAFT, GPU_ROW_BYTES = _stage(16, 3, 5), 16384


class _Oracle:
    """A whole model in this process, which remembers its answers."""

    def __init__(self, deployment: Deployment, vocabulary: int) -> None:
        changes = {"unsplit": True, "kv_cache_tokens": KV_TOKENS}
        deployment = Deployment(deployment.settings.model_copy(update=changes))
        runner = ModelRunner(deployment, [whole_model(deployment)])
        runner.allocate()
        self._model = DraftModel(runner.backend, runner.stages[0], vocabulary, deployment.config.vocab_size)
        self._groups = len(deployment.cache_groups)
        self._computed: list[int] = []
        self._known: dict[tuple[int, ...], Drafted] = {}

    def after(self, sequence: Sequence, tokens: list[int]) -> Drafted:
        if (key := tuple(tokens)) not in self._known:
            start = shared_length(self._computed, tokens[:-1])
            blocks = array("i", range(self._groups * blocks_for(len(tokens))))
            so_far = Sequence(0, sequence.admission, 0, tokens, guide=sequence.guide)
            (self._known[key],) = self._model.run([so_far], [Chunk(start, len(tokens) - start, 1, blocks)])
            self._computed = tokens
        return self._known[key]


class RealModels(Model):
    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.input_processor = deployment, InputProcessor(deployment)
        self._grammars = Grammars(deployment)
        self._target = _Oracle(deployment, deployment.config.vocab_size)
        self._draft = deployment.draft and _Oracle(deployment.draft, deployment.config.vocab_size)

    def tail(self, step: EdgeStep) -> list[int]:
        drawn, at = [], 0
        for index, (sequence, span) in enumerate(zip(step.sequences, step.batch, strict=True)):
            tokens, counts = sequence.tokens[: span.start] + step.tokens[at : at + span.rows], step.live(index)
            for end in range(len(tokens) + 1 - span.sampled, len(tokens) + 1):
                drawn.append(self._target.after(sequence, tokens[:end]).token if counts else 0)
            at += span.rows
        return drawn

    def draft(self, drafting: Drafting) -> list[Drafted]:
        assert self._draft
        spans = zip(*drafting, strict=True)
        return [self._draft.after(one, one.tokens[: span.start + span.rows]) for one, span in spans if span.sampled]

    def guide(self, admission: Admission) -> Guide | str:
        return asyncio.run(self._grammars.guide(admission))


class Replay:
    def __init__(self, models: RealModels, **changes: object) -> None:
        self._models = models
        self._settings = settings = models.deployment.settings.model_copy(update=changes)
        self._route = Route(*GPU_STAGES, emulated_link(settings), GPU_ROW_BYTES)
        self._draft = GPU_DRAFT if models.deployment.draft else None

    def variants(self, case: Case) -> list[str]:
        return [""] if case.has_text and case.streams == 1 else []

    def run(self, case: Case, variant: str) -> Sample:
        input_processor, request = self._models.input_processor, texts.requests(case)[0]
        world = World(
            self._settings, self._route, KVCacheManager(blocks_for(KV_TOKENS)), self._models, draft=self._draft
        )
        world.submit([input_processor.sequence(request, input_processor.tokens(request), KV_TOKENS)])
        while world.advance():
            pass
        return Sample.of_answers(list(world.token_times.values()), self._settings.rtt_ms)
