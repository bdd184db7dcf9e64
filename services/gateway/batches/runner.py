"""Takes a batch from its input file to its output files.

Every step can be repeated, and ends by replacing the revision that it began from. So any gateway can take a batch over
from one that has stopped, and two can work on the same one.
"""

import asyncio
import time
from collections.abc import AsyncIterator

import msgspec

from midspan.services.gateway.batches.batch import Batch, Ending, load_batch, save_batch
from midspan.services.gateway.batches.input_file import Line, read_lines
from midspan.services.gateway.catalogue import Catalogue
from midspan.services.gateway.dialect import Dialect, Json
from midspan.services.gateway.file_parts import without_files
from midspan.services.gateway.intake import take_in
from midspan.services.gateway.openai.chat import Chat
from midspan.services.gateway.openai.completions import Completions
from midspan.services.gateway.openai.responses import Responses
from midspan.services.gateway.relay import Relay
from midspan.services.gateway.storage.files import OUTPUT, Files
from midspan.services.gateway.storage.object_store import Keeping
from midspan.shared.clients.transport import answer_in
from midspan.shared.protocol import jobs, stored
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.jobs import Failure
from midspan.shared.protocol.stored import UNFINISHED, State

ENDPOINTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
}
NOT_THE_LINES_FAULT = "unavailable", "overloaded", "rate_limited", "unauthorized"
LOOK_SECONDS = 1.0
"""While it submits, it looks this often whether the batch has been cancelled or deleted."""


class Intakes(msgspec.Struct):
    """What came of submitting the lines, by their indices."""

    refusals: dict[int, Failure] = {}
    notes: dict[int, list[str]] = {}
    """On what a line's files hold and the model does not see."""


def count(batch: Batch, states: list[State]) -> None:
    batch.completed = states.count("completed")
    # Before all are submitted, a line with no job may still get one.
    batch.failed = states.count("failed") + (states.count("not_found") if batch.status == "in_progress" else 0)


