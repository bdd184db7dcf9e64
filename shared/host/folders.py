"""The user's folders for Midspan's cache and data. They follow XDG on macOS too, as Hugging Face's cache does."""

from pathlib import Path

from platformdirs.unix import Unix


def cache_home() -> Path:
    return Unix("midspan").user_cache_path


def data_home() -> Path:
    return Unix("midspan").user_data_path
