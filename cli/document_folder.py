"""Lists the documents in a folder and those below it."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from midspan.shared.protocol.errors import MidspanError

HIDDEN_PREFIXES = ".", "~$"
"""The second is of the lock that Word keeps beside an open document."""
SYSTEM_FILES = "thumbs.db", "desktop.ini", "__macosx"


class Found(NamedTuple):
    path: Path
    problem: str | None = None
    """Why it cannot be read."""


class Folder:
    def __init__(self, root: Path, own_files: Collection[Path]) -> None:
        """`own_files` are the command's schema and output, which may lie among the documents."""
        self._root = root
        self._own_files = {os.path.realpath(file) for file in own_files}
        self.hidden = 0
        try:
            self.documents = list(self._within(root))
        except OSError as error:
            raise MidspanError(f"cannot read the folder {root}: {error.strerror}") from None
        if not self.documents:
            raise MidspanError(f"{root} has no documents")

    def name_of(self, found: Found) -> str:
        """Bytes of a name that are not UTF-8 are written as escapes."""
        return os.fsencode(found.path.relative_to(self._root)).decode(errors="backslashreplace")

    def _within(self, folder: Path) -> Iterator[Found]:
        for path in sorted(folder.iterdir()):
            if path.name.startswith(HIDDEN_PREFIXES) or path.name.lower() in SYSTEM_FILES:
                self.hidden += 1
            elif os.path.realpath(path) not in self._own_files:
                try:
                    yield from self._at(path)
                except OSError as error:
                    yield Found(path, f"it cannot be opened: {error.strerror}")

    def _at(self, path: Path) -> Iterator[Found]:
        if path.is_file():
            yield Found(path)
        elif not path.is_dir():
            yield Found(path, "it is a broken link, or not a file")
        elif path.is_symlink():
            yield Found(path, "it is a link to a folder, and those are not followed")
        else:
            yield from self._within(path)
