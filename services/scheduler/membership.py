"""Which workers make up the cluster, and when it can serve. A state machine that takes heartbeats and a clock."""

from dataclasses import dataclass

from midspan.shared.jobs import PipelineStatus
from midspan.shared.messages import Connect, Heartbeat, Identity, Role

SILENCE_SECONDS = 4.0
LINKING_SECONDS = 60.0
RETRY_SECONDS = 1.0


def mismatch(theirs: Identity, ours: Identity, other: str) -> str | None:
    # The same folder may have a different path on each site; its config and weights speak for it.
    from_hub = theirs.revision and ours.revision
    checks = [
        *([("model", theirs.model, ours.model), ("revision", theirs.revision, ours.revision)] if from_hub else []),
        ("model config", theirs.config, ours.config),
        ("split", theirs.split, ours.split),
        ("dtype", theirs.dtype, ours.dtype),
        ("--step-tokens", str(theirs.step_tokens), str(ours.step_tokens)),
        *((f"revision of {name}", digest, ours.shards.get(name, digest)) for name, digest in theirs.shards.items()),
    ]
    return next((f"its {what} is {own}, but the {other}'s is {due}" for what, own, due in checks if own != due), None)


@dataclass
class Member:
    heartbeat: Heartbeat
    heard: float
    linked: bool = False


class Membership:
    def __init__(self, identity: Identity, first_epoch: int) -> None:
        self._identity = identity
        self.roles: tuple[Role, ...] = ("edge",) if identity.split == "unsplit" else ("edge", "cloud")
        self.members: dict[Role, Member] = {}
        self.epoch = first_epoch
        self.pipeline: PipelineStatus | None = None
        self._began: float | None = None
        """When this epoch's link was ordered. None between epochs."""
        self._not_before = 0.0
        self._refused: dict[Role, str] = {}
        self._last_fault = ""

    @property
    def ready(self) -> bool:
        return self._began is not None and all(member.linked for member in self.members.values())

    @property
    def kv_blocks(self) -> int:
        return min(member.heartbeat.kv_blocks for member in self.members.values())

    @property
    def spill_blocks(self) -> int:
        """0 unless the edge has found that bringing a block back beats computing it again."""
        pays = self.pipeline and self.pipeline.chosen.spill
        return min(member.heartbeat.spill_blocks for member in self.members.values()) if pays else 0

    @property
    def shortage(self) -> str | None:
        for role, member in self.members.items():
            if (worker := member.heartbeat.worker) and worker.short_of_memory:
                return f"the {role} is short of memory, with {worker.free_bytes >> 20} MiB free"
        return None

    @property
    def problem(self) -> str | None:
        for role in self.roles:
            if role not in self.members:
                return self._refused.get(role, f"waiting for the {role}")
            if not self.members[role].heartbeat.worker:
                return f"the {role} is loading its weights"
        return None if self.ready else f"building the link{self._last_fault and f', after: {self._last_fault}'}"

    def vet(self, role: Role, heartbeat: Heartbeat) -> str | None:
        """Why this worker cannot join, if it cannot."""
        others = [("scheduler", self._identity)]
        others += [(other, member.heartbeat.identity) for other, member in self.members.items() if other != role]
        return next(filter(None, (mismatch(heartbeat.identity, ours, other) for other, ours in others)), None)

    def refuse(self, role: Role, reason: str) -> None:
        self._refused[role] = f"the {role} was refused: {reason}"

    def hear(self, role: Role, heartbeat: Heartbeat, now: float) -> str | None:
        """Returns the fault, if this heartbeat ends the epoch."""
        self._refused.pop(role, None)
        member = self.members.setdefault(role, Member(heartbeat, now))
        if member.heartbeat.instance != heartbeat.instance:
            return None  # It stands by until the one before it falls silent.
        member.heard = now
        # Heartbeats come by two connections, so an older one can arrive late. Nothing here goes backwards.
        if heartbeat.worker:
            member.heartbeat = heartbeat
        if self._began is not None and heartbeat.epoch == self.epoch:
            member.linked |= heartbeat.linked
            self.pipeline = heartbeat.pipeline or self.pipeline
            if heartbeat.fault:
                return self.fault(f"the {role} reported: {heartbeat.fault}", now)
        return None

    def tick(self, now: float) -> str | None:
        """Returns the fault, if the passing of time ends the epoch."""
        silent = [role for role, member in self.members.items() if now - member.heard > SILENCE_SECONDS]
        for role in silent:
            del self.members[role]
        if silent:
            return self.fault(f"the {' and the '.join(silent)} stopped answering", now)
        if self._began is not None and not self.ready and now - self._began > LINKING_SECONDS:
            return self.fault(f"no link after {LINKING_SECONDS:.0f} seconds", now)
        return None

    def fault(self, reason: str, now: float) -> str:
        self._began, self._not_before, self._last_fault = None, now + RETRY_SECONDS, reason
        return reason

    def begin(self, now: float) -> Connect | None:
        """Starts an epoch, if none is running and every worker is loaded and known to be alive."""
        if self._began is not None or now < self._not_before or len(self.members) < len(self.roles):
            return None
        members = self.members.values()
        if not all(member.heartbeat.worker and now - member.heard < RETRY_SECONDS for member in members):
            return None
        self.epoch = max(self.epoch, *(member.heartbeat.epoch for member in members)) + 1
        self._began = now
        for member in members:
            member.linked = False
        return Connect(self.epoch, [member.heartbeat.instance for member in members])
