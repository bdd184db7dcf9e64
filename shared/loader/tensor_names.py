"""What a multimodal checkpoint calls its text model's tensors. The families name them as a text model does."""

PREFIXES = {
    "language_model.model.": "model.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.lm_head": "lm_head",
    "lm_head": "lm_head",
}
"""Each with the text model's own. The makers' files start with `language_model`; transformers' modules do not."""


def multimodal_names(name: str) -> list[str]:
    """All that a text model's tensor or module may be called."""
    return [prefix + name.removeprefix(own) for prefix, own in PREFIXES.items() if name.startswith(own)]


def text_name(name: str) -> str:
    for prefix, own in PREFIXES.items():
        if name.startswith(prefix):
            return own + name.removeprefix(prefix)
    return name
