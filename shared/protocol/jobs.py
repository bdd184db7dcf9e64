"""The public job API: its subjects and JSON bodies. docs/reference.md is made from these types and docstrings."""

import struct
from codecs import BOM_UTF8
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar

from msgspec import DecodeError, Meta, Struct, json

from midspan.shared.protocol.errors import FailureReply, MidspanError, Overflow, invalid

Body = TypeVar("Body")

GENERATE = "midspan.v1.generate"
SUBMIT = "midspan.v1.submit"
RESULT = "midspan.v1.result"
DELETE = "midspan.v1.delete"
ACK = "midspan.v1.ack"
CANCEL = "midspan.v1.cancel"
STATUS = "midspan.v1.status"
PREVIEW = "midspan.v1.preview"
TOKENIZE = "midspan.v1.tokenize"
DETOKENIZE = "midspan.v1.detokenize"
EMBED = "midspan.v1.embed"
RERANK = "midspan.v1.rerank"

ERRORS = {
    "invalid_request": "Broken JSON, an unknown field, a wrong type or value, an empty prompt, a template that refuses "
    "the messages, a grammar or an image that cannot be used",
    "prompt_too_long": "No room for an answer in the context or the KV capacity; a request too large for the broker; "
    "a text past the length of the embedding model or the reranker",
    "duplicate_id": "A job with this `id` is still in hand, or was submitted with a different request",
    "overloaded": "The queue is full, or a worker is short of memory",
    "rate_limited": "The key is past its tokens a minute or its requests at once. Wait for `retry_after` seconds.",
    "unavailable": "The cluster is not ready or is stopping; the job store's disk is full; identifiers cannot be "
    "looked for; the keys file cannot be used; from a client, also no broker or no scheduler",
    "unauthorized": "The API key is missing, wrong or revoked",
    "forbidden": "The request turns pseudonyms off, and the cluster has no `--allow-opt-out`; or it has "
    "images while pseudonyms are on, and the cluster has no `--allow-images`; or its key may not have that "
    "model, that priority or no pseudonyms",
    "not_found": "No job has this `id`, or its result has expired or been deleted",
    "model_not_found": "No model of this name and kind is served, or it does not run where `runs_on` says",
    "cancelled": "A request for embeddings or reranking was cancelled",
    "worker_lost": "A fault outlasted `--recovery-timeout`. Send the request again once the cluster is ready.",
    "not_finite": "The model's hidden states or logits held NaN or infinity",
    "invalid_output": "The finished answer breaks a rule of its schema that no grammar can hold, a call breaks "
    "the schema of a `strict` tool, or a restored value breaks the request's schema, regex or grammar",
    "timeout": "The job ran out of time",
    "reader_stalled": "Its reader fell silent or far behind",
    "reply_too_large": "A plain request's reply exceeds the broker's payload limit; a stored result comes in parts",
    "setup": "From a client only: a broker address that cannot be read",
}
"""Each `code` of a failure, with its causes."""

