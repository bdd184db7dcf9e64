"""What comes of reading a file, and the limits on reading one."""

from dataclasses import dataclass, field

from midspan.shared.host.text import printable

MAX_DOCUMENT_BYTES = 64 << 20
MAX_UNPACKED_BYTES = 64 << 20
"""Of the XML in a DOCX. Its pictures are never unpacked."""
MAX_TEXT_CHARACTERS = 10_000_000
MAX_SECONDS = 60
"""Of processor time, so that a busy machine refuses no more files than an idle one."""
MAX_MEMORY = 1 << 30
MAX_AT_ONCE = 4


class Unreadable(Exception):
    """Its message is the cause, and follows the file's name."""


@dataclass
class Document:
    name: str
    text: str
    pages: int | None = None
    """Only a PDF has a fixed number."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each thing that the file holds and the text does not. None of them quotes the file."""

    @property
    def noted_text(self) -> str:
        """The text under its notes, so that the model knows what it has not been shown."""
        return "\n".join([*(f"Note: {note}" for note in self.notes), self.text])

    @property
    def prompt(self) -> str:
        """The document as it goes into a message."""
        return f"<document>\nTitle: {one_line(self.name)}\n{self.noted_text}\n</document>"


def one_line(name: str) -> str:
    return printable(" ".join(name.split()))


def check_length(characters: int) -> None:
    if characters > MAX_TEXT_CHARACTERS:
        raise Unreadable(f"its text is over the limit of {MAX_TEXT_CHARACTERS:,} characters")
