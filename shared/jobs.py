"""The public job API: its subjects and JSON bodies."""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta, Struct

GENERATE = "midspan.v1.generate"
CANCEL = "midspan.v1.cancel"
STATUS = "midspan.v1.status"

JobId = Annotated[str, Meta(min_length=1, max_length=128)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]
FinishReason = Literal["stop", "length", "cancelled"]


class Message(Struct, forbid_unknown_fields=True):
    role: str
    content: str


class Request(Struct, forbid_unknown_fields=True):
    """Null stands for the default everywhere, as in OpenAI's API."""

    id: JobId | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], Meta(max_length=10_000)] | None = None
    prompt_token_ids: list[int] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=32)] | None = None
    ignore_eos: bool | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    priority: Annotated[int, Meta(ge=-1000, le=1000)] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    stream: bool | None = None


class Options(TypedDict, total=False):
    """A request's fields, as the clients' keyword arguments."""

    id: str | None
    messages: list[dict[str, str]] | None
    prompt_token_ids: list[int] | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | list[str] | None
    ignore_eos: bool | None
    n: int | None
    priority: int | None
    cache_salt: str | None


class Choice(Struct):
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


class Stats(Struct):
    """The last three are sums over the steps that the job rode in."""

    wait_ms: float = 0.0
    first_token_ms: float = 0.0
    total_ms: float = 0.0
    round_trips: int = 0
    edge_ms: float = 0.0
    link_ms: float = 0.0
    cloud_ms: float = 0.0


class Failure(Struct):
    code: str
    message: str


class Reply(Struct, kw_only=True, omit_defaults=True):
    """A whole answer, or one delta of a stream. Only the finished one has `usage` and `stats`."""

    id: str | None = None
    seq: int | None = None
    finished: bool
    choices: list[Choice] = []
    usage: Usage | None = None
    stats: Stats | None = None
    error: Failure | None = None

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


class CancelRequest(Struct, forbid_unknown_fields=True):
    id: JobId


class CancelReply(Struct):
    id: str
    cancelled: bool


class StatusRequest(Struct, forbid_unknown_fields=True):
    id: JobId | None = None


class StageStatus(Struct):
    weight_bytes: int
    kv_bytes_per_token: int
    working_bytes: int


class WorkerStatus(Struct):
    backend: str
    pid: int
    quantize: str
    weight_bytes: int
    step_bytes: int
    kv_bytes_per_token: int
    resident_bytes: int = 0
    free_bytes: int = 0
    short_of_memory: bool = False
    stages: dict[str, StageStatus] = {}


class StageTimes(Struct):
    decode_ms: float
    """For one row."""
    prefill_ms: float
    """For a full step at the start of a prompt."""


class Measured(Struct):
    stages: dict[str, StageTimes]
    rtt_ms: float | None
    bandwidth_mbit: float | None
    shared_cores: bool
    arrival_gap_ms: float | None


class Chosen(Struct):
    """The latest choices."""

    chunk_tokens: int
    cloud_slices: int
    prefill_batches: int
    decode_batches: int
    spill: bool


class PipelineStatus(Struct):
    measured: Measured
    chosen: Chosen


class Status(Struct, kw_only=True):
    ready: bool
    problem: str | None
    model: str
    revision: str
    dtype: str
    edge_layers: tuple[int, int] | None
    context_tokens: int
    kv_cache_tokens: int
    kv_free_tokens: int
    kv_cached_tokens: int
    kv_touched_tokens: int
    kv_spilled_tokens: int
    restored_tokens: int
    preemptions: int
    running: int
    waiting: int
    pipeline: PipelineStatus | None
    workers: dict[str, WorkerStatus]
    has_job: bool | None = None
