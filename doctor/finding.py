"""What one check found."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str | None = None


def cause_of(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:400] or type(error).__name__
