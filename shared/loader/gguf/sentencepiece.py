"""SentencePiece's BPE. It joins the neighbours that make the best-scored token, which a list of merges can say too."""

from typing import Any

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def merges_of(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, best first."""
    if len(set(scores.values())) == 1:
        # A file converted from tokenizer.json has no true scores. Tokens are numbered in the order they were learnt.
        scores = {token: -place for place, token in enumerate(scores)}
    merges = [
        (token[:cut], token[cut:])
        for token in scores
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]
    # Runs of spaces share a score. SentencePiece then takes the leftmost pair, which is the one that has grown.
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def pipeline(
    vocabulary: dict[str, int], scores: dict[str, float], unknown: str | None, adds_space: bool
) -> dict[str, Any]:
    """The parts of tokenizer.json that depend on the kind of tokenizer. `scores` are of the ordinary tokens."""
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "model": model | {"vocab": vocabulary, "merges": merges_of(scores)},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
