"""OpenAI's /v1/completions."""

import uuid
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from midspan.services.gateway.dialect import Json
from midspan.services.gateway.openai.base import OpenAi, OpenAiRequest, finish_reason
from midspan.shared.protocol.errors import invalid
from midspan.shared.protocol.jobs import MAX_CHOICES, Choice, Logprob, Reply, TopCount, decode_body

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAiRequest, kw_only=True, forbid_unknown_fields=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0)] | None = DEFAULT_MAX_TOKENS
    logprobs: TopCount | None = None
    echo: bool | None = None
    best_of: int | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Json]:
        prompt = self.prompt
        if isinstance(prompt, str):
            return [{"prompt": prompt}]
        if len({type(one) for one in prompt}) > 1:
            raise invalid("a list of prompts must be all strings, all token ids or all lists of them", "prompt")
        if isinstance(prompt[0], int):
            return [{"prompt_token_ids": prompt}]
        if len(prompt) * (self.n or 1) > MAX_CHOICES:
            raise invalid(f"{len(prompt)} prompts times n is more than {MAX_CHOICES} choices", "prompt")
        return [{"prompt" if isinstance(one, str) else "prompt_token_ids": one} for one in prompt]


class Completions(OpenAi):
    request_type: ClassVar = CompletionRequest

    def __init__(self, body: bytes) -> None:
        request = decode_body(body, self.request_type)
        self._request = request
        super().__init__(request, "cmpl", "text_completion", "text_completion")
        if request.best_of not in (None, request.n or 1):
            raise invalid("best_of must equal n; beam_width searches for the best", "best_of")
        # With max_tokens 0, one token is made and dropped.
        own: Json = {"max_tokens": 1 if request.max_tokens == 0 else request.max_tokens, "logprobs": request.logprobs}
        if request.echo:
            own |= {"prompt_logprobs": request.logprobs, "include": [*(request.include or ()), "prompt_text"]}
        self.jobs = [request.tuning() | own | prompt for prompt in request.prompts()]
        if len(self.jobs) > 1:
            # The scheduler takes ids of the form GROUP/N for one caller's, when it shares out the cluster.
            group = uuid.uuid4().hex
            for number, job in enumerate(self.jobs):
                job["id"] = f"{group}/{number}"
        self._echoes: dict[int, tuple[str, list[Logprob]]] = {}
        """By job: the prompt's text and its logprobs."""
        self._offsets: dict[int, int] = {}
        """By choice: the `text_offset` of its next token."""

    def _translate(self, job: int, reply: Reply) -> Iterator[Json]:
        if self._request.echo and reply.prompt_text is not None:
            text = self.jobs[job].get("prompt", reply.prompt_text)
            self._echoes[job] = (text, reply.prompt_logprobs or [])
            reply.prompt_text = None
        if self._request.max_tokens == 0:
            reply.choices = [Choice(choice.index, "", [], "length") for choice in reply.choices]
            if reply.usage:
                reply.usage.completion_tokens = 0
        return super()._translate(job, reply)

    def spell(self, job: int, choice: Choice) -> list[Json]:
        index = job * (self._request.n or 1) + choice.index
        text = choice.text
        entries = choice.logprobs or []
        if index not in self._offsets:
            self._offsets[index] = 0
            prompt_text, prompt_entries = self._echoes.get(job, ("", []))
            text = prompt_text + text
            entries = prompt_entries + entries
        if not (text or self.needs_chunk(choice)):
            return []
        logprobs = None if self._request.logprobs is None else self._logprobs(index, entries)
        return [{"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason(choice)}]

    def _logprobs(self, index: int, entries: list[Logprob]) -> Json:
        offsets = list(accumulate((len(one.token) for one in entries), initial=self._offsets[index]))
        self._offsets[index] = offsets.pop()
        return {
            "tokens": [_name(one) for one in entries],
            "token_logprobs": [one.logprob for one in entries],
            "top_logprobs": [_alternatives(one) for one in entries],
            "text_offset": offsets,
        }


def _alternatives(entry: Logprob) -> Json | None:
    """They include the token itself. A prompt's first token has none."""
    if entry.logprob is None:
        return None
    return {_name(other): other.logprob for other in [*entry.top_logprobs, entry]}


def _name(entry: Logprob) -> str:
    """Here tokens are keys, so pieces of characters must not all be spelt alike."""
    if entry.bytes:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.bytes)
    return entry.token
