"""Qwen3 and DeepSeek: `<think>...</think>`, and a blank line before the answer."""

from midspan.services.scheduler.text.formats.reasoning_format import ReasoningFormat

THINK = ReasoningFormat("<think>", "</think>", markers=("<think>", "</think>"), gap="\n\n")
FORMATS = [THINK]
