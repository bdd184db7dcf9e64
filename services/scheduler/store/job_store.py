"""Submitted jobs and their results, as a log of records on JetStream.

The log is cut into segments, each a small stream. Text is erased by moving what is still wanted out of its segment, and
deleting that. JetStream's own ways to remove one message do not serve: a purge or an expiry leaves the text in the
block file, and a secure delete overwrites the block in place (2.10) or needs room for a copy of up to 8 MB (2.15).
"""

import asyncio
import contextlib
import logging
import time
from functools import partial

from nats.aio.client import Client as Connection

from midspan.services.scheduler.store import format_1, records
from midspan.services.scheduler.store.index import Index
from midspan.services.scheduler.store.records import ANY_SEGMENT, SEGMENT, Kind, Piece, Record, Segment, parse_subject
from midspan.services.scheduler.store.reserve import RESERVE, SHARES, Reserve
from midspan.services.scheduler.store.streams import Missing, StoreError, Streams, Unreadable, WriteRefused

log = logging.getLogger(__name__)

VERSION = records.VERSION
MAX_PIECE_BYTES = 60_000
MAX_SEGMENT_MESSAGES = 128
MIN_SEGMENT_BYTES = 128 << 10
MAX_SEGMENT_BYTES = 8 << 20
TARGET_SEGMENTS = 32
"""Between those bounds, a segment is this small a part of the store."""
MESSAGE_OVERHEAD_BYTES = 256
OPENING_SECONDS = 4.0
"""How long a call waits for the store to be read."""
REFUSAL_SECONDS = 1.0
"""After a write has failed, those like it fail at once for this long, so that they do not queue up."""
SHARES_KEPT: dict[Kind, int] = {"job": SHARES, "object": SHARES, "result": 1}
"""The shares of the reserve that a new record must leave in place. A deletion or a move may use all."""


