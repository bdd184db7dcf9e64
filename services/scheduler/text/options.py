"""A request's options, checked and filled in from the checkpoint's generation config, in the edge's terms."""

import secrets
from collections.abc import Iterable
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.models.multimodal import special_token
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.jobs import Request, StopString, StopStrings
from midspan.shared.protocol.messages import Grammar, OutputSpec, Penalties, Sampling
from midspan.shared.split.deployment import Deployment

T = TypeVar("T")

MIN_TEMPERATURE = 1e-5
"""Sampling is greedy below this, where dividing by the temperature only overflows."""
MAX_NUMBERS = 8_000_000
"""In one reply, which is then about 160 MB of JSON."""
NUMBERS_IN_A_LOGPROB = 4
BANNED = -100.0
"""The bias of a token that the generation config suppresses."""
UNSUPPORTED_DEFAULTS: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("penalty_alpha", "top_h", "sequence_bias", "begin_suppress_tokens", "force_words_ids"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers", "token_healing"), 0),
}
"""Keys of generation_config.json that would change answers, each with the value at which it does nothing."""


class Defaults(msgspec.Struct):
    """The part of generation_config.json that is used."""

    eos_token_id: int | list[int] = []
    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    min_new_tokens: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop_strings: StopString | StopStrings = []
    suppress_tokens: list[int] = []
    bad_words_ids: list[Annotated[list[int], Meta(min_length=1, max_length=1)]] = []


def _given_or(given: T | None, default: T) -> T:
    return default if given is None else given


def _read_defaults(checkpoint: Checkpoint) -> Defaults:
    entries = [("eos_token_id", special_token(checkpoint.config, "eos_token_id"))]
    entries += checkpoint.json("generation_config.json").items()
    values = {key: value for key, value in entries if value is not None}
    try:
        defaults = msgspec.convert(values, Defaults, strict=False)
    except msgspec.ValidationError as error:
        raise MidspanError(f"the generation config of {checkpoint.model} is wrong: {error}") from None
    for key, neutral in UNSUPPORTED_DEFAULTS.items():
        if values.get(key) and values[key] != neutral:
            raise MidspanError(
                f"generation_config.json of {checkpoint.model} sets {key}, which Midspan does not apply; "
                "to run without it, take it out of that file in a local copy of the model"
            )
    return defaults


