"""How a worker is divided among ranks, and its ranks among hosts."""

from pydantic import Field, ValidationInfo, field_validator

from midspan.shared.config.group import Group
from midspan.shared.protocol.addresses import split_address
from midspan.shared.protocol.messages import MAX_RANKS

LEADER_PORT = 7424


class ParallelSettings(Group):
    heading = "Parallelism"

    tp: int = Field(1, ge=1, le=MAX_RANKS, description="tensor parallel: cloud ranks that divide each layer")
    pp: int = Field(1, ge=1, le=MAX_RANKS, description="pipeline parallel: ranges of the cloud's layers")
    dp: int = Field(1, ge=1, le=MAX_RANKS, description="data parallel: sets of cloud ranks that divide the sequences")
    cp: int = Field(1, ge=1, le=MAX_RANKS, description="context parallel: sets of cloud ranks that divide a sequence")
    ep: int = Field(1, ge=1, le=MAX_RANKS, description="expert parallel: cloud ranks that divide the experts")
    disaggregate: bool = Field(False, description="give prefill a second pool of cloud ranks, like the first")
    shared_memory: bool = Field(True, description="let a host's workers and CPU ranks exchange rows without gloo (on)")
    edge_tp: int = Field(1, ge=1, le=MAX_RANKS, description="as --tp, for the edge")
    hosts: int = Field(1, ge=1, le=MAX_RANKS, description="the machines that the cloud's ranks are spread over")
    host_index: int = Field(0, ge=0, description="which of them this is; 0 has the leader")
    leader: str | None = Field(None, description=f"HOST[:PORT] of host 0, where the ranks meet (port {LEADER_PORT})")

    @field_validator("host_index")
    @classmethod
    def _check_host_index(cls, index: int, info: ValidationInfo) -> int:
        hosts = info.data.get("hosts")
        if hosts is not None and index >= hosts:
            raise ValueError(f"must be less than --hosts, {hosts}")
        return index

    @field_validator("leader")
    @classmethod
    def _check_leader(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address, LEADER_PORT)
        return address
