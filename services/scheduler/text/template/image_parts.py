"""Images in a chat. Each is one character of its turn's content, until the template takes that as a list of parts."""

from midspan.services.scheduler.text.formats.tool_format import Objects
from midspan.shared.protocol.jobs import Message

IMAGE = "\ud803"
"""Half of a surrogate pair, which no request can hold."""


def content_with_images(message: Message) -> str:
    return IMAGE.join(message.texts_around_images())


def with_content_parts(chat: Objects) -> Objects:
    """A vision model's template takes even plain text as parts, and some drop a string without a word."""
    return [turn | {"content": _parts(turn["content"])} if turn["content"] is not None else turn for turn in chat]


def _parts(content: str) -> Objects:
    parts: Objects = []
    for index, text in enumerate(content.split(IMAGE)):
        if index:
            parts.append({"type": "image"})
        if text or not content:
            parts.append({"type": "text", "text": text})
    return parts
