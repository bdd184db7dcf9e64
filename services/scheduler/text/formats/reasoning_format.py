"""What a file in `reasoning/` says about one way to set reasoning apart from the answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from midspan.services.scheduler.text.formats.call_layout import Mark
from midspan.shared.protocol.events import Reasoning, Text

Phase: TypeAlias = Literal["undecided", "reasoning", "answer"]


@dataclass(frozen=True)
class ReasoningFormat:
    """A model has the format whose `markers` are in its vocabulary, and whose `signature` is in its template."""

    open: str
    close: str
    markers: tuple[str, ...]
    """The tokens in the tags. With none the tags are plain text, and count only if the request asks for reasoning."""
    gap: str = ""
    """The line breaks between the closing tag and the answer."""
    is_inline: bool = False
    """Whether the family's templates take earlier reasoning within a message's content, between the tags."""
    signature: str = ""
    answer_tags: tuple[str, str] | None = None
    """Tags around the answer, which are dropped."""

    @property
    def forced_close(self) -> str:
        """What the server writes where the reasoning has spent its budget."""
        return "\n" + self.close + (self.answer_tags[0] if self.answer_tags else "")

    def occurs_in(self, template: str) -> bool:
        return any(text in template for text in (self.open, self.close, *self.markers))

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


@dataclass(frozen=True, kw_only=True)
class ChannelFormat(ReasoningFormat):
    """The model writes messages, each a header and a body. `open` and `close` are what goes around one of reasoning."""

    answer_heading: str
    """The header of the answer, with `body_start`."""
    header_starts: tuple[str, ...]
    body_start: str
    body_end: str
    read_header: Callable[[str], Reasoning | Text]
    """Gives an event of the body's kind. Its text is empty, but for the heading that the parser of a call needs."""

    @property
    def forced_close(self) -> str:
        """The next header is left to the model, since a call may follow."""
        return self.close

    def phase_after(self, prompt_end: str, prefill: str) -> Phase:
        return "answer" if prefill or prompt_end.endswith(self.answer_heading) else "undecided"

    def mark_history(self, content: str, mark: Mark, is_continued: bool) -> str:
        """The template writes the content as one message's body, which cannot hold another message."""
        return content
