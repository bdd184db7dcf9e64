"""Which model is served, and where it is split."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, field_validator
from pydantic_settings import NoDecode

from midspan.shared.config.group import Group


class ModelSettings(Group):
    heading = "Model"

    model: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", description="a Hugging Face id, a folder, or a GGUF file")
    revision: str = Field("main", description="the checkpoint's branch, tag or commit")
    edge_layers: Annotated[tuple[NonNegativeInt, NonNegativeInt], NoDecode] = Field(
        (1, 1), description="FIRST,LAST: the layers kept at each end; either may be 0, and the cloud needs one"
    )
    unsplit: bool = Field(False, description="run all the layers on the edge, with no cloud")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="of activations and the link; auto is the checkpoint's, and float32 is the exact mode"
    )
    edge_model: str | None = Field(None, description="a private checkpoint for the edge's layers (the model)")
    edge_adapter: str | None = Field(None, description="a PEFT LoRA adapter to merge into the edge's layers (none)")

    @field_validator("edge_layers", mode="before")
    @classmethod
    def _split_edge_layers(cls, value: object) -> object:
        parts = value.split(",") if isinstance(value, str) else value
        if not isinstance(parts, list | tuple) or len(parts) != 2:
            raise ValueError("must be two numbers, FIRST,LAST")
        return parts
