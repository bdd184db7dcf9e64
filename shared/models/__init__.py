"""One file for each model family, which owns its config, its tensor names and its builder. None imports torch."""
