"""Turns a request into a sequence: template, tokens, limits and the checkpoint's defaults."""

import hashlib
import secrets
from typing import Annotated

import msgspec
from msgspec import Meta
from tokenizers import Tokenizer

from midspan.services.scheduler.planner import Sequence
from midspan.services.scheduler.template import ChatTemplate
from midspan.shared.deployment import Deployment
from midspan.shared.errors import MidspanError
from midspan.shared.jobs import Request
from midspan.shared.messages import Sampling

# Below this, dividing by the temperature only overflows.
GREEDY_TEMPERATURE = 1e-5


class Defaults(msgspec.Struct):
    """The part of generation_config.json that is used."""

    eos_token_id: int | list[int] = []
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0


def _invalid(message: str) -> MidspanError:
    return MidspanError(message, "invalid_request")


class Intake:
    def __init__(self, deployment: Deployment) -> None:
        checkpoint = deployment.checkpoint
        self._config = deployment.config
        self._prefix_cache = deployment.settings.prefix_cache
        self._template = ChatTemplate(checkpoint)
        checkpoint.file("tokenizer.json")
        text = checkpoint.text("tokenizer.json")
        try:
            self.tokenizer: Tokenizer = Tokenizer.from_str(text or "")
        except Exception as error:  # tokenizers raises the base class.
            raise MidspanError(f"cannot read tokenizer.json of {checkpoint.model}: {error}") from None
        # Some checkpoints carry these over from training; they would cut or pad a prompt without a word.
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        written = [("eos_token_id", checkpoint.config.get("eos_token_id"))]
        written += checkpoint.json("generation_config.json").items()
        try:
            values = {key: value for key, value in written if value is not None}
            self._defaults = msgspec.convert(values, Defaults, strict=False)
        except msgspec.ValidationError as error:
            raise MidspanError(f"the generation config of {checkpoint.model} is wrong: {error}") from None

    def tokens(self, request: Request) -> list[int]:
        """Safe to call from any thread. A long prompt releases the GIL while it is tokenized."""
        given = [name for name in ("prompt", "messages", "prompt_token_ids") if getattr(request, name) is not None]
        if len(given) != 1:
            raise _invalid(f"give one of prompt, messages and prompt_token_ids, not {' and '.join(given) or 'none'}")
        if not getattr(request, given[0]):
            raise _invalid(f"{given[0]} is empty")
        tokens = request.prompt_token_ids
        if tokens is None:
            # A template writes its own special tokens.
            text = self._template.render(request.messages) if request.messages else request.prompt
            tokens = self.tokenizer.encode_batch_fast([text], add_special_tokens=not request.messages)[0].ids
        if not tokens:
            raise _invalid("the prompt is empty once it is tokenized")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._config.vocab_size:
                raise _invalid(f"token id {token} is outside the vocabulary, 0 to {self._config.vocab_size - 1}")
        return tokens

    def sequence(self, request: Request, tokens: list[int], kv_tokens: int) -> Sequence:
        context, defaults = self._config.max_position_embeddings, self._defaults
        for limit, name in ((context, "the model's context"), (kv_tokens, "the KV capacity")):
            if len(tokens) >= limit:
                message = (
                    f"the prompt has {len(tokens)} tokens, which leaves no room for an answer in {name} of {limit}"
                )
                raise MidspanError(message, "prompt_too_long")
        temperature = defaults.temperature if request.temperature is None else request.temperature
        top_k = defaults.top_k if request.top_k is None else request.top_k
        sampling = Sampling(
            temperature=temperature if temperature >= GREEDY_TEMPERATURE else 0.0,
            top_k=top_k if 0 < top_k < self._config.vocab_size else 0,
            top_p=request.top_p or defaults.top_p,
            seed=secrets.randbits(63) if request.seed is None else request.seed,
        )
        eos = [defaults.eos_token_id] if isinstance(defaults.eos_token_id, int) else defaults.eos_token_id
        max_length = min(context, kv_tokens, len(tokens) + (request.max_tokens or context))
        stops = [] if request.ignore_eos else eos
        return Sequence(tokens, max_length, stops, sampling, self._salt(request), request.priority or 0)

    def _salt(self, request: Request) -> bytes | None:
        if self._prefix_cache:
            return hashlib.sha256((request.cache_salt or "").encode()).digest()
        # Its own choices still share the prompt.
        return secrets.token_bytes(32) if (request.n or 1) > 1 else None
