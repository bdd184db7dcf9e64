"""What a file in `reasoning/` says about one way to set reasoning apart from the answer."""

from typing import Literal, NamedTuple, TypeAlias

from midspan.services.scheduler.text.formats.call_layout import Mark

Phase: TypeAlias = Literal["undecided", "reasoning", "answer"]


class ReasoningFormat(NamedTuple):
    """A model has the format whose two tags are tokens of its vocabulary."""

    open: str
    close: str
    gap: str = ""
    """The line breaks between the closing tag and the answer."""
    is_inline: bool = False
    """Whether the family's templates take earlier reasoning within a message's content, between the tags."""

    def occurs_in(self, template: str) -> bool:
        return self.open in template or self.close in template

    def phase_after(self, prompt_end: str, prefill: str) -> Phase:
        """Where a prompt leaves the model. `prefill` is the message that it is to continue."""
        if prefill.strip():
            is_open = prefill.lstrip().startswith(self.open) and self.close not in prefill
            return "reasoning" if is_open else "answer"
        # Only the prompt's last tag counts, since a user may have written the others.
        if prompt_end.rstrip().endswith(self.open):
            return "reasoning"
        if prompt_end.rstrip().endswith(self.close):
            return "answer"
        return "undecided"

    def mark_history(self, content: str, mark: Mark, is_continued: bool) -> str:
        """An earlier answer with its tags marked, if it opens with reasoning."""
        before, opening, rest = content.partition(self.open)
        reasoning, closing, answer = rest.partition(self.close)
        if before.strip() or not opening or not (closing or is_continued):
            return content
        return before + mark(opening) + reasoning + mark(closing) + answer
