"""Parts a reasoning model's thinking from its answer, as they are written."""

from typing import Literal, NamedTuple, TypeAlias

from tokenizers import Tokenizer

Start: TypeAlias = Literal["undecided", "thinking", "answer"]


class Tags(NamedTuple):
    open: str
    close: str
    gap: str
    """The line breaks between the closing tag and the answer."""


THINK, MISTRAL_THINK = Tags("<think>", "</think>", "\n\n"), Tags("[THINK]", "[/THINK]", "")


def tags_of(tokenizer: Tokenizer) -> Tags | None:
    known = (tags for tags in (THINK, MISTRAL_THINK) if None not in map(tokenizer.token_to_id, tags[:2]))
    return next(known, None)


def start_after(tags: Tags, prompt_end: str, begun: str) -> Start:
    """Where a prompt leaves the model. `begun` is the message that it is to continue. Earlier tags mean nothing."""
    if begun.strip():
        return "thinking" if begun.lstrip().startswith(tags.open) and tags.close not in begun else "answer"
    if prompt_end.rstrip().endswith(tags.open):
        return "thinking"
    return "answer" if prompt_end.rstrip().endswith(tags.close) else "undecided"


class Thinking:
    """Only a tag at the very start opens the thinking. The line breaks next to the tags belong to neither part."""

    def __init__(self, tags: Tags, start: Start, spelt: bool = True) -> None:
        self._tags = tags
        self._spelt = spelt
        """Whether a tag counts when it is spelt out in other tokens. To a grammar, that is text."""
        self._thinking, self._answering = start == "thinking", start == "answer"
        self._fresh = True
        self._breaks, self._held = 0, ""
        """What may yet turn out to lead up to a tag: line breaks, then the start of the tag."""
        self._gap = 0

    @property
    def is_open(self) -> bool:
        return self._thinking and not self._answering

    def push(self, text: str, is_tag: bool = False) -> tuple[str, str]:
        """The thinking and the answer that are now final."""
        if self._answering:
            return "", self._after_gap(text)
        text, self._held = self._held + text, ""
        opening, closing, _ = self._tags
        counts = is_tag or self._spelt
        if self._fresh:
            self._breaks += len(text) - len(text := text.lstrip("\n"))
            if counts and text.startswith(opening):
                self._thinking = True
                return self.push(text.removeprefix(opening))
            if not text or (self._spelt and len(text) < len(opening) and opening.startswith(text)):
                self._held = text
                return "", ""
            if not self._thinking:
                self._answering = True
                return "", self._release(text)
            self._fresh, self._breaks = False, 0
        if counts and closing in text:
            thought, _, answer = text.partition(closing)
            self._answering, self._gap = True, len(self._tags.gap)
            thought, self._breaks = self._trimmed(thought), 0
            return thought, self._after_gap(answer)
        # No tag has its first letter twice.
        if self._spelt and (at := text.rfind(closing[0])) >= 0 and closing.startswith(text[at:]):
            text, self._held = text[:at], text[at:]
        return self._trimmed(text), ""

    def flush(self) -> tuple[str, str]:
        text, self._held = self._held, ""
        if not self._thinking:
            return "", self._release(text)
        return self._release(text) if text and not self._fresh else text, ""

    def _release(self, text: str) -> str:
        text, self._breaks = "\n" * self._breaks + text, 0
        return text

    def _trimmed(self, text: str) -> str:
        thought = self._release(words) if (words := text.rstrip("\n")) else ""
        self._breaks += len(text) - len(words)
        return thought

    def _after_gap(self, text: str) -> str:
        answer = text[: self._gap].lstrip("\n") + text[self._gap :]
        self._gap = 0 if answer else self._gap - len(text)
        return answer
