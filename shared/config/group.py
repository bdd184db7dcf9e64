"""What the groups of settings have in common."""

from pathlib import Path
from typing import ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict


class Group(BaseModel):
    """Settings on one subject, with their validators.

    The descriptions make --help and docs/reference.md. A default that is not a value stands in closing brackets.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)
    heading: ClassVar[str]


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def check_names(names: str | None, known: tuple[str, ...]) -> str | None:
    """Validates a comma-separated list."""
    if names is not None and not set(names.split(",")) <= set(known):
        raise ValueError(f"must be some of {','.join(known)}")
    return names


def _expand_home(path: Path | None) -> Path | None:
    try:
        return path.expanduser() if path else None
    except RuntimeError:
        raise ValueError("there is no such home folder") from None


USER_PATH = AfterValidator(_expand_home)
"""Marks a path. It may start with ~, and in a settings file it is relative to that file."""
