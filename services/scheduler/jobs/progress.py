"""How far the model has come through a job's prompt, for a stream that asks."""

from midspan.shared.protocol.jobs import PromptProgress


class ProgressMeter:
    """It never goes back, though a preempted sequence or a further choice computes some tokens again."""

    def __init__(self, prompt_tokens: int) -> None:
        self._total = prompt_tokens
        self._processed = -1

    def advance(self, written: int, has_sampled: bool) -> PromptProgress | None:
        """`written` tokens of a sequence have their KV. None if that is no news."""
        processed = self._total if has_sampled else min(written, self._total)
        if processed <= self._processed:
            return None
        self._processed = processed
        return PromptProgress(processed, self._total)