MAX_CHOICES = 128
MAX_TEXTS = 2048
Text = Annotated[str, Meta(min_length=1)]
Texts = Annotated[list[Text], Meta(min_length=1, max_length=MAX_TEXTS)]
Place = Literal["premises", "split"]
JobId = Annotated[str, Meta(min_length=1, max_length=128)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]
StopStrings = Annotated[list[StopString], Meta(max_length=32)]
HiddenTerms = Annotated[list[Annotated[str, Meta(min_length=1, max_length=300)]], Meta(max_length=1000)]
ThinkingTokens = Annotated[int, Meta(ge=0, lt=2**31)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
FinishReason = Literal["stop", "length", "cancelled"]
Cause = Literal[
    "cloud_off",
    "cloud_asleep",
    "cloud_starting",
    "cloud_start_failed",
    "cloud_stopping",
    "cloud_refused",
    "cloud_failed",
    "edge_not_ready",
    "linking",
    "site_not_ready",
]
IdentifierKind = Literal[
    "person", "organisation", "address", "email", "phone", "card", "iban", "id", "ip", "credential", "listed", "pattern"
]
Extra = Literal[
    "cumulative_logprob",
    "probs",
    "all_probs",
    "logits",
    "hidden_states",
    "loss",
    "perplexity",
    "progress",
    "prompt_text",
    "prompt_token_ids",
    "steps",
]


def decode_body(body: bytes, kind: type[Body]) -> Body:
    """Raises `invalid_request`. Some tools write a byte order mark, which JSON does not allow."""
    try:
        return json.decode(body.removeprefix(BOM_UTF8), type=kind)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(str(error)[:500]) from None


class FunctionCall(Struct):
    """Clients send a call back with fields of their own, such as `index`, so unknown ones pass."""

    name: str
    arguments: str | dict[str, Any]


class ToolCall(Struct, kw_only=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Image(Struct, forbid_unknown_fields=True, omit_defaults=True):
    data: bytes
    """A PNG, JPEG, WebP or GIF file, in base64."""
    content_offset: Annotated[int, Meta(ge=0)] = 0
    """How many characters of its message's `content` come before it."""
    detail: Literal["auto", "low", "high"] = "auto"
    """With `low` the model sees it once, scaled down, and not in tiles too."""


class Message(Struct, forbid_unknown_fields=True, omit_defaults=True):
    role: str
    content: str | None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    images: list[Image] | None = None

    def texts_around_images(self) -> list[str]:
        """The content, cut at each image."""
        content = self.content or ""
        cuts = [0, *(image.content_offset for image in self.images or ()), len(content)]
        return [content[start:end] for start, end in pairwise(cuts)]


class Function(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["function"]
    function: Function
    cache_control: Any = None


Tools = Annotated[list[Tool], Meta(max_length=512)]


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class JsonSchema(Struct, forbid_unknown_fields=True, omit_defaults=True):
    schema: dict[str, Any] | None = None
    description: str | None = None
    name: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, forbid_unknown_fields=True, omit_defaults=True):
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

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Tuning(Struct, kw_only=True, omit_defaults=True):
    """The options that the job API and OpenAI's routes spell alike. Null stands for the default everywhere."""

    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    """No stop token is drawn, and no stop string counts, within this many. Up to `max_tokens`. Default: 0 *"""
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """0 is greedy. Default: 1 *"""
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    """Keeps so many of the likeliest tokens; 0 and -1 keep all. Default: all *"""
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    """Keeps the likeliest tokens that make up this much of the probability; 0 is greedy. Default: 1 *"""
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    """Drops tokens under this share of the likeliest's probability. Default: 0 *"""
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    """As OpenAI's, over the answer. Default: 0 *"""
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    """As OpenAI's, over the answer. Default: 0 *"""
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    """As transformers', over prompt and answer. Default: 1 *"""
    logit_bias: Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] | None = None
    """Token ids, each with a number to add."""
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    """The same seed gives the same answer in any batch. Default: random"""
    stop: StopString | StopStrings | None = None
    """The answer ends before the first match."""
    stop_token_ids: Annotated[list[int], Meta(max_length=32)] | None = None
    """These end the answer too. Such a token is counted, and is not in the text."""
    ignore_eos: bool | None = None
    """Go on past the end-of-sequence token. Default: false"""
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    """The number of choices. Default: 1"""
    beam_width: Annotated[int, Meta(ge=1, le=32)] | None = None
    """Beam search, of which the best `n` come back. At least `n`. `temperature` cannot change it."""
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None
    """A beam's score is its logprob over its length to this power. Needs `beam_width`. Default: 1 *"""
    response_format: ResponseFormat | None = None
    """Holds the answer to JSON, as OpenAI's does."""
    structured_outputs: StructuredOutputs | None = None
    """Holds the answer to one of a schema, a regex, some strings or a grammar."""
    jump_forward: bool | None = None
    """Append the text that a grammar forces, without sampling it. Default: true"""
    prediction: Prediction | None = None
    """Text that the answer will mostly repeat, to take draft tokens from."""
    priority: Annotated[int, Meta(ge=-1000, le=1000)] | None = None
    """Lower is sooner. Default: 0"""
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    """Shares the prefix cache only with the same salt and the same `user`."""
    user: str | None = None
    """Names the end user. Each has a prefix cache of their own, and a fair share of the cluster."""
    timeout_ms: Annotated[int, Meta(ge=1, le=7 * 86_400_000)] | None = None
    """The job fails after this long, waiting included. Default: no limit while it makes progress"""
    include: Annotated[list[Extra], Meta(max_length=32)] | None = None
    """Fields of the reply, or of its choices, that come only when named here."""
    select_token_ids: Annotated[list[int], Meta(min_length=1, max_length=1024)] | None = None
    """Gives `logits` for these ids alone."""
    stream: bool | None = None
    """Reply in deltas. Default: false"""
    pseudonyms: bool | None = None
    """False needs `--allow-opt-out`. True is refused by a cluster that has none. Default: as the cluster is set"""
    hide: HiddenTerms | None = None
    """More words and phrases to replace by pseudonyms, in this request alone."""


class Request(Tuning, kw_only=True, forbid_unknown_fields=True):
    """Give one of `prompt`, `messages` and `prompt_token_ids`."""

    id: JobId | None = None
    """The job's name, for cancelling. Default: random"""
    model: Annotated[str, Meta(min_length=1)] | None = None
    """A served name, such as that of `--local-model`. Default: `--model`"""
    runs_on: Place | None = None
    """The request is refused unless its model runs there. Default: wherever it does"""
    prompt: str | None = None
    """Text to continue."""
    messages: Annotated[list[Message], Meta(max_length=10_000)] | None = None
    """A chat, to put through the model's template."""
    prompt_token_ids: list[int] | None = None
    """Tokens to continue, within the vocabulary."""
    tools: Tools | None = None
    """OpenAI's function tools. Calls to them come back in `tool_calls`."""
    tool_choice: ToolChoice | None = None
    """Forces a call, or hides the tools. Default: `auto`"""
    parallel_tool_calls: bool | None = None
    """Whether an answer may have several calls. Default: true"""
    continue_final_message: bool | None = None
    """Go on with the last message, in place of a new one. Default: false"""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables that the template reads, other than `messages`, `tools` and `add_generation_prompt`."""
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    """The most tokens in the answer. Default: as many as fit *"""
    thinking_token_budget: ThinkingTokens | None = None
    """The reasoning is closed after this many tokens, and the answer follows. Default: by the effort, or no limit"""
    logprobs: bool | TopCount | None = None
    """Gives each token's logprob; a number asks for so many alternatives too."""
    top_logprobs: TopCount | None = None
    """The number of alternatives, as OpenAI's chat asks for them."""
    prompt_logprobs: TopCount | None = None
    """Gives the prompt's logprobs, with so many alternatives."""
    ack: bool | None = None
    """The reader will acknowledge what it reads. Default: false"""

    def wants(self, *extras: Extra) -> bool:
        return any(extra in extras for extra in self.include or ())

    @property
    def cache_scope(self) -> bytes:
        """Requests share what is cached only if they have the same."""
        return json.encode([self.user or None, self.cache_salt])

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages or () for image in message.images or ()]

    @property
    def offered_tools(self) -> list[Tool] | None:
        return None if self.tool_choice == "none" else self.tools

    @property
    def stop_strings(self) -> list[str]:
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or []

    @property
    def top_count(self) -> int | None:
        """How many alternatives go with each token's logprob. None for no logprobs at all."""
        if self.top_logprobs is not None:
            return self.top_logprobs
        if isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs


