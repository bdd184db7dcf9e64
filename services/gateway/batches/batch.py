"""A batch as it is stored, and as OpenAI's API shows it. Each line of its input is one stored job."""

import time
from typing import Literal, get_args

import msgspec

from midspan.services.gateway.dialect import Json
from midspan.services.gateway.storage.object_store import Blob, Keeping, ObjectStore, is_name
from midspan.shared.protocol.errors import MidspanError

PREFIX = "batch_"
Ending = Literal["failed", "completed", "cancelled", "expired"]
Status = Literal["validating", "in_progress", "cancelling", Ending]


class Batch(msgspec.Struct, kw_only=True):
    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    """When its window closes."""
    output_seconds: int | None = None
    status: Status = "validating"
    reached: dict[Status, int] = {}
    """When it got each later status."""
    total: int = 0
    completed: int = 0
    failed: int = 0
    errors: list[Json] = []
    """What is wrong with its input file."""
    input: Blob | None = None
    """A copy, since the caller may delete the file."""
    intakes: Blob | None = None
    """Why each line that became no job was refused, and the notes on the others' documents."""
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in get_args(Ending)

    @property
    def job_ids(self) -> list[str]:
        return [f"{self.id}/{index}" for index in range(self.total)]

    @property
    def seconds_left(self) -> int:
        return max(0, self.expires_at - int(time.time()))

    def move_to(self, status: Status) -> None:
        self.status = status
        self.reached[status] = int(time.time())

    def described(self) -> Json:
        shown = "id", "endpoint", "input_file_id", "completion_window", "metadata", "created_at", "expires_at"
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in (*shown, "status", "output_file_id", "error_file_id")},
            **{f"{status}_at": self.reached.get(status) for status in get_args(Status) if status != "validating"},
            "errors": {"object": "list", "data": self.errors} if self.errors else None,
            "request_counts": {"total": self.total, "completed": self.completed, "failed": self.failed},
        }


async def load_batch(objects: ObjectStore, id: str) -> tuple[Batch, int]:
    """With its revision."""
    try:
        if is_name(id, PREFIX):
            batch, found = await objects.load(id, Batch)
            return batch, found.revision
    except MidspanError as error:
        if error.code != "not_found":
            raise
    raise MidspanError(f"there is no batch {id[:100]!r}, or it has expired or been deleted", "not_found")


async def save_batch(objects: ObjectStore, batch: Batch, revision: int) -> bool:
    """False if another request or another gateway has changed it since that revision."""
    keeping = Keeping()
    if batch.input and not batch.has_ended:
        keeping = Keeping(batch.seconds_left, batch.input.expires_at)
    try:
        await objects.save(batch.id, batch, keeping, revision)
    except MidspanError as error:
        if error.code != "duplicate_id":
            raise
        return False
    return True
