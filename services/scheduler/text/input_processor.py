"""Turns a request into a sequence: rewrites, chat template, tokens, grammar and limits."""

import hashlib
import secrets
from collections.abc import Sequence

from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.text.formats.call_layout import CallLayout
from midspan.services.scheduler.text.formats.reasoning_format import ChannelFormat
from midspan.services.scheduler.text.formats.registry import DEFAULT_TOOL_FORMAT, tool_markers
from midspan.services.scheduler.text.grammar.constraint import constraint_of
from midspan.services.scheduler.text.history import with_parsed_calls
from midspan.services.scheduler.text.image_tokens import ImageTokens
from midspan.services.scheduler.text.options import RequestOptions
from midspan.services.scheduler.text.output.factory import OutputFactory
from midspan.services.scheduler.text.rewrites import rewritten
from midspan.services.scheduler.text.template.chat_template import ChatTemplate
from midspan.services.scheduler.text.template.variables import wants_thinking
from midspan.services.scheduler.text.thinking_budget import budget_of, reasoning_tags
from midspan.services.scheduler.text.tokens.control_tokens import unmarked
from midspan.services.scheduler.text.tokens.spelling import Spelling
from midspan.services.scheduler.text.tokens.vocabulary import Vocabulary
from midspan.shared.models.idefics3 import image_token_id
from midspan.shared.protocol.errors import MidspanError, Overflow, invalid
from midspan.shared.protocol.jobs import Request
from midspan.shared.protocol.messages import Grammar, ThinkingBudget
from midspan.shared.split.deployment import Deployment

MAX_PREDICTION_TOKENS = 32768
CHARACTERS_PER_TOKEN = 6
MAX_CUT_TOKENS = 256
"""More than cutting a text can add to the tokens before the cut."""


