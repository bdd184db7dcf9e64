"""The tokens that stand for images in a prompt, and which of them each image's rows belong to."""

from collections.abc import Sequence
from itertools import groupby, islice

from midspan.services.scheduler.core.block_hashes import ImageSpan
from midspan.services.scheduler.text.tokens.control_tokens import ControlTokens
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.messages import ImageRows


class ImageTokens:
    def __init__(self, token_id: int, controls: ControlTokens, row_bytes: int) -> None:
        spelling = next((text for text, id in controls.ids.items() if id == token_id), None)
        if spelling is None:
            raise MidspanError(f"the model's image_token_id, {token_id}, is no special token of its tokenizer")
        self._id = token_id
        self._spelling = spelling
        self._controls = controls
        self._row_bytes = row_bytes

    def expand(self, prompt: str, layouts: Sequence[str]) -> str:
        """The template writes one marked image token for each image. Its layout takes that token's place."""
        first, *rest = prompt.split(self._controls.mark(self._spelling))
        if len(rest) != len(layouts):
            raise invalid("the model's chat template has no place for an image in such a message", "messages")
        return first + "".join(self._controls.mark(layout) + text for layout, text in zip(layouts, rest, strict=True))

    def refuse_in(self, tokens: list[int]) -> None:
        """For a prompt that is no chat, where the token would have no rows."""
        if self._id in tokens:
            raise invalid(f"the prompt has the image token {self._spelling}; send images in messages")

    def spans(self, tokens: list[int], images: Sequence[tuple[bytes, bytes]]) -> list[ImageSpan]:
        """Takes each image's digest and rows. The labels of its tiles part an image into several spans."""
        size = self._row_bytes
        if tokens.count(self._id) * size != sum(len(rows) for _, rows in images):
            raise MidspanError("the encoder's rows do not match the prompt's image tokens", "unavailable")
        positions = (position for position, token in enumerate(tokens) if token == self._id)
        spans = []
        for digest, rows in images:
            numbered = enumerate(islice(positions, len(rows) // size))
            for shift, run in groupby(numbered, lambda pair: pair[1] - pair[0]):
                numbers = [number for number, _ in run]
                first = numbers[0]
                end = numbers[-1] + 1
                spans.append(ImageSpan(digest, ImageRows(first + shift, end + shift, rows[first * size : end * size])))
        return spans
