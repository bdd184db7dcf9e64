"""Notices when a copy of a site's folder brings back an API key that was changed on the site.

`init` stamps a site's settings with a digest of the key that it wrote, and an edition, which changes when it is given
a key. `up` notes the key that it runs with under each edition.
"""

import contextlib
import hashlib
import re
import secrets

from midspan.kernels.whole_file import write_whole
from midspan.shared.config.settings import Settings
from midspan.shared.config.sources import SETTINGS_FILE, read_settings_file
from midspan.shared.host.folders import data_home
from midspan.shared.host.text import decode_text
from midspan.shared.link.credentials import AUTHORITY
from midspan.shared.protocol.errors import MidspanError

FIRST_EDITION = "0"
"""Of a file with no stamp."""
_LABEL = "# By this line, `midspan up` knows the API key that `midspan init` wrote: "
_STAMP = re.compile(rf"(?m)^{re.escape(_LABEL)}(?P<edition>\w+)-(?P<digest>\w+)\r?\n?")


def _digest(edition: str, key: str | None) -> str:
    return hashlib.sha256(f"{edition} {key or ''}".encode()).hexdigest()[:16]


def stamped(text: str, key: str | None, is_given: bool) -> str:
    stamp = _STAMP.search(text)
    if stamp and not is_given and stamp["digest"] == _digest(stamp["edition"], key):
        return text
    edition = secrets.token_hex(4) if stamp or is_given else FIRST_EDITION
    return f"{_LABEL}{edition}-{_digest(edition, key)}\n{_STAMP.sub('', text)}"


def check_key(settings: Settings) -> None:
    folder = settings.certificates
    if not folder:
        return
    file = folder / SETTINGS_FILE
    if not file.is_file() or not (folder / AUTHORITY).is_file():
        return
    if read_settings_file(file).api_key != settings.api_key:  # A flag or a variable gives it, which no copy changes.
        return
    stamp = _STAMP.search(decode_text(file.read_bytes()))
    edition = stamp["edition"] if stamp else FIRST_EDITION
    digest = _digest(edition, settings.api_key)
    deployment = hashlib.sha256((folder / AUTHORITY).read_bytes()).hexdigest()[:16]
    note = data_home() / "keys-1" / f"{deployment}-{settings.site}-{edition}"
    with contextlib.suppress(OSError):  # A full disk must not stop the start.
        if stamp and stamp["digest"] == digest and note.exists() and note.read_text() != digest:
            raise MidspanError(
                f"the API key was changed on this site, and a copy of {file} has undone that; "
                f"put the site's key back in it, or give one to `midspan init --api-key`, or delete {note} to accept it"
            )
        write_whole(note, digest.encode(), private=True)