class InputProcessor:
    """Its methods are safe to call from any thread."""

    def __init__(self, deployment: Deployment) -> None:
        self._config = deployment.config
        self._prefix_cache = deployment.settings.prefix_cache
        self._vocabulary = Vocabulary(deployment.checkpoint)
        self._template = ChatTemplate(deployment.checkpoint, self._vocabulary)
        self._controls = self._template.controls
        image_token = image_token_id(deployment.checkpoint.config)
        self.image_tokens = (
            None if image_token is None else ImageTokens(image_token, self._controls, deployment.row_bytes)
        )
        reasoning = self._template.reasoning
        self._marker_ids = self._vocabulary.ids_of([*tool_markers(), *(reasoning.markers if reasoning else ())])
        self.tokenizer = self._vocabulary.tokenizer
        self.markers = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        self.spelling = Spelling(self.tokenizer)
        size = self.tokenizer.get_vocab_size()
        self._reasoning_tags = reasoning_tags(reasoning, self._controls, self.spelling, size) if reasoning else None

        # Many fine-tunes keep their base model's end token in the configs, and end their turns with another.
        endings = self._template.turn_endings()
        turn_end_ids = self._vocabulary.named_ids("eos_token", "eot_token", "eom_token")
        turn_end_ids += [self._controls.ids[text] for text in endings if text in self._controls.ids]
        turn_stops = [text for text in endings if text not in self._controls.ids]
        self.options = RequestOptions(deployment, turn_end_ids)
        self.outputs = OutputFactory(self._vocabulary, reasoning, self.options.stop_strings, turn_stops)

    def tokens(self, request: Request, image_layouts: Sequence[str] = (), is_bare: bool = False) -> list[int]:
        """The prompt's tokens. A long prompt releases the GIL while it is tokenized.

        Without `image_layouts`, each image counts as one token. A raw prompt that `is_bare` gets no BOS.
        """
        _check_has_one_prompt(request)
        original_messages = request.messages or []
        request = rewritten(request)
        if request.messages:
            added_messages = len(request.messages) - len(original_messages)
            text = self._template.render(with_parsed_calls(request, self._template.tool_format), added_messages)
            if self.image_tokens and image_layouts:
                text = self.image_tokens.expand(text, image_layouts)
            self._refuse_if_far_too_long(unmarked(text))
            tokens = self._controls.encode(text)
        elif request.prompt:
            self._refuse_if_far_too_long(request.prompt)
            tokens = self._vocabulary.encode_prompt(request.prompt, is_bare)
        else:
            tokens = request.prompt_token_ids or []
        if not tokens:
            raise invalid("the prompt is empty once it is tokenized")
        if self.image_tokens and not request.messages:
            self.image_tokens.refuse_in(tokens)
        self.options.check_tokens(tokens, "the prompt")
        return tokens

    def text(self, tokens: list[int]) -> str:
        self.options.check_tokens(tokens, "the tokens")
        (text,) = self.tokenizer.decode_batch([tokens], skip_special_tokens=False)
        return str(text)

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Tokenizes only the text's beginning, so that the work on a huge text depends on the context."""
        context = self._config.max_position_embeddings
        length = CHARACTERS_PER_TOKEN * (context + MAX_CUT_TOKENS)
        while 2 * length < len(text):
            (beginning,) = self.tokenizer.encode_batch_fast([text[:length]], add_special_tokens=False)
            count = len(beginning) - MAX_CUT_TOKENS
            if count >= context:
                message = f"the prompt has {count} tokens or more, and the model's context is {context}"
                raise MidspanError(message, "prompt_too_long", overflow=Overflow(count, context - 1))
            length *= 2

    def sequence(self, request: Request, tokens: list[int], kv_tokens: int) -> ScheduledSequence:
        """The request's first sequence. `kv_tokens` is the most that the KV cache holds of one."""
        options = self.options
        room = self._room_for_answer(len(tokens), kv_tokens)
        options.check(request)
        new_tokens = options.max_tokens(request, room)
        output_spec = options.output_spec(request)
        options.check_size(request, output_spec, len(tokens), new_tokens)
        scores_prompt = request.prompt_logprobs is not None or request.wants("loss", "perplexity")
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
            unscored=len(tokens) - 1 if scores_prompt else 0,
            prompt_top=request.prompt_logprobs or 0,
            grammar=grammar,
            thinking=self._thinking(request, tokens, new_tokens, has_grammar=grammar is not None),
            prediction=self._prediction(request),
        )

    def _room_for_answer(self, prompt_tokens: int, kv_tokens: int) -> int:
        limits = {"the model's context": self._config.max_position_embeddings, "the KV capacity": kv_tokens}
        tightest = min(limits.values())
        for name, limit in limits.items():
            if prompt_tokens >= limit:
                problem = f"leaves no room for an answer in {name} of {limit}"
                message = f"the prompt has {prompt_tokens} tokens, which {problem}"
                raise MidspanError(message, "prompt_too_long", overflow=Overflow(prompt_tokens, tightest - 1))
        return tightest - prompt_tokens

    def call_layout(self, request: Request) -> CallLayout:
        """How a grammar has this request's calls written."""
        tool_format = self._template.tool_format if request.offered_tools else DEFAULT_TOOL_FORMAT
        return tool_format.layout

    def _grammar(self, request: Request, tokens: list[int]) -> Grammar | None:
        reasoning = self._template.reasoning
        phase = self.outputs.first_phase(request, tokens)
        heading = reasoning.answer_heading if isinstance(reasoning, ChannelFormat) and phase != "answer" else ""
        constraint = constraint_of(request, self.call_layout(request), self._marker_ids, heading)
        if constraint is None:
            return None
        # With its likely words masked, a model that never reasons could write the opening tag and never close it.
        may_reason = phase == "undecided" and self._template.knows_reasoning and wants_thinking(request) is not False
        if reasoning and reasoning.markers and (phase == "reasoning" or may_reason):
            constraint = constraint.after_reasoning(reasoning, self._marker_ids, has_begun=phase == "reasoning")
        elif not heading and request.max_tokens != 1:  # Whitespace could take up the only token.
            constraint = constraint.after_prompt(self._vocabulary.decode_end(tokens))
        return constraint.completing(self.options.grammar(request, constraint.source))

    def _thinking(
        self, request: Request, tokens: list[int], new_tokens: int, has_grammar: bool
    ) -> ThinkingBudget | None:
        """None too where the model will not reason, or cannot reach the budget."""
        budget = budget_of(request, new_tokens)
        if budget is None or budget >= new_tokens or not self.outputs.parts_reasoning(request, has_grammar):
            return None
        assert self._reasoning_tags
        phase = self.outputs.first_phase(request, tokens)
        return None if phase == "answer" else ThinkingBudget(budget, phase == "reasoning", self._reasoning_tags)

    def _prediction(self, request: Request) -> list[int]:
        if not request.prediction:
            return []
        tokens = self._controls.encode(request.prediction.text)[:MAX_PREDICTION_TOKENS]
        return [token for token in tokens if token < self._config.vocab_size]

    def _salt(self, request: Request) -> bytes | None:
        if self._prefix_cache:
            return hashlib.sha256(request.cache_scope).digest()
        # With no prefix cache, the request's own choices and beams still share their prompt.
        sequence_count = request.beam_width or request.n or 1
        return secrets.token_bytes(32) if sequence_count > 1 else None


def _check_has_one_prompt(request: Request) -> None:
    given = [name for name in ("prompt", "messages", "prompt_token_ids") if getattr(request, name) is not None]
    if len(given) != 1:
        raise invalid(f"give one of prompt, messages and prompt_token_ids, not {' and '.join(given) or 'none'}")
    if not getattr(request, given[0]):
        raise invalid(f"{given[0]} is empty")
