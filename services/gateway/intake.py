"""From a request's body to jobs that are ready to run: its files read, and its model resolved."""

from typing import NamedTuple

from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.dialect import Dialect
from midspan.services.gateway.file_parts import FileParts, LoadFile

__all__ = ["Intake", "LoadFile", "read_request", "take_in"]


class Intake(NamedTuple):
    dialect: Dialect
    asked_for: str | None
    """The model's name as the caller gave it, which a key's limits go by."""
    notes: list[str]
    """On what the files hold and the model will not see."""


async def take_in(dialect: type[Dialect], body: bytes, catalogue: Catalogue, load_file: LoadFile) -> Intake:
    files = FileParts(dialect.request_type, load_file)
    request = dialect(await files.as_text(body))
    asked_for = request.model
    request.model = await catalogue.resolve(asked_for)
    fields = catalogue.job_fields(asked_for)
    request.jobs = [job | fields for job in request.jobs]
    return Intake(request, asked_for, files.notes)


async def read_request(dialect: type[Dialect], body: bytes, catalogue: Catalogue, load_file: LoadFile) -> Dialect:
    """The dialect, with its model resolved and its jobs complete."""
    return (await take_in(dialect, body, catalogue, load_file)).dialect
