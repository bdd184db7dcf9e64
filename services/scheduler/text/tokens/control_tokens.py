"""Keeps a caller's text from becoming control tokens, such as the ones that begin and end a turn.

Text that is trusted, which is the template's and our own, has each control token *marked*. Whatever spells one in the
finished prompt without a mark is encoded as plain text. So it does not matter which field a spelling came from, or how
the template, the normaliser or two neighbouring fields put it together.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable

from tokenizers import AddedToken, Tokenizer

from midspan.services.scheduler.text.formats.registry import tool_markers

# Halves of surrogate pairs are not valid in JSON or UTF-8, so no request can hold one.
MARK = "\ud800"
"""Stands before a control token."""
END = "\ud801"
"""Stands after one, so that the text that follows cannot make it a longer token."""

_TAG = re.compile(r"<\S*[^\W\d]\S*>|\[\S*[^\W\d]\S*\]|\S*\uff5c\S*\uff5c\S*")
"""In brackets, or between DeepSeek's full-width bars."""
_HTML = re.compile(
    r"</?(a|b|i|s|u|p|em|strong|sub|sup|code|pre|blockquote|h[1-6]|br|hr|ul|ol|li|div|span|img|html|body|iframe|footer"
    r"|table|caption|thead|tbody|tfoot|tr|th|td)>"
)


def unmarked(text: str) -> str:
    return text.replace(MARK, "").replace(END, "")


def _is_control(token: AddedToken, templates: str) -> bool:
    """Not all control tokens are flagged special, and other added tokens are plain words, spaces or HTML."""
    text = token.content
    if token.special or text in tool_markers():
        return True
    if _TAG.fullmatch(text) and not _HTML.fullmatch(text):
        return True
    is_symbol = all([re.fullmatch(r"\S+", text), re.search(r"\w", text), re.search(r"[^\w▁]", text)])
    return is_symbol and text in templates


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, templates: str, unknown: str | None) -> None:
        """`templates` is all their source. `unknown` is the token for a character that the vocabulary lacks."""
        self._tokenizer = tokenizer
        added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        controls = {id: token for id, token in added.items() if _is_control(token, templates)}
        self.ids = {token.content: id for id, token in controls.items()}
        self._lengths = sorted(set(map(len, self.ids)), reverse=True)
        self._initials = {text[0] for text in self.ids}
        self._spellings = {id: text for text, id in self.ids.items()}
        unknown = getattr(tokenizer.model, "unk_token", None) or unknown
        self._unknown_id = self.ids.get(unknown) if unknown else None

        # This twin shares the vocabulary, and knows each control token only by a secret alias. It cuts the text, strips
        # spaces and adds SentencePiece's prefix just as the tokenizer does.
        secret = secrets.token_hex(16)
        self._aliases = {id: f"\U000f0000{secret}{id}\U000f0000" for id in controls}
        self._twin = Tokenizer(tokenizer.model)
        for part in ("normalizer", "pre_tokenizer"):
            if getattr(tokenizer, part) is not None:
                setattr(self._twin, part, getattr(tokenizer, part))
        twins = dict(added)
        for id, token in controls.items():
            twins[id] = AddedToken(self._aliases[id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        self._twin.add_tokens(list(twins.values()))
        self._real_ids = {self._twin.token_to_id(token.content): id for id, token in twins.items()}

    def token_at(self, text: str, start: int) -> str:
        """The longest control token that is spelt there, or ""."""
        pieces = (text[start : start + length] for length in self._lengths)
        return next((piece for piece in pieces if piece in self.ids), "")

    def mark(self, trusted: str, before_symbol: Callable[[], str] = str) -> str:
        """`before_symbol` gives what to put before a symbol that could begin a control token, and here does not."""
        pieces = []
        start = 0
        while start < len(trusted):
            character = trusted[start]
            token = self.token_at(trusted, start) if character in self._initials else ""
            if token:
                pieces.append(MARK + token + END)
                start += len(token)
                continue
            if character in self._initials and not (character.isalnum() or character.isspace()):
                pieces.append(before_symbol())
            pieces.append(character)
            start += 1
        return "".join(pieces)

    def encode(self, text: str) -> list[int]:
        """Only marked control tokens get their ids. Safe to call from any thread."""
        first, *rest = text.split(MARK)
        written = [self.token_at(piece, 0) for piece in rest]
        wanted = [self.ids[token] for token in written if token]

        # Where callers spell no control token, the tokenizer itself is right, with whatever quirks it has.
        plain = unmarked(text)
        if all(plain.count(self._spellings[id]) == count for id, count in Counter(wanted).items()):
            ids: list[int] = self._tokenizer.encode_batch_fast([plain], add_special_tokens=False)[0].ids
            if [id for id in ids if id in self._spellings] == wanted:
                return ids
        return self._encode_with_aliases(first, written, rest)

    def _encode_with_aliases(self, first: str, written: list[str], rest: list[str]) -> list[int]:
        """Each of `rest` followed a mark, and begins with the control token in `written`, if with any."""
        pieces = [first]
        for token, piece in zip(written, rest, strict=True):
            if token:
                pieces.append(self._aliases[self.ids[token]])
            pieces.append(piece.removeprefix(token))
        (encoding,) = self._twin.encode_batch_fast([unmarked("".join(pieces))], add_special_tokens=False)
        ids = []
        for id in encoding.ids:
            if id in self._real_ids:
                ids.append(self._real_ids[id])
            elif id in self._spellings and id != self._unknown_id:
                ids += self._character_by_character(self._spellings[id])
            else:
                ids.append(id)
        return ids

    def _character_by_character(self, text: str) -> list[int]:
        """For a control token that is also a piece of the vocabulary, which plain text can be merged into."""
        return [token.id for character in text for token in self._tokenizer.model.tokenize(character)]
