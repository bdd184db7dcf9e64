"""The prefix cache's keys. Hashes never leave the scheduler."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from midspan.kernels.batch import BLOCK_TOKENS
from midspan.shared.protocol.messages import ImageRows


class ImageSpan(NamedTuple):
    """Consecutive image tokens of a prompt."""

    digest: bytes
    """Of the image. The tokens are the same for any image of its shape."""
    rows: ImageRows


def hash_block(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all that came before."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=32).digest()


@dataclass(slots=True)
class BlockHashes:
    """The hashes of one sequence's logical blocks. Only tokens that can no longer change may be hashed."""

    full: list[bytes] = field(default_factory=list)
    inherited: bytes | None = None
    """Of a beam: the hash of the partial block that its parent left."""
    partial: bytes | None = None
    """Of a beam that has run: the hash of the partial block that it left."""

    def extend(self, salt: bytes, tokens: list[int], length: int, images: Sequence[ImageSpan] = ()) -> None:
        """Hashes the first `length` blocks, if they are not hashed yet."""
        while len(self.full) < length:
            self.full.append(self.hash_next(salt, tokens, (len(self.full) + 1) * BLOCK_TOKENS, images))

    def hash_next(self, salt: bytes, tokens: list[int], end: int, images: Sequence[ImageSpan] = ()) -> bytes:
        """Of the block that follows the hashed ones, up to the position `end`."""
        parent = self.full[-1] if self.full else salt
        start = len(self.full) * BLOCK_TOKENS
        for image in images:
            if start <= image.rows.start < end:
                parent = hashlib.blake2b(parent + image.digest, digest_size=32, person=b"image").digest()
        return hash_block(parent, tokens[start:end])

    def for_child(self) -> "BlockHashes":
        return BlockHashes(list(self.full), inherited=self.partial)
