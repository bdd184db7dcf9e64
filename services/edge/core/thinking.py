"""Follows a sequence's reasoning, and says which token must come next once its budget is spent. No I/O and no tensors.

The rule depends on the tokens alone, so draft tokens, a recompute and any batch all meet the same one.
"""

from typing import Literal, NamedTuple

from midspan.shared.protocol.messages import ThinkingBudget

OTHER_TEXT = "\0"
"""Stands for a token that can be no part of a tag."""


class Rule(NamedTuple):
    """For the next token."""

    forced: int | None = None
    barred: int | None = None


NO_RULE = Rule()


class _State(NamedTuple):
    phase: Literal["undecided", "reasoning", "answer"]
    recent: str = ""
    """The end of the text, in which a tag may have begun."""
    spent: int = 0
    """The tokens of reasoning."""
    closed: int = 0
    """How many of the closing tokens have been written."""


class Thinking:
    def __init__(self, budget: ThinkingBudget, prompt: int) -> None:
        self._budget = budget
        self._tags = budget.tags
        self._prompt = prompt
        self._read = prompt
        self._state = _State("reasoning" if budget.has_begun else "undecided")
        """After the first `_read` tokens, which no rollback can change."""

    def rule(self, tokens: list[int], end: int, settled: int) -> Rule:
        """For the token after the first `end`. The first `settled` will never change."""
        settled = min(settled, end)
        if settled > self._read:
            self._state = self._after(self._state, tokens[self._read : settled])
            self._read = settled
        state = self._after(self._state, tokens[self._read : end])
        if state.spent < self._budget.tokens:
            return NO_RULE
        if self._is_closing(state):
            return Rule(forced=self._tags.closing[state.closed])
        reopening = self._tags.reopening
        if reopening and state.phase == "undecided" and end > self._prompt and tokens[end - 1] == reopening[0]:
            return Rule(barred=reopening[1])
        return NO_RULE

    def _is_closing(self, state: _State) -> bool:
        return state.closed > 0 or (state.phase == "reasoning" and state.spent >= self._budget.tokens)

    def _after(self, state: _State, tokens: list[int]) -> _State:
        closing = self._tags.closing
        for token in tokens:
            closed = 0
            if self._is_closing(state) and token == closing[state.closed]:
                closed = (state.closed + 1) % len(closing)
            spent = state.spent + (state.phase == "reasoning")
            recent = state.recent + self._tags.spellings.get(token, OTHER_TEXT)
            state = self._past_tags(_State(state.phase, recent, spent, closed))
        return state

    def _past_tags(self, state: _State) -> _State:
        """As in the scheduler's filters, the opening tag counts only where nothing but line breaks precedes it."""
        tags = self._tags
        phase, recent, spent, closed = state
        if phase == "undecided":
            recent = recent.lstrip("\n")
            if recent.startswith(tags.open):
                phase = "reasoning"
            elif not tags.open.startswith(recent):
                phase = "answer"
        if phase == "reasoning" and tags.close in recent:
            phase = "answer"
        if phase == "answer" and tags.next_message and recent.endswith(tags.next_message):
            phase = "undecided"
            recent = ""
        if phase != "undecided":
            recent = recent[-max(len(tags.close), len(tags.next_message)) :]
        return _State(phase, recent, spent, closed)
