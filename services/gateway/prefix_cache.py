"""What every dialect does for the prefix cache: it keeps end users apart, and keeps prompts stable."""

import hashlib
import re

import msgspec

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def without_billing_header(system: str) -> str:
    """Claude Code opens its system prompt with a line that changes in every request, which defeats the prefix cache."""
    return _BILLING_HEADER.sub("", system)


def identifier(value: object) -> str | None:
    """A name for an end user or a cache, which some clients send as a number."""
    if value is None or value == "":
        return None
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def joint_salt(cache_salt: str | None, *others: str | None) -> str | None:
    """One `cache_salt` that differs wherever any of its parts does."""
    if not any(others):
        return cache_salt
    return hashlib.sha256(msgspec.json.encode([cache_salt, *others])).hexdigest()
