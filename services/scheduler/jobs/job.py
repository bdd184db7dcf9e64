"""One request from admission to its last reply."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.jobs.answer import Answer
from midspan.services.scheduler.jobs.beam_search import BeamSearch, Branching
from midspan.services.scheduler.jobs.progress import ProgressMeter
from midspan.services.scheduler.jobs.prompt_report import PromptReport
from midspan.services.scheduler.jobs.request_stats import RequestStats
from midspan.services.scheduler.jobs.response_stream import Reader
from midspan.services.scheduler.text.grammar.answer_check import AnswerCheck
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.services.scheduler.text.output.processor import OutputProcessor
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.jobs import Choice, FinishReason, Reply, Request, Usage, failure_reply
from midspan.shared.protocol.messages import Edit

if TYPE_CHECKING:
    from midspan.services.scheduler.text.disguise import Disguise


class JobName(NamedTuple):
    """Each named key has ids of its own."""

    id: str
    owner: str


class Job:
    wake: Callable[[], Awaitable[None]]
    """The tracker sets this. It is called when a reply is due that no result from the edge has brought about."""

    def __init__(
        self,
        id: str,
        request: Request,
        response: Reader,
        stats: RequestStats,
        input_processor: InputProcessor,
        owner: str = "",
    ) -> None:
        self.id = id
        self.name = JobName(id, owner)
        self.on_end: Callable[[Reply], None] | None = None
        """It is given the last reply."""
        self.request = request
        self.response = response
        self.stats = stats
        self.disguise: Disguise | None = None
        """Set before its prompt is tokenized, if it gets pseudonyms. `request` stays as the caller sent it."""
        self.image_bytes = sum(len(image.data) for image in request.images)
        """What its images' files take, with their rows once those have come."""
        self.timer: asyncio.Task[None] | None = None
        """Fails the job when its time is up."""
        self.stalled_seconds = 0.0
        """How long the cluster has been down since the job last made progress."""
        self.max_beam_length = 0
        self.sequences: dict[ScheduledSequence, Answer | None] = {}
        """Those that are running or waiting. A beam has no answer of its own."""
        self.progress: ProgressMeter | None = None
        """Only if the request asks for it."""
        self._input_processor = input_processor
        self._prompt_report: PromptReport | None = None
        self._has_sent_choices = False
        self._answers: list[Answer] = []
        self._search: BeamSearch | None = None
        self._unsent: dict[Answer, None] = {}
        """The answers with something that has not been sent, in order."""
        self._delta_numbers = count()
        self._checks: dict[Answer, asyncio.Task[None]] = {}
        """The answers that have ended, and stay open until they are known to fit their schemas."""
        self._check_failure: MidspanError | None = None

    def prepare(self, first: ScheduledSequence) -> None:
        """Makes the job's sequences, once its prompt has been tokenized."""
        request = self.request
        processor = self._input_processor
        penalties = first.sampling.penalties
        self._prompt = list(first.tokens)
        self._stop_token_ids = first.stop_token_ids
        self._min_tokens = penalties.min_tokens if penalties else 0
        self._grammar = first.grammar
        is_restored = bool(self.disguise and self.disguise.counts)
        self._answer_check = AnswerCheck(request, processor.call_layout(request), first.grammar, is_restored)
        self._prompt_report = PromptReport(request, self._prompt, first.unscored, processor.spelling)
        if request.wants("progress"):
            self.progress = ProgressMeter(len(self._prompt))
        first.traced = self.stats.context is not None
        self.stats.on_tokenized(len(self._prompt))
        if request.beam_width and request.beam_width > 1:
            length_penalty = processor.options.length_penalty(request)
            self.max_beam_length = first.max_length
            self._search = BeamSearch(first, self._new_output(for_beam=True), request.beam_width, length_penalty)
            self.sequences = {first: None}
        else:
            choices = [first, *map(first.fork, range(1, request.n or 1))]
            self.sequences = {sequence: self._add_answer() for sequence in choices}

    def _new_output(self, for_beam: bool = False) -> OutputProcessor:
        outputs = self._input_processor.outputs
        restoring = self.disguise.new_filter() if self.disguise else None
        return outputs.create(self.request, self._prompt, self._grammar, self._min_tokens, for_beam, restoring)

    def _add_answer(self) -> Answer:
        index = len(self._answers)
        spelling = self._input_processor.spelling
        answer = Answer(index, self.request, self._new_output(), spelling, self._answer_check.is_needed)
        self._answers.append(answer)
        return answer

    # Taking the edge's results.

    def advance(self, sequence: ScheduledSequence, edit: Edit) -> Branching | None:
        """A sequence that has ended leaves `sequences`. A beam search may return new beams and spent ones."""
        assert self._prompt_report
        if edit.end == "broken":
            raise MidspanError("the model's hidden states or logits are not finite; try --dtype float32", "not_finite")
        if edit.end == "refused":
            raise invalid(f"the grammar cannot be used: {edit.problem}")
        if edit.end == "no_images":
            raise invalid(str(edit.problem))
        for logprobs in edit.prompt_logprobs or ():
            self._prompt_report.add(logprobs)
        if not edit.tokens:
            return None
        answer = self.sequences[sequence]
        if answer is None:
            return self._advance_beam(sequence, edit)
        for index, token in enumerate(edit.tokens):
            is_stop_token = edit.end == "stop" and index + 1 == len(edit.tokens)
            answer.push(token, edit.logprobs[index] if edit.logprobs else None, is_stop_token)
        self._unsent[answer] = None
        if edit.end or answer.has_stop_string:
            del self.sequences[sequence]
            self._end_answer(answer, edit.end or "stop")
        return None

    def _advance_beam(self, beam: ScheduledSequence, edit: Edit) -> Branching:
        assert self._search and edit.logprobs
        branching = self._search.report(beam, edit.logprobs[0])
        del self.sequences[beam]
        self.sequences |= dict.fromkeys(branching.beams)
        if not self.sequences:
            for answer, reason in self._take_best_beams(self._search):
                self._end_answer(answer, reason)
        return branching

    def _take_best_beams(self, search: BeamSearch) -> list[tuple[Answer, FinishReason]]:
        self._search = None
        answers: list[tuple[Answer, FinishReason]] = []
        for hypothesis in search.best()[: self.request.n or 1]:
            answer = self._add_answer()
            for token, logprobs in hypothesis.path():
                answer.push(token, logprobs, is_stop_token=token in self._stop_token_ids)
            answer.beam_score = search.score(hypothesis)
            self._unsent[answer] = None
            answers.append((answer, hypothesis.finish_reason or "cancelled"))
        return answers

    def _end_answer(self, answer: Answer, reason: FinishReason) -> None:
        """An answer that ran out of tokens says so itself, and is not checked."""
        answer.flush()
        if self._answer_check.is_needed and (reason == "stop" or answer.has_stop_string):
            self._checks[answer] = asyncio.create_task(self._check(answer))
        else:
            answer.close(reason)

    async def _check(self, answer: Answer) -> None:
        try:
            await self._answer_check.run(answer.whole_text(), is_cut=answer.is_cut)
        except MidspanError as error:
            self._check_failure = error
        except OSError as error:
            self._check_failure = MidspanError(f"the answer could not be checked: {error.strerror}", "unavailable")
        else:
            answer.close("stop")
            self._unsent[answer] = None
        del self._checks[answer]
        await self.wake()

    def _cancel_checks(self) -> None:
        for check in self._checks.values():
            check.cancel()

    # Replying.

    @property
    def usage(self) -> Usage:
        """So far."""
        usage = self.stats.usage
        usage.completion_tokens = sum(answer.token_count for answer in self._answers)
        usage.reasoning_tokens = sum(answer.reasoning_count for answer in self._answers)
        return usage

    def progress_reply(self, written: int, has_sampled: bool) -> Reply | None:
        assert self.progress
        progress = self.progress.advance(written, has_sampled)
        if not progress:
            return None
        return Reply(id=self.id, seq=self._next_seq(), finished=False, prompt_progress=progress)

    def next_reply(self) -> Reply | None:
        """The reply that is due, if one is. Raises if an answer has broken its schema."""
        assert self._prompt_report
        if self._check_failure:
            raise self._check_failure
        if not self.sequences and not self._checks:
            return self.finish()
        if not (self.request.stream and self._unsent and self._prompt_report.is_complete):
            return None
        choices = [answer.take() for answer in self._unsent]
        self._unsent = {}
        return self._reply(choices, finished=False)

    def finish(self) -> Reply:
        """What is still open counts as cancelled."""
        self._cancel_checks()
        if self._search:
            for answer, reason in self._take_best_beams(self._search):
                # A beam that has not been checked must not pass for one that fits.
                answer.close("cancelled" if self._answer_check.is_needed else reason)
        choices = []
        for answer in self._answers:
            if answer.finish_reason is None:
                answer.close("cancelled")
                self._unsent[answer] = None
            if answer in self._unsent:
                choices.append(answer.take())
        if not choices:
            choices = [Choice(index, "", [], "cancelled") for index in range(self.request.n or 1)]
        reply = self._reply(choices, finished=True)
        reply.usage = self.usage
        reply.stats = self.stats.final_stats()
        if self.disguise:
            reply.stats.pseudonyms = sum(self.disguise.counts.values())
            reply.stats.pseudonyms_by_kind = self.disguise.counts
        return reply

    def fail(self, error: MidspanError) -> Reply:
        self._cancel_checks()
        return failure_reply(error, self.id, self._next_seq())

    def _reply(self, choices: list[Choice], finished: bool) -> Reply:
        seq = self._next_seq()
        reply = Reply(id=self.id, seq=seq, finished=finished, choices=choices, steps=self.stats.take_steps())
        if not self._has_sent_choices and self._prompt_report and self._prompt_report.is_complete:
            self._prompt_report.move_into(reply)
        self._has_sent_choices = True
        return reply

    def _next_seq(self) -> int | None:
        return next(self._delta_numbers) if self.request.stream else None