class Runner:
    def __init__(self, relay: Relay, catalogue: Catalogue, batch: Batch, heavy_steps: asyncio.Semaphore) -> None:
        self._relay = relay
        self._objects = relay.objects
        self._files = Files(relay.objects)
        self._catalogue = catalogue
        self._batch = batch
        self._revision = 0
        self._heavy_steps = heavy_steps

    async def advance(self) -> bool:
        """Does what can be done now, and returns whether anything is left."""
        try:
            self._batch, self._revision = await load_batch(self._objects, self._batch.id)
        except MidspanError as error:
            if error.code != "not_found":
                raise
            await self.clear_away()
            return False
        batch = self._batch
        if batch.has_ended:
            await self.clear_away()
            return False
        if batch.status == "cancelling":
            await self._end("cancelled")
        elif batch.status == "in_progress" and await self._is_complete():
            await self._end("completed")
        elif not batch.seconds_left:
            await self._end("expired")
        elif batch.status == "validating":
            async with self._heavy_steps:
                await self._submit_all()
        return True

    async def clear_away(self) -> None:
        """Deletes its jobs, and all that it kept but its output."""
        ids = self._batch.job_ids
        # The last first, or each job that goes would let the next one start.
        for id, state in reversed(list(zip(ids, await self._relay.states(ids), strict=True))):
            if state != "not_found":
                await self._relay.delete(id)
        for blob in filter(None, (self._batch.input, self._batch.intakes)):
            await self._objects.erase(blob)

    async def _lines(self) -> list[Line]:
        assert self._batch.input
        content = await self._objects.read_whole(self._batch.input)
        lines, _ = await asyncio.to_thread(read_lines, content, self._batch.endpoint)
        return lines

    # The start.

    async def _submit_all(self) -> None:
        batch = self._batch
        intakes = Intakes()
        looked_at = time.monotonic()
        ids = batch.job_ids
        states = await self._relay.states(ids)
        for index, line in enumerate(await self._lines()):
            if time.monotonic() - looked_at > LOOK_SECONDS:
                looked_at = time.monotonic()
                if (await load_batch(self._objects, batch.id))[1] != self._revision:
                    return
            try:
                if notes := await self._submit(line, ids[index], is_stored=states[index] != "not_found"):
                    intakes.notes[index] = notes
            except MidspanError as error:
                if error.code in NOT_THE_LINES_FAULT:
                    raise
                if states[index] == "not_found":
                    intakes.refusals[index] = Failure(error.code, error.message)
            await asyncio.sleep(0)  # Thousands of lines that need no call must not hold up the streams.
        batch.intakes = await self._objects.write(msgspec.json.encode(intakes), Keeping(batch.seconds_left))
        batch.move_to("in_progress")
        if not await save_batch(self._objects, batch, self._revision):
            await self._objects.erase(batch.intakes)

    async def _submit(self, line: Line, id: str, is_stored: bool) -> list[str]:
        kind = ENDPOINTS[self._batch.endpoint]
        dialect, asked_for, notes = await take_in(kind, bytes(line.body), self._catalogue, self._relay.load_file)
        if dialect.stream:
            raise invalid("a batch's request cannot be streamed", "stream")
        if len(dialect.jobs) != 1:
            raise invalid("in a batch, give each prompt a line of its own", "prompt")
        body = {"request": dialect.jobs[0] | {"id": id}, "extra_seconds": self._batch.seconds_left}
        if not is_stored:
            answer_in(await self._relay.asking_for(asked_for).transport.ask(stored.SUBMIT_HELD, body))
        return notes

    # The end.

    async def _is_complete(self) -> bool:
        states = set(await self._relay.states(self._batch.job_ids))
        # An expiry begins by cancelling jobs, and whoever began it may not be the one to finish it.
        is_expiring = "cancelled" in states and not self._batch.seconds_left
        return not is_expiring and states.isdisjoint(UNFINISHED)

    async def _end(self, ending: Ending) -> None:
        batch = self._batch
        ids = batch.job_ids
        for id, state in reversed(list(zip(ids, await self._relay.states(ids), strict=True))):
            if state in UNFINISHED:
                await self._relay.cancel(id)
        async with self._heavy_steps:
            states = await self._relay.states(ids)
            lines = await self._lines()
            intakes = Intakes()
            if batch.intakes:
                intakes = msgspec.json.decode(await self._objects.read_whole(batch.intakes), type=Intakes)
            try:
                batch.output_file_id = await self._write("output", self._answers(lines, states, intakes))
                batch.error_file_id = await self._write("error", self._failures(lines, states, intakes, ending))
                batch.completed = states.count("completed")
                batch.failed = batch.total - batch.completed
                batch.move_to(ending)
            except MidspanError:
                await self.delete_output()
                raise
            # If this raises, it may have been saved all the same, and so its files stay.
            if not await save_batch(self._objects, batch, self._revision):
                await self.delete_output()

    async def delete_output(self) -> None:
        for id in filter(None, (self._batch.output_file_id, self._batch.error_file_id)):
            try:
                await self._files.delete(id)
            except MidspanError as error:
                if error.code != "not_found":
                    raise

    async def _write(self, name: str, content: AsyncIterator[bytes]) -> str | None:
        seconds = self._batch.output_seconds
        blob = await self._objects.write(content, Keeping(not_after=seconds and int(time.time()) + seconds))
        if not blob.size:
            return None
        return (await self._files.add(f"{self._batch.id}_{name}.jsonl", OUTPUT, blob)).id

    async def _answers(self, lines: list[Line], states: list[State], intakes: Intakes) -> AsyncIterator[bytes]:
        kind = ENDPOINTS[self._batch.endpoint]
        for index, (id, line, state) in enumerate(zip(self._batch.job_ids, lines, states, strict=True)):
            if state != "completed":
                continue
            reply = await self._relay.result(id)
            assert reply
            dialect = kind(await without_files(kind.request_type, bytes(line.body)))
            dialect.model = dialect.model or await self._catalogue.resolve(None)
            notes = {"document_notes": intakes.notes[index]} if index in intakes.notes else {}
            yield _output_line(id, line, 200, dialect.whole([reply]), **notes)

    async def _failures(
        self, lines: list[Line], states: list[State], intakes: Intakes, ending: Ending
    ) -> AsyncIterator[bytes]:
        batch = self._batch
        refusals = intakes.refusals
        for index, (id, line, state) in enumerate(zip(batch.job_ids, lines, states, strict=True)):
            if state == "completed":
                continue
            if state == "failed":
                yield _output_line(id, line, *ENDPOINTS[batch.endpoint].refuse(await self._failure_of(id)))
            elif index in refusals:
                yield _output_line(id, line, *ENDPOINTS[batch.endpoint].refuse(refusals[index].as_error()))
            elif ending == "completed":
                yield _unanswered(id, line, "job_removed", "its job was cancelled or deleted on the job API")
            else:
                yield _unanswered(id, line, f"batch_{ending}", f"the batch was {ending} before it was answered")

    async def _failure_of(self, id: str) -> MidspanError:
        reply = msgspec.json.decode(await self._relay.transport.ask(jobs.RESULT, {"id": id}), type=jobs.Reply)
        assert reply.error
        if reply.id is None and reply.error.code in NOT_THE_LINES_FAULT:  # The call failed, and not the job.
            raise reply.error.as_error()
        return reply.error.as_error()


def _output_line(id: str, line: Line, status: int, body: Json, **more: object) -> bytes:
    response = {"status_code": status, "request_id": id, "body": body, **more}
    return msgspec.json.encode({"id": id, "custom_id": line.custom_id, "response": response, "error": None}) + b"\n"


def _unanswered(id: str, line: Line, code: str, message: str) -> bytes:
    error = {"code": code, "message": message}
    return msgspec.json.encode({"id": id, "custom_id": line.custom_id, "response": None, "error": error}) + b"\n"
