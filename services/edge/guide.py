"""One sequence's way through a grammar, on llguidance: which tokens may follow, and which must."""

from llguidance import LLMatcher, LLTokenizer

from midspan.services.edge.sequence import Jump, shared_length

CONTEXT_TOKENS = 4
"""How many earlier tokens are tokenized again with a seam, since a token depends on its neighbours."""
KEPT_MASKS = 160


class GrammarGuide:
    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, prompt: int) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._path: list[int] = []
        """The answer as it was last seen. The matcher has consumed `_at` of it."""
        self._at = 0
        self._masks: dict[int, bytes] = {}

    @property
    def problem(self) -> str | None:
        return self._matcher.get_error().partition("\n")[0][:300] if self._matcher.is_error() else None

    def _note(self, answer: list[int]) -> None:
        if (same := shared_length(self._path, answer)) < len(answer):
            self._go_to(min(self._at, same))
            self._path = answer
            self._masks = {at: mask for at, mask in self._masks.items() if same - KEPT_MASKS < at <= same}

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
        self._note(answer := tokens[self._prompt : end])
        if len(answer) not in self._masks:
            self._go_to(len(answer))
            self._masks[len(answer)] = self._matcher.compute_bitmask()
        return self._masks[len(answer)]

    def jump(self, tokens: list[int], end: int, drawn: list[int], settled: int, seam: bool) -> Jump:
        before = tokens[self._prompt : end]
        self._seek(answer := before + drawn)
        forced = self._matcher.compute_ff_bytes()
        if drawn and (forced or seam):
            kept = settled - self._prompt
            self._seek(answer := answer[:kept] + self._respelt(answer[:kept][-CONTEXT_TOKENS:], answer[kept:], forced))
        # These leave out a last token that could begin a longer one.
        self._seek(answer := answer + self._matcher.compute_ff_tokens())
        ending = [self._tokenizer.eos_token] if self._matcher.is_stopped() else []
        same = min(shared_length(before, answer), len(answer) - 1) if drawn else len(before)
        return Jump(self._prompt + same, answer[same:] + ending, bool(forced))

    def _respelt(self, context: list[int], recent: list[int], forced: bytes) -> list[int]:
        """The recent tokens as the tokenizer would write them between their neighbours, forced text and all."""
        tokenizer = self._tokenizer
        if any(map(tokenizer.is_special_token, context + recent)) or b"\xff" in forced:
            return recent
        lead, own = tokenizer.decode_bytes(context), tokenizer.decode_bytes(recent)
        respelt, length = [], 0
        for token in tokenizer.tokenize_bytes(lead + own + forced):
            if length >= len(lead + own):
                break
            began, length = length, length + len(tokenizer.decode_bytes([token]))
            if began < len(lead) < length:
                return recent
            respelt += [token] * (began >= len(lead))
        spelt = tokenizer.decode_bytes(respelt)
        sound = spelt.startswith(own) and (own + forced).startswith(spelt)
        return respelt if sound and not any(map(tokenizer.is_special_token, respelt)) else recent
