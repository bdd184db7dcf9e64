"""Byte-level BPE. A GGUF only names how text is cut into words, so each name stands for the original's rules."""

from typing import Any, NamedTuple

from midspan.shared.loader.gguf.metadata import Metadata

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", DIGIT + "{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])
QWEN2 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", DIGIT, _SYMBOLS + r"[\r\n]*", _SPACES])
TEKKEN = "|".join([f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", DIGIT, _SYMBOLS + r"[\r\n/]*", _SPACES])


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    ignores_merges: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    composes: bool = False
    """Text is normalised to NFC first."""
    adds_bos: bool = False
    """Unless the file says."""


PRE_TOKENIZERS = {
    "deepseek-r1-qwen": PreTokenizer((QWEN2,), composes=True),
    "gpt-2": PreTokenizer((GPT2,)),
    "llama-bpe": PreTokenizer((LLAMA3,), ignores_merges=True, adds_bos=True),
    "llama-v3": PreTokenizer((LLAMA3,), ignores_merges=True, adds_bos=True),
    "llama3": PreTokenizer((LLAMA3,), ignores_merges=True, adds_bos=True),
    "qwen2": PreTokenizer((QWEN2,), composes=True),
    "refact": PreTokenizer((DIGIT, GPT2)),
    "smaug-bpe": PreTokenizer((LLAMA3,), ignores_merges=True),
    "smollm": PreTokenizer((DIGIT, GPT2)),
    "starcoder": PreTokenizer((DIGIT, GPT2)),
    "tekken": PreTokenizer((TEKKEN,), ignores_merges=True, adds_bos=True),
}


def pre_tokenizer_of(keys: Metadata) -> PreTokenizer:
    name = keys.need("pre", str)
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"its {keys.prefix}pre is {name!r:.80}, not one of {', '.join(PRE_TOKENIZERS)}")
    return PRE_TOKENIZERS[name]


def pipeline(rules: PreTokenizer, vocabulary: dict[str, int], merges: list[str]) -> dict[str, Any]:
    """The parts of tokenizer.json that depend on the kind of tokenizer."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rules.patterns
    ]
    return {
        "normalizer": {"type": "NFC"} if rules.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "model": {"type": "BPE", "ignore_merges": rules.ignores_merges, "vocab": vocabulary, "merges": merges},
        "decoder": byte_level,
    }
