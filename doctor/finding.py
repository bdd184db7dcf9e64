"""The result of a check, and the report of them all."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str | None = None


class Report(Struct, kw_only=True):
    version: int = 1
    ok: bool
    checks: list[Finding]


def cause_of(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:400] or type(error).__name__
