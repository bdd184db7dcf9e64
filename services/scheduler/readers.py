"""All the jobs' readers: their acknowledgements, their silences, and the one bound on what waits for them."""

from midspan.services.scheduler.docket import Docket
from midspan.services.scheduler.outlet import Outlet
from midspan.shared import jobs
from midspan.shared.errors import MidspanError

MAX_BEHIND_BYTES = 64 << 20
"""How far all streams together may be ahead of their readers."""
MAX_REPLY_BYTES = 512 << 20
"""All replies that are being gathered or have not been read. The largest that a job may ask for is a third of it."""


class Readers:
    def __init__(self, docket: Docket, patience: float) -> None:
        self._docket = docket
        self._patience = patience
        self._outlets: dict[str, Outlet] = {}
        """By the job's id. One outlives its job until its last reply has been read."""

    def add(self, id: str, outlet: Outlet) -> None:
        self._outlets[id] = outlet

    def is_sending(self, id: str) -> bool:
        return id in self._outlets and not self._outlets[id].drained

    @property
    def drained(self) -> bool:
        return all(outlet.drained for outlet in self._outlets.values())

    def acknowledge(self, request: jobs.AckRequest, inbox: str) -> jobs.AckReply | None:
        if not (outlet := self._outlets.get(request.id)):
            if request.resume:
                raise MidspanError("the scheduler does not have this job", "not_found")
            return jobs.AckReply(request.id, has_job=False)
        outlet.acknowledge(request.messages, inbox if request.resume else None)
        return None if request.resume else jobs.AckReply(request.id, not outlet.done, outlet.sent)

    def forgive_silence(self, now: float) -> None:
        for outlet in self._outlets.values():
            outlet.heard = now

    def watch(self, now: float) -> None:
        for id, outlet in list(self._outlets.items()):
            silent = outlet.silent_for(now) > self._patience
            if silent and not outlet.drained:
                message = f"the reader acknowledged nothing for {self._patience:g} seconds"
                self._end(id, MidspanError(message, "reader_stalled"))
            if silent or outlet.done:
                del self._outlets[id]
        self._bound_streams()
        self._bound_replies()

    def _bound_streams(self) -> None:
        behind = {id: outlet.behind_bytes for id, outlet in self._outlets.items()}
        for id in _largest_beyond(behind, MAX_BEHIND_BYTES):
            message = f"the readers fell more than {MAX_BEHIND_BYTES >> 20} MiB behind, and this one the furthest"
            self._end(id, MidspanError(message, "reader_stalled"))

    def _bound_replies(self) -> None:
        held = {id: outlet.held_bytes for id, outlet in self._outlets.items()}
        for id, job in self._docket.by_id.items():
            held[id] = held.get(id, 0) + job.account.gathered_bytes
        for id in _largest_beyond(held, MAX_REPLY_BYTES):
            message = f"the replies in hand take more than {MAX_REPLY_BYTES >> 20} MiB, and this one the most"
            self._end(id, MidspanError(message, "overloaded"))
            self._outlets.pop(id, None)

    def _end(self, id: str, error: MidspanError) -> None:
        if job := self._docket.by_id.get(id):
            self._docket.fail(job, error)
            self._docket.plan()
        else:
            self._outlets[id].send(jobs.Reply(id=id, finished=True, error=jobs.Failure(error.code, error.message)))


def _largest_beyond(sizes: dict[str, int], bound: int) -> list[str]:
    """The fewest whose going brings the rest within the bound."""
    excess = sum(sizes.values()) - bound
    largest = []
    for id in sorted(sizes, key=sizes.__getitem__, reverse=True) if excess > 0 else ():
        largest.append(id)
        excess -= sizes[id]
        if excess <= 0:
            break
    return largest
