"""Turns a request into a sequence: template, tokens and limits."""

import hashlib
import secrets

import msgspec

from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.text.call_form import PLAIN, CallForm
from midspan.services.scheduler.text.control_tokens import unmarked
from midspan.services.scheduler.text.grammar import constraint_of
from midspan.services.scheduler.text.options import RequestOptions, invalid
from midspan.services.scheduler.text.output_processor import OutputProcessor
from midspan.services.scheduler.text.spelling import Spelling
from midspan.services.scheduler.text.template import ChatTemplate, switch_of
from midspan.services.scheduler.text.thinking import Start, Thinking, start_after, tags_of
from midspan.services.scheduler.text.vocabulary import Vocabulary
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.jobs import Request
from midspan.shared.protocol.markers import MARKERS
from midspan.shared.protocol.messages import Grammar
from midspan.shared.split.deployment import Deployment

MAX_PREDICTED = 32768
LETTERS_A_TOKEN = 6
SEAM_TOKENS = 256
"""More than cutting a text can add to the tokens before the cut."""
END_TOKENS = 8
"""Enough of a prompt's end to hold a tag and the space after it."""


class InputProcessor:
    def __init__(self, deployment: Deployment) -> None:
        checkpoint = deployment.checkpoint
        self._config = deployment.config
        self._prefix_cache = deployment.settings.prefix_cache
        self._vocabulary = Vocabulary(checkpoint)
        self.tokenizer = self._vocabulary.tokenizer
        self.spelling = Spelling(self.tokenizer)
        self._tags = tags_of(self.tokenizer)
        self._template = ChatTemplate(checkpoint, self._vocabulary, self._tags)
        self._controls = self._template.controls
        self._tag_ids = self._ids(self._tags[:2] if self._tags else ())
        self._marker_ids = self._ids(MARKERS)

        # Many fine-tunes keep their base model's end token in the configs, and end their turns with another.
        endings = self._template.turn_endings()
        turn_ends = self._vocabulary.ids("eos_token", "eot_token", "eom_token")
        turn_ends += [self._controls.ids[text] for text in endings if text in self._controls.ids]
        self._spelt_endings = [text for text in endings if text not in self._controls.ids]
        self.options = RequestOptions(deployment, turn_ends)

    def _ids(self, texts: tuple[str, ...]) -> dict[str, int]:
        return {text: id for text in texts if (id := self.tokenizer.token_to_id(text)) is not None}

    def tokens(self, request: Request) -> list[int]:
        """Safe to call from any thread. A long prompt releases the GIL while it is tokenized."""
        given = [name for name in ("prompt", "messages", "prompt_token_ids") if getattr(request, name) is not None]
        if len(given) != 1:
            raise invalid(f"give one of prompt, messages and prompt_token_ids, not {' and '.join(given) or 'none'}")
        if not getattr(request, given[0]):
            raise invalid(f"{given[0]} is empty")
        if request.messages:
            text = self._template.render(request)
            self._check_beginning(unmarked(text))
            tokens = self._controls.encode(text)
        elif request.prompt:
            self._check_beginning(request.prompt)
            tokens = self._vocabulary.encode_prompt(request.prompt)
        else:
            tokens = request.prompt_token_ids or []
        if not tokens:
            raise invalid("the prompt is empty once it is tokenized")
        self.options.check_tokens(tokens, "the prompt")
        return tokens

    def _check_beginning(self, text: str) -> None:
        """So that the work on a text that is far too long depends on the context, and not on the text."""
        context = self._config.max_position_embeddings
        length = LETTERS_A_TOKEN * (context + SEAM_TOKENS)
        while 2 * length < len(text):
            count = len(self.tokenizer.encode_batch_fast([text[:length]], add_special_tokens=False)[0]) - SEAM_TOKENS
            if count >= context:
                message = f"the prompt has {count} tokens or more, and the model's context is {context}"
                raise MidspanError(message, "prompt_too_long")
            length *= 2

    def transcript(
        self, request: Request, prompt: list[int], min_tokens: int, has_grammar: bool, padding: str = ""
    ) -> OutputProcessor:
        stops = request.stop_strings
        if not (request.ignore_eos or has_grammar):
            stops = [*stops, *self.options.stop_strings, *(self._spelt_endings if request.messages else ())]
        markers = self.markers(request)
        thinking = self.thinking(request, prompt, has_grammar)
        return OutputProcessor(
            self.tokenizer, prompt, stops, min_tokens, markers, thinking, padding, self._vocabulary.special
        )

    def markers(self, request: Request) -> dict[int, str]:
        """The tokens that are written out even if they are special."""
        ids = (self._tag_ids if request.messages else {}) | (self._marker_ids if request.offered_tools else {})
        return {id: text for text, id in ids.items()}

    def thinking(self, request: Request, tokens: list[int], has_grammar: bool) -> Thinking | None:
        if not self._tags or (start := self._start(request, tokens)) == "answer":
            return None
        return Thinking(self._tags, start, spelt=not has_grammar)

    def _start(self, request: Request, tokens: list[int]) -> Start:
        if not (self._tags and request.messages):
            return "answer"
        begun = request.messages[-1].content if request.continue_final_message else None
        return start_after(self._tags, self.spelling.text(tokens[-END_TOKENS:]), begun or "")

    def call_form(self, request: Request) -> CallForm:
        return self._template.capabilities.form if request.offered_tools else PLAIN

    def _grammar(self, request: Request, tokens: list[int]) -> Grammar | None:
        constraint = constraint_of(request, self.call_form(request), self._marker_ids)
        if constraint is None:
            return None
        start = self._start(request, tokens)
        # With its likely words masked, a model that never thinks could open the thinking and never close it.
        may_think = start == "undecided" and self._template.knows_thinking and switch_of(request) is not False
        if self._tags and (start == "thinking" or may_think):
            opening, closing = self._tag_ids.values()
            constraint = constraint.after_thinking(opening if may_think else None, closing, self._tags.gap)
        elif request.max_tokens != 1:  # Whitespace could take up the only token.
            constraint = constraint.after_prompt(self.spelling.text(tokens[-END_TOKENS:]))
        return constraint.completing(self.options.grammar(request, constraint.source))

    def _prediction(self, request: Request) -> list[int]:
        content = request.prediction.content if request.prediction else ""
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        return self._controls.encode(text)[:MAX_PREDICTED] if text else []

    def sequence(self, request: Request, tokens: list[int], kv_tokens: int) -> ScheduledSequence:
        """Safe to call from any thread."""
        context, options = self._config.max_position_embeddings, self.options
        for limit, name in ((context, "the model's context"), (kv_tokens, "the KV capacity")):
            if len(tokens) >= limit:
                message = (
                    f"the prompt has {len(tokens)} tokens, which leaves no room for an answer in {name} of {limit}"
                )
                raise MidspanError(message, "prompt_too_long")
        options.check(request)
        new_tokens, output_spec = (
            options.max_tokens(request, min(context, kv_tokens) - len(tokens)),
            options.output_spec(request),
        )
        options.check_size(request, output_spec, len(tokens), new_tokens)
        scored = request.prompt_logprobs is not None or request.wants("loss", "perplexity")
        grammar = self._grammar(request, tokens)
        return ScheduledSequence(
            tokens,
            max_length=len(tokens) + new_tokens,
            stop_token_ids=options.stop_token_ids(request),
            sampling=options.sampling(request),
            salt=self._salt(request),
            priority=request.priority or 0,
            output_spec=output_spec,
            prompt=len(tokens),
            unscored=len(tokens) - 1 if scored else 0,
            prompt_top=request.prompt_logprobs or 0,
            grammar=grammar,
            prediction=[token for token in self._prediction(request) if token < self._config.vocab_size],
        )

    def _salt(self, request: Request) -> bytes | None:
        if self._prefix_cache:
            return hashlib.sha256(msgspec.json.encode([request.user or None, request.cache_salt])).digest()
        # Its own choices and beams still share the prompt.
        return secrets.token_bytes(32) if (request.beam_width or request.n or 1) > 1 else None