class Logprob(Struct, omit_defaults=True):
    """A token under the model's own distribution, before any penalty or temperature."""

    token_id: int
    token: str
    """Its text."""
    logprob: float | None
    """Null for a prompt's first token."""
    bytes: list[int] | None = None
    """Only of a token that is not whole characters."""
    top_logprobs: list["Logprob"] = []
    """The likeliest tokens in its place."""


class ParsedFunction(Struct, kw_only=True, omit_defaults=True):
    name: str | None = None
    arguments: str
    """JSON, as the model wrote it."""


class ParsedToolCall(Struct, kw_only=True, omit_defaults=True):
    """A call in OpenAI's shape. In a stream it comes in pieces, and only the first has `id` and `name`."""

    index: int
    """Which of the choice's calls it is."""
    id: str | None = None
    type: Literal["function"]
    function: ParsedFunction
    content_offset: int
    """How many characters of the `content` beside it were written before it."""


class Choice(Struct, omit_defaults=True):
    """Each list but `tool_calls` has an entry for each of `token_ids`."""

    index: int
    """Which of the `n` it is."""
    text: str
    """The answer as the model wrote it, with any tool calls."""
    token_ids: list[int]
    finish_reason: FinishReason | None
    """Null until it has ended."""
    stop_reason: str | int | None = None
    """The request's own stop string or token that ended it."""
    logprobs: list[Logprob] | None = None
    cumulative_logprob: float | None = None
    """The sum so far."""
    beam_score: float | None = None
    """Of a beam search."""
    probs: list[float] | None = None
    """The chosen token's probability."""
    all_probs: list[list[float]] | None = None
    """A row the size of the vocabulary."""
    logits: list[list[float]] | None = None
    """A row the size of the vocabulary, or for `select_token_ids` alone."""
    hidden_states: list[list[float]] | None = None
    """The final, normed state that the token was drawn from."""
    reasoning_content: str | None = None
    """The model's reasoning, in a chat. `text` is then its answer alone."""
    content: str | None = None
    """`text` without its tool calls. Only where tools are offered."""
    tool_calls: list[ParsedToolCall] | None = None
    """The calls to offered tools that `text` holds."""


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    """Of all the choices."""
    cached_tokens: int = 0
    """The part of the prompt that the prefix cache held."""
    reasoning_tokens: int = 0
    """The part of the completion up to the last token that added to its reasoning."""


