"""One request from admission to its last reply."""

import asyncio
import math
import statistics
from collections.abc import Awaitable, Callable
from itertools import count

from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.jobs.answer import Answer, encoded
from midspan.services.scheduler.jobs.beam_search import BeamSearch
from midspan.services.scheduler.jobs.request_stats import RequestStats
from midspan.services.scheduler.jobs.response_stream import Reader
from midspan.services.scheduler.text.answer_check import check_answer
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.services.scheduler.text.output_processor import OutputProcessor
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Choice, Failure, Logprob, Reply, Request
from midspan.shared.protocol.messages import Edit, Logprobs

LARGEST_EXPONENT = 700.0


class Job:
    wake: Callable[[], Awaitable[None]]
    """The docket sets this. It is told when there is news that no result from the edge has brought."""

    def __init__(
        self, id: str, request: Request, response: Reader, account: RequestStats, input_processor: InputProcessor
    ) -> None:
        self.id = id
        self.request = request
        self.response = response
        self.account = account
        self.alarm: asyncio.Task[None] | None = None
        self.stalled = 0.0
        """The seconds of outage since it last made progress."""
        self.longest_beam = 0
        self.sequences: dict[ScheduledSequence, Answer | None] = {}
        """Those that are running or waiting. A beam has no answer of its own."""
        self._input_processor = input_processor
        self._prompt: list[int] = []
        self._answers: list[Answer] = []
        self._search: BeamSearch | None = None
        self._fresh: dict[Answer, None] = {}
        """The answers with something that has not been sent."""
        self._unscored = 0
        self._loss: list[float] = []
        self._prompt_logprobs: list[Logprob] = []
        self._deltas = count()
        self._checks: dict[Answer, asyncio.Task[None]] = {}
        """The answers that have ended, and stay open until they are known to fit their schema."""
        self._breach: MidspanError | None = None

    def prepare(self, first: ScheduledSequence) -> None:
        request = self.request
        self._prompt, self._unscored = list(first.tokens), first.unscored
        self._stop_token_ids, penalties = first.stop_token_ids, first.sampling.penalties
        self._min_tokens = penalties.min_tokens if penalties else 0
        self._grammar = first.grammar
        first.traced = self.account.context is not None
        self.account.tokenized(len(self._prompt))
        if request.beam_width and request.beam_width > 1:
            length_penalty = self._input_processor.options.length_penalty(request)
            self.longest_beam = first.max_length
            self._search = BeamSearch(first, self._transcript(), request.beam_width, length_penalty)
            self.sequences = {first: None}
        else:
            choices = [first, *map(first.fork, range(1, request.n or 1))]
            self.sequences = {sequence: self._add_answer() for sequence in choices}

    def _transcript(self) -> OutputProcessor:
        has_grammar = self._grammar is not None
        padding = self._grammar.padding if self._grammar else ""
        return self._input_processor.transcript(self.request, self._prompt, self._min_tokens, has_grammar, padding)

    def _add_answer(self) -> Answer:
        self._answers.append(
            Answer(len(self._answers), self.request, self._transcript(), self._input_processor.spelling)
        )
        return self._answers[-1]

    def advance(
        self, sequence: ScheduledSequence, edit: Edit
    ) -> tuple[list[ScheduledSequence], list[ScheduledSequence]] | None:
        """A sequence that has ended leaves `sequences`. A beam search may return new beams and spent ones."""
        if edit.end == "broken":
            raise MidspanError("the model's hidden states or logits are not finite; try --dtype float32", "not_finite")
        if edit.end == "refused":
            raise MidspanError(f"the grammar cannot be used: {edit.problem}", "invalid_request")
        for reading in edit.prompt_logprobs or ():
            self._score(reading)
        if not edit.tokens:
            return None
        if answer := self.sequences[sequence]:
            for index, token in enumerate(edit.tokens):
                stops = edit.end == "stop" and index + 1 == len(edit.tokens)
                answer.push(token, edit.logprobs[index] if edit.logprobs else None, stops)
            self._fresh[answer] = None
            if edit.end or answer.transcript.stopped:
                del self.sequences[sequence]
                if (edit.end == "stop" or answer.transcript.stopped) and self._grammar and self._grammar.checked:
                    end = len(sequence.tokens) - 1 if edit.end == "stop" else len(sequence.tokens)
                    spoken = sequence.tokens[len(self._prompt) : end]
                    self._checks[answer] = asyncio.create_task(self._check(answer, spoken))
                else:
                    answer.close(edit.end or "stop")
            return None
        assert self._search and edit.logprobs
        beams, spent = self._search.report(sequence, edit.logprobs[0])
        del self.sequences[sequence]
        self.sequences |= dict.fromkeys(beams)
        return beams, spent

    async def _check(self, answer: Answer, tokens: list[int]) -> None:
        try:
            text = await asyncio.to_thread(self._text_of, tokens)
            await check_answer(
                self.request, self._input_processor.call_form(self.request), text, self._answers.index(answer)
            )
        except MidspanError as error:
            self._breach = error
        except OSError as error:
            self._breach = MidspanError(f"the answer could not be checked: {error.strerror}", "unavailable")
        else:
            answer.close("stop")
            self._fresh[answer] = None
        del self._checks[answer]
        await self.wake()

    def _text_of(self, tokens: list[int]) -> str:
        """Written anew, since a stream keeps no text that it has sent."""
        transcript = self._transcript()
        for token in tokens:
            transcript.push(token)
        transcript.close()
        return transcript.take()[0]

    def _drop_checks(self) -> None:
        for check in self._checks.values():
            check.cancel()

    def _score(self, reading: Logprobs) -> None:
        if self.request.prompt_logprobs is not None:
            self._prompt_logprobs.append(
                encoded(self._input_processor.spelling.logprob(self._prompt[-self._unscored], reading))
            )
        self._loss.append(-reading.logprob)
        self._unscored -= 1

    def news(self) -> Reply | None:
        """The reply that is due, if one is. Raises if an answer has broken its schema."""
        if self._breach:
            raise self._breach
        if not self.sequences and not self._checks:
            return self.finish()
        if not (self.request.stream and self._fresh) or self._unscored:
            return None
        fresh, self._fresh = self._fresh, {}
        return self._reply([answer.take() for answer in fresh], finished=False)

    def finish(self) -> Reply:
        """What is still open counts as cancelled."""
        self._drop_checks()
        if self._search:
            self._take_best_beams(self._search)
        choices = []
        for answer in self._answers:
            if answer.reason is None or answer in self._fresh or not self.request.stream:
                if answer.reason is None:
                    answer.close("cancelled")
                choices.append(answer.take())
        choices = choices or [Choice(index, "", [], "cancelled") for index in range(self.request.n or 1)]
        reply, account = self._reply(choices, finished=True), self.account
        account.usage.completion_tokens = sum(answer.transcript.token_count for answer in self._answers)
        reply.usage, reply.stats = account.usage, account.final_stats()
        return reply

    def _take_best_beams(self, search: BeamSearch) -> None:
        for hypothesis in search.best()[: self.request.n or 1]:
            answer = self._add_answer()
            for token, reading in hypothesis.path():
                answer.push(token, reading, stops=token in self._stop_token_ids)
            answer.beam_score = search.score(hypothesis)
            answer.close(hypothesis.reason or "cancelled")

    def _reply(self, choices: list[Choice], finished: bool) -> Reply:
        reply = Reply(id=self.id, seq=self._seq(), finished=finished, choices=choices, steps=self.account.take_steps())
        if not reply.seq and self._prompt and not self._unscored:
            self._describe_prompt(reply)
        return reply

    def _describe_prompt(self, reply: Reply) -> None:
        request, spelling = self.request, self._input_processor.spelling
        if request.wants("prompt_text"):
            reply.prompt_text = spelling.text(self._prompt)
        if request.wants("prompt_token_ids"):
            reply.prompt_token_ids = self._prompt
        if request.prompt_logprobs is not None:
            reply.prompt_logprobs = [spelling.logprob(self._prompt[0], None), *self._prompt_logprobs]
        if request.wants("loss"):
            reply.loss = self._loss
        if request.wants("perplexity") and self._loss:
            reply.perplexity = math.exp(min(statistics.fmean(self._loss), LARGEST_EXPONENT))
        self._loss, self._prompt_logprobs = [], []

    def fail(self, error: MidspanError) -> Reply:
        self._drop_checks()
        return Reply(id=self.id, seq=self._seq(), finished=True, error=Failure(error.code, error.message))

    def _seq(self) -> int | None:
        return next(self._deltas) if self.request.stream else None
