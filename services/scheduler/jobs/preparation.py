"""Takes an accepted job to its first sequence: pseudonyms, tokens, a grammar and images, without holding up streams."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

from midspan.services.scheduler.core.callers import RoundRobin
from midspan.services.scheduler.core.sequence import ScheduledSequence
from midspan.services.scheduler.jobs.job import Job
from midspan.services.scheduler.jobs.request_tracker import RequestTracker
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.protocol.errors import MidspanError, invalid
from midspan.shared.protocol.jobs import Request

if TYPE_CHECKING:
    from midspan.services.scheduler.text.disguise import Disguise

log = logging.getLogger(__name__)

T = TypeVar("T")
Disguiser: TypeAlias = Callable[[Request], Awaitable["Disguise"]]

INLINE_REQUEST_BYTES = 4096
"""A larger request, or one with a grammar, is prepared on another thread, so that streams do not wait for it."""
MAX_DISGUISING = 8
"""Jobs that get their pseudonyms at once, of the long ones and of the short ones. Callers take turns."""
MAX_READING_IMAGES = 4
"""Jobs that are at each of the encoder's two steps at once."""
MAX_IMAGE_BYTES = 1 << 30
"""The files and rows of all the jobs in hand."""


class ImageSource(Protocol):
    async def layouts(self, request: Request) -> list[tuple[bytes, str]]: ...

    async def rows(self, request: Request, digests: list[bytes]) -> list[tuple[bytes, bytes]]: ...


@contextlib.contextmanager
def own_errors_only() -> Iterator[None]:
    """Raises only MidspanError, since one request's content must not stop the others."""
    try:
        yield
    except MidspanError:
        raise
    except Exception as error:
        # The error's message is left out, since it may quote the user's text.
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = type(error).__name__
        log.error("%s in preparing a request, at %s:%s", kind, place.filename, place.lineno)
        raise invalid(f"the request could not be prepared: {kind}") from None


