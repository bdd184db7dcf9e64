"""Gemma 4: `<|channel>thought`, a line break, the reasoning and `<channel|>`."""

from midspan.services.scheduler.text.formats.reasoning_format import ReasoningFormat

CHANNEL = "<|channel>"
CHANNEL_END = "<channel|>"

GEMMA_THOUGHT = ReasoningFormat(f"{CHANNEL}thought", CHANNEL_END, markers=(CHANNEL, CHANNEL_END))
FORMATS = [GEMMA_THOUGHT]
