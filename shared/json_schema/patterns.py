"""Rewrites a schema's `pattern`, which comes from JavaScript or Python, for regex engines that take less."""

import re

_ESCAPE = r"\\[pPux]\{[^}]*\}|\\."
_PIECE = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_IN_CLASS = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_CLASS_ESCAPE = re.compile(r"\\[dDsSwWpP]")
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_STRICT_SPELLINGS = {"[^]": r"[\s\S]", "{": r"\{", "}": r"\}", "]": r"\]", r"\A": "^", r"\Z": "$"}


def in_strict_syntax(pattern: str) -> str:
    r"""Escapes what a browser takes for a plain character, as in `[\w-.]`, `[[]` and `{a}`."""
    pieces = []
    for piece in _PIECE.findall(pattern):
        if piece in _STRICT_SPELLINGS:
            pieces.append(_STRICT_SPELLINGS[piece])
        elif piece.startswith("[") and piece.endswith("]"):
            pieces.append(f"[{_strict_class(piece[1:-1])}]")
        else:
            pieces.append(piece)
    return "".join(pieces)


def _strict_class(members: str) -> str:
    pieces = ["", *_IN_CLASS.findall(members), ""]
    strict = ""
    for before, piece, after in zip(pieces, pieces[1:], pieces[2:], strict=False):
        is_beside_class = any(_CLASS_ESCAPE.match(neighbour) for neighbour in (before, after))
        if piece == "[" or (piece == "-" and is_beside_class):
            strict += "\\"
        strict += piece
    return strict


def without_assertions(pattern: str) -> str:
    """Leaves out lookarounds and word boundaries. They only ever rule a match out, so every match still is one."""
    kept = []
    depth = 0
    for piece in _PIECE.findall(pattern):
        if piece in _LOOKAROUNDS or (depth and piece == "("):
            depth += 1
        elif depth and piece == ")":
            depth -= 1
            if not depth:
                kept.append("(?:)")  # A quantifier that follows must not pass to what went before.
        elif not depth and piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)