class Preparation:
    def __init__(
        self, input_processor: InputProcessor, tracker: RequestTracker, disguiser: Disguiser, images: ImageSource
    ) -> None:
        self._images = images
        self._input_processor = input_processor
        self._tracker = tracker
        self._disguiser = disguiser
        self._long_requests: RoundRobin[Job] = RoundRobin()
        self._grammars: RoundRobin[Job] = RoundRobin()
        self._short_to_disguise: RoundRobin[tuple[Job, Hashable, int]] = RoundRobin()
        self._long_to_disguise: RoundRobin[tuple[Job, Hashable, int]] = RoundRobin()
        self._to_lay_out: RoundRobin[tuple[Job, Hashable]] = RoundRobin()
        self._to_encode: RoundRobin[tuple[Job, ScheduledSequence, list[bytes]]] = RoundRobin()

    async def run(self) -> None:
        to_disguise = [self._short_to_disguise, self._long_to_disguise] * MAX_DISGUISING
        await asyncio.gather(
            self._keep_tokenizing(self._long_requests),
            self._keep_tokenizing(self._grammars),
            *map(self._keep_disguising, to_disguise),
            *(self._keep_laying_out() for _ in range(MAX_READING_IMAGES)),
            *(self._keep_encoding() for _ in range(MAX_READING_IMAGES)),
        )

    def start(self, job: Job, caller: Hashable, size: int, gets_pseudonyms: bool) -> None:
        request = job.request
        if gets_pseudonyms:
            queue = self._long_to_disguise if size > INLINE_REQUEST_BYTES else self._short_to_disguise
            queue.put(caller, (job, caller, size))
        elif request.images:
            self._to_lay_out.put(caller, (job, caller))
        elif request.response_format or request.structured_outputs or request.tool_choice:
            self._grammars.put(caller, job)
        elif size > INLINE_REQUEST_BYTES:
            self._long_requests.put(caller, job)
        else:
            self._admit(job, self._tokenize(job))

    def first_sequence(self, request: Request, kv_tokens: int, layouts: Sequence[str] = ()) -> ScheduledSequence:
        with own_errors_only():
            return self._input_processor.sequence(request, self._input_processor.tokens(request, layouts), kv_tokens)

    async def _keep_disguising(self, queue: RoundRobin[tuple[Job, Hashable, int]]) -> None:
        while True:
            job, caller, size = await queue.get()
            try:
                with own_errors_only():
                    if size > INLINE_REQUEST_BYTES and self._tracker.holds(job):
                        # A prompt that is far too long is refused before the name model spends minutes on it.
                        await asyncio.to_thread(self._input_processor.tokens, job.request)
                    job.disguise = await self._unless_ended(job, self._disguiser(job.request))
            except MidspanError as error:
                self.fail(job, error)
            if job.disguise and self._tracker.holds(job):
                self.start(job, caller, size, gets_pseudonyms=False)
            await self._tracker.bus.flush()

    def check_room_for_images(self, size: int) -> None:
        if size and size + sum(job.image_bytes for job in self._tracker.by_name.values()) > MAX_IMAGE_BYTES:
            raise MidspanError(f"the jobs in hand hold {MAX_IMAGE_BYTES >> 20} MiB of images already", "overloaded")

    async def _keep_laying_out(self) -> None:
        """A request is tokenized and checked in full before the vision tower spends seconds on it."""
        while True:
            job, caller = await self._to_lay_out.get()
            try:
                with own_errors_only():
                    if laid_out := await self._unless_ended(job, self._images.layouts(job.request)):
                        digests = [digest for digest, _ in laid_out]
                        layouts = [layout for _, layout in laid_out]
                        first = await asyncio.to_thread(self._tokenize, job, layouts)
                        if isinstance(first, MidspanError):
                            raise first
                        self._to_encode.put(caller, (job, first, digests))
            except MidspanError as error:
                self.fail(job, error)
            await self._tracker.bus.flush()

    async def _keep_encoding(self) -> None:
        while True:
            job, first, digests = await self._to_encode.get()
            try:
                with own_errors_only():
                    if images := await self._unless_ended(job, self._images.rows(job.request, digests)):
                        self._attach(job, first, images)
            except MidspanError as error:
                self.fail(job, error)
            self._admit(job, first)
            await self._tracker.bus.flush()

    def _attach(self, job: Job, first: ScheduledSequence, images: list[tuple[bytes, bytes]]) -> None:
        assert self._input_processor.image_tokens
        size = sum(len(rows) for _, rows in images)
        self.check_room_for_images(size)
        job.image_bytes += size
        first.images = self._input_processor.image_tokens.spans(first.tokens, images)

    async def _unless_ended(self, job: Job, work: Awaitable[T]) -> T | None:
        """A job that is cancelled or runs out of time gives up its turn at the encoder."""
        task = asyncio.ensure_future(work)
        try:
            while self._tracker.holds(job):
                await asyncio.wait([task], timeout=0.25)
                if task.done():
                    return task.result()
            return None
        finally:
            task.cancel()

    async def _keep_tokenizing(self, queue: RoundRobin[Job]) -> None:
        while True:
            job = await queue.get()
            if self._tracker.holds(job):
                self._admit(job, await asyncio.to_thread(self._tokenize, job))
                await self._tracker.bus.flush()

    def _tokenize(self, job: Job, layouts: Sequence[str] = ()) -> ScheduledSequence | MidspanError:
        request = job.disguise.request if job.disguise else job.request
        try:
            return self.first_sequence(request, self._tracker.scheduler.kv_cache.max_tokens, layouts)
        except MidspanError as error:
            restorer = job.disguise and job.disguise.restorer
            if not restorer:
                return error
            # It may quote the request, as with the name of a tool.
            return MidspanError(restorer.restored(error.message), error.code, overflow=error.overflow)

    def _admit(self, job: Job, first: ScheduledSequence | MidspanError) -> None:
        if isinstance(first, MidspanError):
            self.fail(job, first)
        elif self._tracker.holds(job):
            self._tracker.submit(job, first)

    def fail(self, job: Job, error: MidspanError) -> None:
        if self._tracker.holds(job):
            self._tracker.fail(job, error)
            self._tracker.plan()
