"""One sequence's way through a grammar, on llguidance: which tokens may follow, and which must."""

import numpy
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from midspan.services.edge.core.guide import Jump, shared_length
from midspan.services.edge.sampling.json_layout import JsonLayout

CONTEXT_TOKENS = 4
"""How many earlier tokens are retokenized along with the recent ones, since a token depends on its neighbours."""
MAX_KEPT_MASKS = 160
SPECIAL = b"\xff"
"""In forced bytes, llguidance writes this before a special token."""


class GrammarGuide:
    def __init__(
        self,
        matcher: LLMatcher,
        tokenizer: LLTokenizer,
        prompt: int,
        is_json: bool = False,
        allowed: NDArray[numpy.uint8] | None = None,
    ) -> None:
        """`allowed` has a bit for each token that may be written at all, apart from one that ends the answer."""
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._path: list[int] = []
        """The answer as it was last seen. The matcher has consumed `_at` of it."""
        self._at = 0
        self._masks: dict[int, bytes] = {}
        self._allowed = allowed
        self._is_json = is_json
        self._layouts = [JsonLayout()]
        """Before each token of the path, as far as they have been needed."""
        self._comma = tokenizer.tokenize_bytes(b",")
        self._closing_brace = tokenizer.tokenize_bytes(b"}")

    @property
    def problem(self) -> str | None:
        return self._matcher.get_error().partition("\n")[0][:300] if self._matcher.is_error() else None

    def _note(self, answer: list[int]) -> None:
        same = shared_length(self._path, answer)
        if same < len(answer):
            self._go_to(min(self._at, same))
            self._path = answer
            del self._layouts[same + 1 :]
            self._masks = {at: mask for at, mask in self._masks.items() if same - MAX_KEPT_MASKS < at <= same}

    def _go_to(self, at: int) -> None:
        if at < self._at:
            self._matcher.rollback(self._at - at)
        elif at > self._at:
            self._matcher.consume_tokens(self._path[self._at : at])
        self._at = at

    def _seek(self, answer: list[int]) -> None:
        self._note(answer)
        self._go_to(len(answer))

    def mask(self, tokens: list[int], end: int) -> bytes:
        answer = tokens[self._prompt : end]
        self._note(answer)
        if len(answer) not in self._masks:
            self._go_to(len(answer))
            self._masks[len(answer)] = self._compute_mask()
        return self._masks[len(answer)]

    def _compute_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._allowed is None:
            return mask
        bits = numpy.frombuffer(mask, numpy.uint8)[: len(self._allowed)] & self._allowed
        if self._matcher.is_accepting():
            for token in self._tokenizer.eos_tokens:
                bits[token // 8] |= 1 << token % 8
        return bits.tobytes()

    def jump(self, tokens: list[int], end: int, sampled: list[int], settled: int, after_forced: bool) -> Jump:
        before = tokens[self._prompt : end]
        answer = before + sampled
        self._seek(answer)
        forced = self._matcher.compute_ff_bytes()
        ahead, is_whole = self._in_layout(forced) if self._is_json else (forced, False)
        rest = ahead
        if sampled and (ahead or after_forced):
            kept = settled - self._prompt
            retokenized = self._retokenized(answer[:kept][-CONTEXT_TOKENS:], answer[kept:], ahead)
            decode = self._tokenizer.decode_bytes
            absorbed = len(decode(retokenized)) - len(decode(answer[kept:]))
            rest = ahead[absorbed:]
            answer = answer[:kept] + retokenized
        # Both of these leave out a last token that could begin a longer one.
        if ahead != forced:
            answer = answer + self._tokens_of(rest, answer[-1:], is_whole)
        self._seek(answer)
        answer = answer + self._matcher.compute_ff_tokens()
        self._seek(answer)
        ending = [self._tokenizer.eos_token] if self._matcher.is_stopped() else []
        same = min(shared_length(before, answer), len(answer) - 1) if sampled else len(before)
        return Jump(self._prompt + same, answer[same:] + ending, bool(ahead))

    def _tokens_of(self, text: bytes, recent: list[int], is_whole: bool) -> list[int]:
        if is_whole or not text:
            return self._tokenizer.tokenize_bytes(text)
        return self._tokenizer.tokenize_partial(text, recent)[0]

    def _layout(self) -> JsonLayout:
        """Where the matcher is. A special token, such as the one that ends the thinking, starts it afresh."""
        for token in self._path[len(self._layouts) - 1 : self._at]:
            if self._tokenizer.is_special_token(token):
                self._layouts.append(JsonLayout())
            else:
                self._layouts.append(self._layouts[-1].after(self._tokenizer.decode_bytes([token])))
        return self._layouts[self._at]

    def _in_layout(self, forced: bytes) -> tuple[bytes, bool]:
        """The text that must follow if the model keeps to its layout, and whether no more text can follow that."""
        matcher = self._matcher
        layout = self._layout()
        ahead = b""
        consumed = 0
        piece = forced or self._next_in(layout)
        while piece and SPECIAL not in piece:
            tokens = self._tokenizer.tokenize_bytes(piece)
            if not tokens or matcher.validate_tokens(tokens) < len(tokens):
                break
            matcher.consume_tokens(tokens)
            consumed += len(tokens)
            ahead += piece
            layout = layout.after(piece)
            if matcher.is_stopped():
                piece = b""
                break
            piece = matcher.compute_ff_bytes() or self._next_in(layout)
        is_whole = matcher.is_stopped() or SPECIAL in piece
        if consumed:
            matcher.rollback(consumed)
        if not ahead:
            return forced, is_whole
        if SPECIAL in piece:
            ahead += piece.partition(SPECIAL)[0]
        return ahead, is_whole

    def _next_in(self, layout: JsonLayout) -> bytes:
        """Whitespace as the model wrote it before, and the one mark that the grammar allows after it."""
        if not (layout.awaits_key or layout.ended_value or layout.awaits_space):
            return b""
        may_go_on = self._matcher.validate_tokens(self._comma)
        may_close = self._matcher.validate_tokens(self._closing_brace)
        if layout.awaits_key and not may_close:
            gap = layout.before_key()
            return b"" if gap is None else gap + b'"'
        if layout.awaits_space and not may_close:
            return b" "
        if layout.ended_value and may_go_on != may_close:
            return b"," if may_go_on else layout.before_closing() + b"}"
        if layout.ended_value and not may_go_on:
            return b":"
        return b""

    def _retokenized(self, context: list[int], recent: list[int], forced: bytes) -> list[int]:
        """The recent tokens as the tokenizer would write them between their neighbours, forced text and all."""
        tokenizer = self._tokenizer
        if any(map(tokenizer.is_special_token, context + recent)) or SPECIAL in forced:
            return recent
        lead = tokenizer.decode_bytes(context)
        own = tokenizer.decode_bytes(recent)
        retokenized = []
        length = 0
        for token in tokenizer.tokenize_bytes(lead + own + forced):
            if length >= len(lead + own):
                break
            began = length
            length += len(tokenizer.decode_bytes([token]))
            if began < len(lead) < length:
                return recent
            if began >= len(lead):
                retokenized.append(token)
        text = tokenizer.decode_bytes(retokenized)
        is_faithful = text.startswith(own) and (own + forced).startswith(text)
        return retokenized if is_faithful and not any(map(tokenizer.is_special_token, retokenized)) else recent
