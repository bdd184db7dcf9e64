"""Where the edge's draft tokens come from."""

from typing import Literal

from pydantic import Field

from midspan.shared.config.group import Group


class SpeculationSettings(Group):
    heading = "Speculative decoding"

    speculate: Literal["auto", "off", "ngram", "draft", "mtp"] = Field("auto", description="what proposes draft tokens")
    draft_model: str | None = Field(None, description="a small model with the same tokenizer, to draft with (none)")
