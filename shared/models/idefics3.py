"""Idefics3 and SmolVLM: a Llama that reads an image as rows of input embeddings, in place of its image tokens.

Those rows get causal attention and plain positions, so no layer needs to know of them.
"""

from midspan.shared.models.config import Values

MODEL_TYPE = "idefics3"
DEFAULT_IMAGE_TOKEN_ID = 128257


def image_token_id(raw: Values) -> int | None:
    """Of a config.json. None for any other model, which takes no images here."""
    if raw.get("model_type") != MODEL_TYPE:
        return None
    given = raw.get("image_token_id")
    return given if isinstance(given, int) else DEFAULT_IMAGE_TOKEN_ID