class Stats(Struct):
    """`edge_ms`, `link_ms`, `cloud_ms` and `waiting_ms` are shares of `total_ms`, and add up to it."""

    wait_ms: float = 0.0
    first_token_ms: float = 0.0
    total_ms: float = 0.0
    steps: int = 0
    round_trips: int = 0
    edge_ms: float = 0.0
    link_ms: float = 0.0
    cloud_ms: float = 0.0
    waiting_ms: float = 0.0
    recomputed_tokens: int = 0
    preemptions: int = 0
    forced_tokens: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    trace_id: str | None = None
    pseudonyms: int = 0
    """The mentions of identifiers that were replaced in the request."""
    pseudonyms_by_kind: dict[IdentifierKind, int] = {}


class Step(Struct):
    """Where one step was: each pair is a start and an end, in ms since the request arrived."""

    rows: int
    head: tuple[float, float]
    uplink: tuple[float, float]
    cloud: tuple[float, float]
    downlink: tuple[float, float]
    tail: tuple[float, float]


class PromptProgress(Struct):
    processed: int
    """The prompt's tokens that the model has read, with those that the prefix cache held."""
    total: int


class Failure(Struct, omit_defaults=True):
    code: str
    message: str
    retry_after: int | None = None
    """With `rate_limited`, the seconds to wait."""
    overflow: Overflow | None = None
    """With `prompt_too_long`, where a prompt does not fit the context or the KV capacity."""

    def as_error(self) -> FailureReply:
        return FailureReply(self.message, self.code, self.retry_after, self.overflow)


class Reply(Struct, kw_only=True, omit_defaults=True):
    """A whole answer, or one delta. The first with choices describes the prompt; the last has `usage` and `stats`."""

    id: str | None = None
    seq: int | None = None
    """A delta's number, from 0."""
    finished: bool
    """Whether this is the last."""
    choices: list[Choice] = []
    prompt_progress: PromptProgress | None = None
    """Comes in deltas of its own, which have no choices, if `include` has `progress`."""
    prompt_text: str | None = None
    """The prompt as the model read it."""
    prompt_token_ids: list[int] | None = None
    """The prompt's tokens."""
    prompt_logprobs: list[Logprob] | None = None
    loss: list[float] | None = None
    """Minus the logprob of each of the prompt's tokens but the first."""
    perplexity: float | None = None
    """The exponential of the mean of `loss`."""
    steps: list[Step] | None = None
    usage: Usage | None = None
    stats: Stats | None = None
    error: Failure | None = None
    """Only of a failure."""

    @property
    def text(self) -> str:
        """The first choice's text. A delta of progress has none."""
        return "" if self.prompt_progress else self.choices[0].text


def failure_reply(error: MidspanError, id: str | None = None, seq: int | None = None) -> Reply:
    failure = Failure(error.code, error.message, error.retry_after, error.overflow)
    return Reply(id=id, seq=seq, finished=True, error=failure)


class ResultRequest(Struct, forbid_unknown_fields=True):
    id: JobId
    part: Annotated[int, Meta(ge=1)] | None = None
    """Asks for one part of a result that is larger than the broker carries."""


class DeleteRequest(Struct, forbid_unknown_fields=True):
    id: JobId


class DeleteReply(Struct):
    id: str
    deleted: bool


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


class PreviewRequest(Struct, forbid_unknown_fields=True):
    text: str
    hide: HiddenTerms | None = None
    """As in a request to generate."""


class Replacement(Struct):
    start: int
    """In code points of the text that was given."""
    end: int
    kind: IdentifierKind
    pseudonym: str
    """What stands in its place."""


class Preview(Struct):
    text: str
    """As the cloud would read it."""
    replacements: list[Replacement]