class JobStore:
    """Every coroutine raises StoreError if the broker cannot do it. A broker that is given no job is left as it was."""

    def __init__(self, connection: Connection, retention: int) -> None:
        """`retention`, in microseconds, is for new results, and for jobs of format 1 that were promised none."""
        self._connection = connection
        self._streams = Streams(connection)
        self.retention = retention
        self.index = Index()
        """Another takes its place whenever the store is read again."""
        self._reserve = Reserve(self._streams, {})
        self._opened_at_reconnect: int | None = None
        self._opening: asyncio.Task[StoreError | None] | None = None
        self._writing = asyncio.Lock()
        self._serial = 0
        self._half_made: Segment | None = None
        self._refusals: dict[int, tuple[float, StoreError]] = {}

    # Reading.

    @property
    def is_open(self) -> bool:
        """A broker that has come back may have another store."""
        return self._opened_at_reconnect == self._connection.stats["reconnects"]

    async def open(self) -> None:
        if self.is_open:
            return
        if not self._opening or self._opening.done():
            self._opening = asyncio.create_task(self._try_to_read_index())
        done, _ = await asyncio.wait([self._opening], timeout=OPENING_SECONDS)
        if not done:
            raise StoreError("the job store is still being opened")
        if error := done.pop().result():
            raise error.with_traceback(None)

    async def _try_to_read_index(self) -> StoreError | None:
        try:
            async with self._writing:
                await self._read_index()
        except StoreError as error:
            return error
        return None

    async def _read_index(self) -> None:
        reconnects = self._connection.stats["reconnects"]
        infos = await self._streams.named((ANY_SEGMENT, RESERVE, format_1.JOBS, format_1.RESULTS))
        segments = {}
        for name, info in sorted(infos.items()):
            if name.startswith(SEGMENT) or name in (format_1.JOBS, format_1.RESULTS):
                segments[name] = Segment(name, info.state.messages, info.state.bytes)
            elif name.startswith(ANY_SEGMENT):
                raise StoreError(f"the job store's stream {name} is of a later version; this release reads {VERSION}")
        found = await format_1.scan(self._streams, infos, segments, self.retention)
        for name, segment in segments.items():
            if not name.startswith(SEGMENT):
                continue
            for subject in await self._streams.subjects(name):
                try:
                    found.append(parse_subject(subject, segment))
                except ValueError:
                    log.warning("ignored a message of %s that is no part of the job store", name)
        self._serial = max([self._serial, *(record.serial for record, _ in found)])
        self.index = Index(segments.values(), found)
        self._reserve = Reserve(self._streams, infos)
        self._refusals.clear()
        self._opened_at_reconnect = reconnects

    async def get(self, key: str) -> Record | None:
        await self.open()
        return self.index.get(key)

    async def read(self, record: Record, start: int = 0, stop: int | None = None) -> bytes:
        stop = record.size if stop is None else stop
        parts = []
        for piece in sorted(record.pieces.values(), key=lambda piece: piece.start):
            if piece.start < stop and start < piece.stop:
                data = await self._read_piece(record, piece.start)
                parts.append(data[max(start - piece.start, 0) : stop - piece.start])
        return b"".join(parts)

    async def _read_piece(self, record: Record, start: int) -> bytes:
        piece = record.pieces[start]
        try:
            message = await self._streams.read(piece.segment.name, piece.format_1_subject or record.subject(piece))
        except StoreError as error:
            if record.pieces[start] is not piece:  # It was moved meanwhile.
                return await self._read_piece(record, start)
            if isinstance(error, Missing) and record.is_wanted:
                self._opened_at_reconnect = None
            raise
        data = message.data or b""
        return format_1.content(data) if piece.format_1_subject else data

    # Writing.

    async def put(self, record: Record, data: bytes) -> None:
        """Replaces what its key has, once all of it is on the disk. The caller lets one call a key run at a time."""
        await self.open()
        index = self.index
        record.serial = self._next_serial()
        record.size = len(data)
        step = self._piece_bytes
        try:
            for start in range(0, max(len(data), 1), step):
                async with self._writing:
                    self._check_current(index)
                    await self._append(record, start, data[start : start + step], SHARES_KEPT.get(record.kind, 0))
                    if start + step >= len(data):
                        index.commit(record)
        except BaseException:
            index.discard(record)
            raise

    def _next_serial(self) -> int:
        self._serial = max(self._serial + 1, records.now())
        return self._serial

    def _check_current(self, index: Index) -> None:
        if index is not self.index or not self.is_open:
            raise StoreError("the job store is being opened again")

    @property
    def _piece_bytes(self) -> int:
        return min(MAX_PIECE_BYTES, self._connection.max_payload)

    def _segment_bytes(self, incoming: int = 0) -> int:
        return min(max((self.index.size + incoming) // TARGET_SEGMENTS, MIN_SEGMENT_BYTES), MAX_SEGMENT_BYTES)

    async def _fill_reserve(self, shares: int) -> None:
        """A share has room for a segment's copy, and for the files around it."""
        await self._reserve.fill(shares, self._segment_bytes() + MIN_SEGMENT_BYTES // 2, self._piece_bytes)

    async def _append(self, record: Record, start: int, data: bytes, shares_kept: int) -> None:
        until, refusal = self._refusals.get(shares_kept, (0.0, None))
        if refusal and time.monotonic() < until:
            raise refusal.with_traceback(None)
        try:
            await self._append_or_make_room(record, start, data, shares_kept)
        except StoreError as error:
            if isinstance(error, Missing):
                self._opened_at_reconnect = None
            if not self._refusals:
                log.warning("%s", error.message)
            self._refusals[shares_kept] = (time.monotonic() + REFUSAL_SECONDS, error)
            raise
        if self._refusals and shares_kept == SHARES:
            log.info("the job store takes jobs again")
            self._refusals.clear()

    async def _append_or_make_room(self, record: Record, start: int, data: bytes, shares_kept: int) -> None:
        while True:
            head = self.index.heads.get(record.kind)
            try:
                await self._fill_reserve(shares_kept)
                await self._append_to_head(record, start, data)
                return
            except WriteRefused:
                # A stream may go on refusing after the room has come back, so a new one is tried first.
                lost_head = head is not None and record.kind not in self.index.heads
                if not lost_head and not await self._reserve.release(keep=shares_kept):
                    raise

    async def _append_to_head(self, record: Record, start: int, data: bytes) -> None:
        index = self.index
        size = len(data) + MESSAGE_OVERHEAD_BYTES
        head = index.heads.get(record.kind)
        if not head or head.messages >= MAX_SEGMENT_MESSAGES or head.size + size > self._segment_bytes(record.size):
            index.heads.pop(record.kind, None)
            head = await self._new_segment()
            index.heads[record.kind] = head
        piece = Piece(start, start + len(data), head)
        head.messages += 1
        head.size += size
        try:
            await self._streams.append(head.name, record.subject(piece), data, head.messages)
        except BaseException:
            index.seal(head)
            index.abandon(record, head)
            if not head.records:
                # At once, or each refused write would take more of the room that is left.
                with contextlib.suppress(StoreError):
                    await self._delete(head)
            raise
        index.place(record, piece)

    async def _new_segment(self) -> Segment:
        if self._half_made:
            # A stream that could not be made leaves a folder, which JetStream removes only with a whole stream.
            await self._streams.create(self._half_made.name, f"{self._half_made.prefix}.>")
            await self._streams.delete(self._half_made.name)
        segment = Segment(f"{SEGMENT}{self._next_serial()}")
        self._half_made = segment
        await self._streams.create(segment.name, f"{segment.prefix}.>")
        self._half_made = None
        return segment

    # Erasing.

    async def erase(self) -> None:
        """Takes off the disk what has been replaced or has expired. Run one at a time."""
        index = self.index
        unreadable = None
        # An expired record goes in the second round if it hid what went in the first.
        for _ in range(2):
            async with self._writing:
                self._check_current(index)
                index.expire()
                dirty = sorted(index.dirty, key=partial(_erasing_order, index))
                for segment in dirty:
                    index.seal(segment)
            for segment in dirty:
                try:
                    await self._move_out(index, segment)
                except Unreadable as error:
                    unreadable = error
                    continue
                async with self._writing:
                    self._check_current(index)
                    await self._delete(segment)
        if unreadable:
            raise unreadable

    async def _move_out(self, index: Index, segment: Segment) -> None:
        for record, piece in index.wanted_in(segment):
            async with self._writing:
                self._check_current(index)
                if record.is_wanted:
                    data = await self._read_piece(record, piece.start)
                    await self._append(record, piece.start, data, shares_kept=0)

    async def _delete(self, segment: Segment) -> None:
        with contextlib.suppress(Missing):
            if await self._streams.count(segment.name) > segment.messages:
                self._opened_at_reconnect = None
                raise StoreError("another program has written to the job store")
        await self._streams.delete(segment.name)
        self.index.forget(segment)


def _erasing_order(index: Index, segment: Segment) -> tuple[bool, str]:
    """First those with nothing to move, which frees room. Format 1's jobs need their results' stream to be read."""
    is_later = bool(index.wanted_in(segment)) or segment.name == format_1.RESULTS
    return is_later, segment.name
