"""The public job API: its subjects and JSON bodies."""

from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, Struct

GENERATE = "midspan.v1.generate"
SUBMIT = "midspan.v1.submit"
RESULT = "midspan.v1.result"
ACK = "midspan.v1.ack"
CANCEL = "midspan.v1.cancel"
STATUS = "midspan.v1.status"

MOST_CHOICES = 128
JobId = Annotated[str, Meta(min_length=1, max_length=128)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]
StopStrings = Annotated[list[StopString], Meta(max_length=32)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
FinishReason = Literal["stop", "length", "cancelled"]
Extra = Literal[
    "cumulative_logprob",
    "probs",
    "all_probs",
    "logits",
    "hidden_states",
    "loss",
    "perplexity",
    "prompt_text",
    "prompt_token_ids",
    "steps",
]


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(Struct, kw_only=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Struct, forbid_unknown_fields=True, omit_defaults=True):
    role: str
    content: str | None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


Tools = Annotated[list[Tool], Meta(max_length=512)]


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True, omit_defaults=True):
    json: dict[str, Any] | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class TextPart(Struct):
    text: str


class Prediction(Struct):
    type: Literal["content"]
    content: str | list[TextPart]


class Tuning(Struct, kw_only=True, omit_defaults=True):
    """The options that the job API and OpenAI's routes spell alike. Null stands for the default everywhere."""

    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=32)] | None = None
    ignore_eos: bool | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    beam_width: Annotated[int, Meta(ge=1, le=32)] | None = None
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    jump_forward: bool | None = None
    prediction: Prediction | None = None
    priority: Annotated[int, Meta(ge=-1000, le=1000)] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    timeout_ms: Annotated[int, Meta(ge=1, le=7 * 86_400_000)] | None = None
    include: Annotated[list[Extra], Meta(max_length=32)] | None = None
    select_token_ids: Annotated[list[int], Meta(min_length=1, max_length=1024)] | None = None
    stream: bool | None = None


class Request(Tuning, kw_only=True, forbid_unknown_fields=True):
    id: JobId | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], Meta(max_length=10_000)] | None = None
    prompt_token_ids: list[int] | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool | TopCount | None = None
    top_logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    ack: bool | None = None

    def wants(self, *extras: Extra) -> bool:
        return any(extra in extras for extra in self.include or ())

    @property
    def offered_tools(self) -> list[Tool] | None:
        return None if self.tool_choice == "none" else self.tools

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def top_count(self) -> int | None:
        """How many alternatives go with each token's logprob. None for no logprobs at all."""
        if self.top_logprobs is None and isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs if self.top_logprobs is None else self.top_logprobs


class Options(TypedDict, total=False):
    """A request's fields, as the clients' keyword arguments, and the trace that it belongs to."""

    id: str | None
    messages: list[dict[str, Any]] | None
    prompt_token_ids: list[int] | None
    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    response_format: dict[str, Any] | None
    structured_outputs: dict[str, Any] | None
    jump_forward: bool | None
    prediction: dict[str, Any] | None
    continue_final_message: bool | None
    chat_template_kwargs: dict[str, Any] | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: dict[int, float] | None
    seed: int | None
    stop: str | list[str] | None
    stop_token_ids: list[int] | None
    ignore_eos: bool | None
    n: int | None
    beam_width: int | None
    length_penalty: float | None
    logprobs: bool | int | None
    top_logprobs: int | None
    prompt_logprobs: int | None
    include: list[Extra] | None
    select_token_ids: list[int] | None
    priority: int | None
    cache_salt: str | None
    timeout_ms: int | None
    traceparent: str | None


class Logprob(Struct, omit_defaults=True):
    """A token under the model's own distribution, before any penalty or temperature."""

    token_id: int
    token: str
    logprob: float | None
    """None for a prompt's first token."""
    bytes: list[int] | None = None
    """Only of a token that is not whole characters."""
    top_logprobs: list["Logprob"] = []


class Choice(Struct, omit_defaults=True):
    """Each list has an entry for each of `token_ids`."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    logprobs: list[Logprob] | None = None
    cumulative_logprob: float | None = None
    beam_score: float | None = None
    probs: list[float] | None = None
    all_probs: list[list[float]] | None = None
    logits: list[list[float]] | None = None
    hidden_states: list[list[float]] | None = None
    reasoning_content: str | None = None
    """What a reasoning model thought, in a chat. `text` is then its answer alone."""


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


class Stats(Struct):
    """The edge's, the link's and the cloud's times are sums over the steps that the job rode in."""

    wait_ms: float = 0.0
    first_token_ms: float = 0.0
    total_ms: float = 0.0
    steps: int = 0
    round_trips: int = 0
    edge_ms: float = 0.0
    link_ms: float = 0.0
    cloud_ms: float = 0.0
    recomputed_tokens: int = 0
    preemptions: int = 0
    forced_tokens: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    trace_id: str | None = None


class Step(Struct):
    """Where one step was: each pair is a start and an end, in ms since the request arrived."""

    rows: int
    head: tuple[float, float]
    uplink: tuple[float, float]
    cloud: tuple[float, float]
    downlink: tuple[float, float]
    tail: tuple[float, float]


class Failure(Struct):
    code: str
    message: str


class Reply(Struct, kw_only=True, omit_defaults=True):
    """A whole answer, or one delta. The first has what concerns the prompt; the last has `usage` and `stats`."""

    id: str | None = None
    seq: int | None = None
    finished: bool
    choices: list[Choice] = []
    prompt_text: str | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Logprob] | None = None
    loss: list[float] | None = None
    perplexity: float | None = None
    steps: list[Step] | None = None
    usage: Usage | None = None
    stats: Stats | None = None
    error: Failure | None = None

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


class ResultRequest(Struct, forbid_unknown_fields=True):
    id: JobId


class AckRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    id: JobId
    messages: Annotated[int, Meta(ge=0)]
    resume: bool = False


class AckReply(Struct):
    id: str
    has_job: bool
    sent: int = 0


class CancelRequest(Struct, forbid_unknown_fields=True):
    id: JobId


class CancelReply(Struct):
    id: str
    cancelled: bool


class StatusRequest(Struct, forbid_unknown_fields=True):
    pass


class StageStatus(Struct):
    weight_bytes: int
    kv_bytes_per_token: int
    working_bytes: int


class RankStatus(Struct):
    host: str
    pid: int
    weight_bytes: int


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
    ranks: list[RankStatus] = []
    """If it has several. The sizes above are then over all of them, but for `resident_bytes`."""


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
    wire: str = "full"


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
    recoveries: int
    running: int
    waiting: int
    pipeline: PipelineStatus | None
    workers: dict[str, WorkerStatus]