class TokenizeRequest(Struct, forbid_unknown_fields=True):
    request: Request
    """Only what makes its prompt is read."""
    add_special_tokens: bool | None = None
    """False leaves out what the tokenizer puts around a `prompt`, such as its BOS."""


class Tokens(Struct):
    token_ids: list[int]


class DetokenizeRequest(Struct, forbid_unknown_fields=True):
    token_ids: list[int]
    model: Annotated[str, Meta(min_length=1)] | None = None


class Detokenized(Struct):
    text: str
    """With its control tokens spelt out."""


class EmbedRequest(Struct, forbid_unknown_fields=True):
    input: Text | Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    """Any number but the model's own is refused."""
    id: JobId | None = None

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input


class Embeddings(Struct):
    model: str
    embeddings: list[list[float] | str]
    """One for each text. A string is little-endian float32, in base64."""
    usage: Usage


def floats_in(row: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(row) // 4}f", row))


class RerankRequest(Struct, forbid_unknown_fields=True):
    query: Text
    documents: Texts
    model: str | None = None
    top_n: Annotated[int, Meta(ge=1)] | None = None
    id: JobId | None = None


class Ranked(Struct):
    index: int
    """Among the request's documents."""
    relevance_score: float


class Ranking(Struct):
    model: str
    results: list[Ranked]
    """The best first."""
    usage: Usage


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
    """The weights that a step reads."""
    kv_bytes_per_token: int
    resident_bytes: int = 0
    free_bytes: int = 0
    short_of_memory: bool = False
    stages: dict[str, StageStatus] = {}
    ranks: list[RankStatus] = []
    """If it has several. The sizes above are then over all of them, but for `resident_bytes`."""
    draft_model: str | None = None
    """The one that an edge uses."""
    draft_reason: str = ""
    """Why that one, or why none."""
    device: str = ""
    """Where it runs, such as `cpu` or `cuda:1`. With several ranks, where the first does."""
    device_reason: str = ""
    """Why there, if `up` chose the edge's place."""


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
    """What the edge last chose."""

    chunk_tokens: int
    cloud_slices: int
    prefill_batches: int
    decode_batches: int
    spill: bool
    """Whether KV offload is in use."""
    wire: str = "full"
    compressed: bool = False
    """Whether prefills are compressed on their way up."""
    projected: bool = False
    """Whether the cloud projects the last layer's keys and values."""
    step_tokens: int = 0
    """The token budget of a step."""


class PipelineStatus(Struct):
    measured: Measured
    chosen: Chosen


class ModelStatus(Struct, kw_only=True):
    name: str
    kind: Literal["chat", "embedding", "rerank"]
    runs_on: Place
    ready: bool
    problem: str | None
    max_tokens: int | None
    """The longest prompt and answer, or text. Null until the encoder has loaded the model."""
    dimensions: int | None = None
    """Of an embedding."""


class Status(Struct, kw_only=True):
    ready: bool
    """Whether it can serve."""
    problem: str | None
    """What keeps it from serving or from admitting."""
    model: str
    revision: str
    dtype: str
    edge_layers: tuple[int, int] | None
    """Null when unsplit."""
    context_tokens: int
    """The model's context."""
    kv_cache_tokens: int
    """The KV capacity of the tighter side."""
    max_sequence_tokens: int
    """The longest prompt and answer that fit the context and the KV cache. 0 before the workers have loaded."""
    kv_free_tokens: int
    """What is free of the KV capacity."""
    kv_cached_tokens: int
    """The free part that holds prefixes."""
    kv_touched_tokens: int
    """The part that takes memory."""
    kv_spilled_tokens: int
    """What has been offloaded."""
    restored_tokens: int
    """Brought back from offload, since the cache was last emptied."""
    preemptions: int
    """Since the scheduler started."""
    recoveries: int
    """Faults after which it served again, since the scheduler started."""
    running: int
    """The choices that are running."""
    waiting: int
    """The choices in the queue."""
    pipeline: PipelineStatus | None
    workers: dict[str, WorkerStatus]
    """For `edge` and `cloud`."""
    models: list[ModelStatus] = []
    """Those that are served beside `model`, which the other fields describe."""
    pseudonyms: bool = False
    """Whether identifiers are replaced."""
    name_model: str | None = None
    """That of the encoder, while one answers."""
    cause: Cause | None = None
    """Why it is not ready, as `/health` gives it."""
    site_certificate_days: int | None = None
    """Whole days until it expires. Null without TLS."""
    cloud_certificate_days: int | None = None
    """The same, for the cloud that was last in use."""