class RequestOptions:
    def __init__(self, deployment: Deployment, turn_ends: Iterable[int]) -> None:
        """`turn_ends` are the tokens that end a turn by the tokenizer's config or the chat template."""
        self._config = deployment.config
        self._defaults = _read_defaults(deployment.checkpoint)
        named = self._defaults.eos_token_id
        ends = [named] if isinstance(named, int) else named
        self.eos = [one for one in dict.fromkeys([*ends, *turn_ends]) if 0 <= one < self._config.vocab_size]
        banned = [*self._defaults.suppress_tokens, *(word[0] for word in self._defaults.bad_words_ids)]
        self._bias = {token: BANNED for token in banned if 0 <= token < self._config.vocab_size}

    def check(self, request: Request) -> None:
        """What the fields' own types cannot say."""
        for name in ("logit_bias", "stop_token_ids", "select_token_ids"):
            self.check_tokens(getattr(request, name) or (), name)
        if request.max_tokens and (request.min_tokens or 0) > request.max_tokens:
            raise invalid(f"min_tokens, {request.min_tokens}, is more than max_tokens, {request.max_tokens}")
        for name in ("tools", "continue_final_message", "chat_template_kwargs"):
            if getattr(request, name) and request.messages is None:
                raise invalid(f"{name} needs messages")
        if request.thinking_token_budget is not None and request.messages is None:
            raise invalid("thinking_token_budget needs messages", "thinking_token_budget")
        if request.logprobs is False and request.top_logprobs:
            raise invalid("top_logprobs needs logprobs")
        if not isinstance(request.logprobs, bool | None) and request.top_logprobs not in (None, request.logprobs):
            raise invalid("logprobs and top_logprobs ask for different numbers of alternatives")
        if request.wants("progress") and not request.stream:
            raise invalid("progress needs a stream", "include")
        _check_response_format(request)
        _check_beams(request)

    def check_tokens(self, tokens: Iterable[int], name: str) -> None:
        size = self._config.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise invalid(f"token id {str(token)[:30]} is outside the vocabulary, 0 to {size - 1}, in {name}")

    def max_tokens(self, request: Request, room: int) -> int:
        default = max(self._defaults.max_new_tokens or room, request.min_tokens or 0)
        return min(room, request.max_tokens or default)

    def length_penalty(self, request: Request) -> float:
        return _given_or(request.length_penalty, self._defaults.length_penalty)

    @property
    def stop_strings(self) -> list[str]:
        stops = self._defaults.stop_strings
        return [stops] if isinstance(stops, str) else stops

    def grammar(self, request: Request, source: str) -> Grammar:
        if (request.beam_width or 1) > 1:
            raise invalid("beam_width cannot be used with structured output")
        if request.ignore_eos:
            raise invalid("ignore_eos cannot be used with structured output")
        if not self.eos:
            raise invalid("structured output needs a model that names its end-of-sequence token")
        return Grammar(source, self.eos, jumps=request.jump_forward is not False)

    def stop_token_ids(self, request: Request) -> list[int]:
        ids = set(request.stop_token_ids or ())
        if not request.ignore_eos:
            ids.update(self.eos)
        return sorted(ids)

    def sampling(self, request: Request) -> Sampling:
        defaults = self._defaults
        temperature = _given_or(request.temperature, defaults.temperature if defaults.do_sample else 0.0)
        top_k = _given_or(request.top_k, defaults.top_k)
        top_p = _given_or(request.top_p, defaults.top_p)
        is_greedy = temperature < MIN_TEMPERATURE or top_p == 0 or request.beam_width is not None
        penalties = Penalties(
            _given_or(request.presence_penalty, defaults.presence_penalty),
            _given_or(request.frequency_penalty, defaults.frequency_penalty),
            _given_or(request.repetition_penalty, defaults.repetition_penalty),
            self._bias | (request.logit_bias or {}),
            min(_given_or(request.min_tokens, defaults.min_new_tokens), self._config.max_position_embeddings),
        )
        return Sampling(
            temperature=0.0 if is_greedy else temperature,
            top_k=top_k if 0 < top_k < self._config.vocab_size else 0,
            top_p=top_p or 1.0,
            seed=_given_or(request.seed, secrets.randbits(63)),
            min_p=_given_or(request.min_p, defaults.min_p),
            penalties=None if penalties == Penalties() else penalties,
        )

    def output_spec(self, request: Request) -> OutputSpec | None:
        width = request.beam_width or 1
        output_spec = OutputSpec(
            top=request.top_count or 0,
            logits=request.wants("logits") or bool(request.select_token_ids),
            selected=request.select_token_ids,
            probs=request.wants("all_probs"),
            states=request.wants("hidden_states"),
            # Enough that `width` go on even if each beam's best are stop tokens.
            candidates=max(2, 1 + len(self.stop_token_ids(request))) * width if width > 1 else 0,
        )
        needs_logprobs = request.top_count is not None or request.wants("cumulative_logprob", "probs")
        return output_spec if needs_logprobs or output_spec != OutputSpec() else None

    def check_size(self, request: Request, output_spec: OutputSpec | None, prompt_tokens: int, new_tokens: int) -> None:
        if request.prompt_logprobs is not None:
            numbers = prompt_tokens * NUMBERS_IN_A_LOGPROB * (request.prompt_logprobs + 1)
            if numbers > MAX_NUMBERS:
                raise invalid(f"prompt_logprobs would give {numbers} numbers, and a reply holds {MAX_NUMBERS}")
        if not output_spec:
            return
        rows = request.beam_width or request.n or 1
        if not request.stream:
            rows *= new_tokens
        numbers = rows * self._numbers_per_token(output_spec)
        if numbers > MAX_NUMBERS:
            remedy = "lower n" if request.stream else "lower max_tokens or ask for a stream"
            raise invalid(f"what is asked for would give {numbers} numbers, and a reply holds {MAX_NUMBERS}; {remedy}")

    def _numbers_per_token(self, output_spec: OutputSpec) -> int:
        numbers = NUMBERS_IN_A_LOGPROB * (output_spec.top + 1)
        if output_spec.logits:
            numbers += len(output_spec.selected) if output_spec.selected else self._config.vocab_size
        if output_spec.probs:
            numbers += self._config.vocab_size
        if output_spec.states:
            numbers += self._config.hidden_size
        return numbers


def _check_response_format(request: Request) -> None:
    response_format = request.response_format
    if not response_format or not response_format.json_schema:
        return
    if response_format.type != "json_schema":
        raise invalid(f"json_schema needs the type json_schema, not {response_format.type}", "response_format.type")
    if response_format.json_schema.description and request.messages is None:
        raise invalid("a description needs messages", "response_format.json_schema.description")


def _check_beams(request: Request) -> None:
    if not request.beam_width:
        if request.length_penalty not in (None, 1):
            raise invalid("length_penalty needs beam_width", "length_penalty")
        return
    if (request.n or 1) > request.beam_width:
        raise invalid(f"n, {request.n}, is more than beam_width, {request.beam_width}")
    if request.beam_width > 1 and request.stream:
        raise invalid("a beam search cannot be streamed: give beam_width or stream, not both")
    neutral_values = {"top_k": (None, 0, -1), "top_p": (None, 1), "min_p": (None, 0)}
    for name, neutral in neutral_values.items():
        if getattr(request, name) not in neutral:
            raise invalid(f"a beam search does not sample: give beam_width or {name}, not both", name)
