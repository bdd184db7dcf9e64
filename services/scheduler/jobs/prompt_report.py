"""What a job's first reply says about its prompt: its text, its tokens and their logprobs."""

import math
import statistics

from midspan.services.scheduler.jobs.answer import encoded
from midspan.services.scheduler.text.tokens.spelling import Spelling
from midspan.shared.protocol.jobs import Logprob, Reply, Request
from midspan.shared.protocol.messages import Logprobs

MAX_EXPONENT = 700.0
"""A float overflows soon after e to this power."""


class PromptReport:
    def __init__(self, request: Request, tokens: list[int], unscored: int, spelling: Spelling) -> None:
        """The edge will send the logprobs of the last `unscored` tokens."""
        self._request = request
        self._tokens = tokens
        self._unscored = unscored
        self._spelling = spelling
        self._loss: list[float] = []
        self._logprobs: list[Logprob] = []

    @property
    def is_complete(self) -> bool:
        return not self._unscored

    def add(self, logprobs: Logprobs) -> None:
        if self._request.prompt_logprobs is not None:
            token = self._tokens[-self._unscored]
            self._logprobs.append(encoded(self._spelling.logprob(token, logprobs)))
        self._loss.append(-logprobs.logprob)
        self._unscored -= 1

    def move_into(self, reply: Reply) -> None:
        request = self._request
        if request.wants("prompt_text"):
            reply.prompt_text = self._spelling.text(self._tokens)
        if request.wants("prompt_token_ids"):
            reply.prompt_token_ids = self._tokens
        if request.prompt_logprobs is not None:
            reply.prompt_logprobs = [self._spelling.logprob(self._tokens[0], None), *self._logprobs]
        if request.wants("loss"):
            reply.loss = self._loss
        if request.wants("perplexity") and self._loss:
            reply.perplexity = math.exp(min(statistics.fmean(self._loss), MAX_EXPONENT))
        self._loss = []
        self._logprobs = []
