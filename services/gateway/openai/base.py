"""What OpenAI's two routes have in common: options, errors, usage and an answer's envelope."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from midspan.services.gateway.dialect import HttpError, Json, field_of
from midspan.services.gateway.event_stream import sse_event
from midspan.services.gateway.prefix_cache import identifier, joint_salt
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Choice, PromptProgress, Reply, Tuning, Usage
from midspan.shared.protocol.statuses import STATUSES

_CODES = {"prompt_too_long": "context_length_exceeded", "unauthorized": "invalid_api_key"}
_CHOICE_EXTRAS = "stop_reason", "cumulative_logprob", "beam_score", "probs", "all_probs", "logits", "hidden_states"
_REPLY_EXTRAS = "prompt_text", "prompt_token_ids", "loss", "perplexity", "steps", "stats"


class StreamOptions(Struct):
    include_usage: bool | None = None


class OpenAiRequest(Tuning, kw_only=True):
    model: str | None = None
    stream_options: StreamOptions | None = None
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    # These cannot change an answer.
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None

    def tuning(self) -> Json:
        options = {name: getattr(self, name) for name in Tuning.__struct_fields__}
        # OpenAI has split `user` into these two fields. The prefix cache is kept apart by all three.
        user = identifier(self.user)
        options["user"] = identifier(self.safety_identifier) or user
        other_name = user if user != options["user"] else None
        options["cache_salt"] = joint_salt(self.cache_salt, identifier(self.prompt_cache_key), other_name)
        return {name: value for name, value in options.items() if value is not None}


class OpenAi:
    """A subclass says what a choice looks like."""

    keep_alive = b": keep-alive\n\n"

    def __init__(self, request: OpenAiRequest, id_prefix: str, whole_object: str, chunk_object: str) -> None:
        self.model = request.model
        self.stream = bool(request.stream)
        self._envelope = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": chunk_object if self.stream else whole_object,
            "created": int(time.time()),
        }
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._wants_extras = bool(set(request.include or ()) - {"progress"} or request.select_token_ids)
        self._progress_by_job: dict[int, PromptProgress] = {}
        self.usage = Usage(0, 0)

    @staticmethod
    def refuse(error: MidspanError) -> HttpError:
        status = STATUSES.get(error.code, 500)
        if status == 429:
            kind = "rate_limit_error"
        elif status < 500:
            kind = "invalid_request_error"
        else:
            kind = "server_error"
        code = _CODES.get(error.code, error.code)
        body = {"error": {"message": error.message, "type": kind, "param": field_of(error), "code": code}}
        return HttpError(status, body)

    def breaking_off(self, refusal: HttpError) -> bytes:
        return sse_event(refusal.body)

    def spell(self, job: int, choice: Choice) -> list[Json]:
        """The choice in this route's JSON: one object, or in a stream one for each chunk that it takes."""
        raise NotImplementedError

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [choice for job, reply in enumerate(replies) for choice in self._translate(job, reply)]
        return {**self._envelope, "model": self.model, "choices": choices, "usage": self._usage()}

    def events(self, job: int, delta: Reply) -> Iterator[bytes]:
        if delta.prompt_progress:
            yield self._chunk(choices=[], prompt_progress=self._progress(job, delta.prompt_progress))
        for choice in self._translate(job, delta):
            yield self._chunk(choices=[choice])

    def _chunk(self, **fields: object) -> bytes:
        chunk: Json = {**self._envelope, "model": self.model, **fields}
        if self._streams_usage:
            chunk["usage"] = None
        return sse_event(chunk)

    def _progress(self, job: int, progress: PromptProgress) -> PromptProgress:
        """A completion may have several prompts. Those that have begun are added up."""
        self._progress_by_job[job] = progress
        begun = self._progress_by_job.values()
        return PromptProgress(sum(one.processed for one in begun), sum(one.total for one in begun))

    def closing(self) -> Iterator[bytes]:
        if self._streams_usage:
            yield sse_event({**self._envelope, "model": self.model, "choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _translate(self, job: int, reply: Reply) -> Iterator[Json]:
        if reply.usage:
            self.usage.prompt_tokens += reply.usage.prompt_tokens
            self.usage.completion_tokens += reply.usage.completion_tokens
            self.usage.cached_tokens += reply.usage.cached_tokens
        for choice in reply.choices:
            translated = self.spell(job, choice)
            if self._wants_extras or choice.finish_reason:
                extras = _present(choice, _CHOICE_EXTRAS)
                if choice is reply.choices[0]:
                    extras |= _present(reply, _REPLY_EXTRAS)
                if extras:
                    translated[-1]["midspan"] = extras
            yield from translated

    def needs_chunk(self, choice: Choice) -> bool:
        """Whether a delta with no text is still worth a chunk."""
        return bool(self._wants_extras or choice.finish_reason or choice.logprobs)

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def finish_reason(choice: Choice) -> str | None:
    return "stop" if choice.finish_reason == "cancelled" else choice.finish_reason


def _present(holder: object, names: Sequence[str]) -> Json:
    values = {name: getattr(holder, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}
