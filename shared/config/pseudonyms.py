"""Whether identifiers are replaced before the cloud sees them, and how they are found."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from midspan.shared.config.group import USER_PATH, Group


class PseudonymSettings(Group):
    heading = "Pseudonyms"

    pseudonyms: Literal["auto", "on", "off"] = Field(
        "auto", description="replace identifiers with stand-ins; auto is on where the cloud is another site"
    )
    name_model: str = Field(
        "dslim/bert-base-NER", description="the token classifier that finds names: a Hugging Face id, or a folder"
    )
    always_hide: Annotated[Path | None, USER_PATH] = Field(
        None, description="a text or CSV file of names and /patterns/ to replace wherever they occur (none)"
    )
    never_hide: Annotated[Path | None, USER_PATH] = Field(
        None, description="a text or CSV file of names and /patterns/ to leave as they are (none)"
    )
    hide_public_names: bool = Field(False, description="replace well-known people, organisations and products too")
    allow_opt_out: bool = Field(False, description='let a request turn them off with "pseudonyms": false')
    allow_images: bool = Field(
        False, description="take images while pseudonyms are on, though nothing in one is hidden"
    )
    pseudonym_secret: Annotated[Path | None, USER_PATH] = Field(
        None,
        description="the file of the key for stand-ins, made if it is missing "
        "(pseudonym-secret.json in --data-dir, or else in ~/.local/share/midspan)",
    )
