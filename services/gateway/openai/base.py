"""What OpenAI's two routes have in common: options, errors, usage and the frame of an answer."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from midspan.services.gateway.dialect import STATUSES, HttpError, Json, event, field_of, identifier, joint_salt
from midspan.services.gateway.strict_calls import StrictCalls
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Choice, Reply, Tuning, Usage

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

    def __init__(self, request: OpenAiRequest, prefix: str, whole: str, chunk: str) -> None:
        self.model = request.model
        self.stream = bool(request.stream)
        self._frame = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": chunk if self.stream else whole,
            "created": int(time.time()),
        }
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._includes = bool(request.include or request.select_token_ids)
        self.usage = Usage(0, 0)
        self.strict_calls = StrictCalls({})

    @staticmethod
    def refuse(error: MidspanError) -> HttpError:
        status = STATUSES.get(error.code, 500)
        kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
        code = _CODES.get(error.code, error.code)
        body = {"error": {"message": error.message, "type": kind, "param": field_of(error), "code": code}}
        return HttpError(status, body, event(body))

    def choices(self, job: int, reply: Reply, choice: Choice) -> list[Json]:
        """One, or in a stream as many as it takes chunks to say."""
        raise NotImplementedError

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [choice for job, reply in enumerate(replies) for choice in self._translate(job, reply)]
        return {**self._frame, "model": self.model, "choices": choices, "usage": self._usage()}

    def events(self, job: int, delta: Reply) -> Iterator[bytes]:
        for choice in self._translate(job, delta):
            chunk = {**self._frame, "model": self.model, "choices": [choice]}
            yield event(chunk | {"usage": None} if self._streams_usage else chunk)

    def closing(self) -> Iterator[bytes]:
        if self._streams_usage:
            yield event({**self._frame, "model": self.model, "choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _translate(self, job: int, reply: Reply) -> Iterator[Json]:
        if usage := reply.usage:
            for name in Usage.__struct_fields__:
                setattr(self.usage, name, getattr(self.usage, name) + getattr(usage, name))
        for choice in reply.choices:
            translated = self.choices(job, reply, choice)
            if self._includes or choice.finish_reason:
                extras = _present(choice, _CHOICE_EXTRAS)
                extras |= _present(reply, _REPLY_EXTRAS) if choice is reply.choices[0] else {}
                if extras:
                    translated[-1]["midspan"] = extras
            yield from translated

    def speaks(self, choice: Choice) -> bool:
        """Whether a delta with no text is still worth a chunk."""
        return bool(self._includes or choice.finish_reason or choice.logprobs)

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
    return {name: value for name in names if (value := getattr(holder, name)) is not None}
