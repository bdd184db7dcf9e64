"""Magistral: `[THINK]...[/THINK]`."""

from midspan.services.scheduler.text.formats.reasoning_format import ReasoningFormat

MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]", markers=("[THINK]", "[/THINK]"), is_inline=True)
FORMATS = [MISTRAL_THINK]
