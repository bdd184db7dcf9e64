"""What the services say to each other: msgpack, private to one protocol version.

The cloud receives only `ToCloud`, `LinkKey` and `Hello`. Those types have no field for text, token ids or
sampling settings, and a test keeps it so.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from midspan.shared.protocol.jobs import PipelineStatus, WorkerStatus

PROTOCOL = 6
DECODE, PREFILL = CHANNELS = (0, 1)
FRAMES_IN_FLIGHT = 32
"""How many frames a channel may carry before the first is answered."""
HEARTBEAT_SECONDS = 0.5
QUIET_SECONDS = 1.2
"""A peer that has been silent for this long has missed two heartbeats."""
MAX_RANKS = 256
CPU_STEP_TOKENS = 256
ACCELERATOR_STEP_TOKENS = 2048
"""The default token budgets of a step, by the device that runs the middle layers."""
MAX_STEP_TOKENS = 8192
MAX_DRAFT_TOKENS = 64
"""How far beyond its confirmed tokens a sequence may draft."""
MAX_HISTORIES = 4
"""For how many sequences each end of a link keeps earlier rows, to compress the later ones against."""
PRIORITY_SECONDS = 10.0
"""A level of priority is worth this much waiting, so that no request waits for ever."""
TRIAL = -1
"""The handle of rows that belong to no sequence. They stand alone, in the spare blocks."""

Role: TypeAlias = Literal["edge", "cloud"]
Ending: TypeAlias = Literal["stop", "length", "broken", "refused", "no_images"]
MoveKind: TypeAlias = Literal["spill", "restore", "copy"]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Epoch = Annotated[int, Meta(ge=0, lt=2**62)]
StepTokens = Annotated[int, Meta(ge=1, le=MAX_STEP_TOKENS)]


def local_site(site: str) -> str:
    """The name in the local model's subjects. With its dot, none of them matches what a broker passes to a cloud."""
    return f"{site}.local"


def is_local_site(site: str) -> bool:
    return site.endswith(local_site(""))


@dataclass(frozen=True)
class Subjects:
    """One site's subjects. Only those under `up` go to the cloud, and only those under `down` come from it."""

    site: str = "default"

    @property
    def up(self) -> str:
        return f"midspan.span.{self.site}.up"

    @property
    def down(self) -> str:
        return f"midspan.span.{self.site}.down"

    def to(self, role: Role) -> str:
        return f"{self.up}.control" if role == "cloud" else f"midspan.site.{self.site}.plan"

    def heartbeats(self, role: Role) -> str:
        return f"{self.down}.heartbeat" if role == "cloud" else f"midspan.site.{self.site}.heartbeat"

    def link_keys(self, receiver: Role) -> str:
        return f"{self.up if receiver == 'cloud' else self.down}.link"

    @property
    def results(self) -> str:
        return f"midspan.site.{self.site}.result"

    @property
    def tags(self) -> str:
        return f"midspan.site.{self.site}.encoder.tags"

    @property
    def encoder_heartbeats(self) -> str:
        return f"midspan.site.{self.site}.encoder.heartbeat"

    def images(self, tower: str) -> str:
        return f"midspan.site.{self.site}.encoder.images.{tower}"

    def image_replies(self, ticket: str) -> str:
        return f"midspan.site.{self.site}.encoder.image-replies.{ticket}"

    @property
    def vision_heartbeats(self) -> str:
        return f"midspan.site.{self.site}.encoder.vision-heartbeat"

    def retrieval(self, address: str) -> str:
        return f"midspan.site.{self.site}.encoder.retrieval.{address}"

    @property
    def retrieval_heartbeats(self) -> str:
        return f"midspan.site.{self.site}.encoder.retrieval-heartbeat"

    @property
    def cloud_times(self) -> str:
        return f"{self.down}.times"


class Identity(Struct, frozen=True):
    """What all the services of a cluster must agree on."""

    model: str
    revision: str
    """The hub's commit; empty for a folder."""
    config: str
    split: str
    dtype: str
    step_tokens: StepTokens | None
    """None unless the user gave it, and then it agrees with any."""
    shards: dict[str, str] = {}
    """A digest for each weights file that the sender holds."""
    link: str = "collective"


class Greeting(Struct):
    """The fields that every protocol version's heartbeat has, so that any worker can be told why it is refused."""

    protocol: int
    instance: int


class Heartbeat(Greeting):
    identity: Identity
    worker: WorkerStatus | None = None
    """None while the weights load."""
    kv_blocks: Count = 0
    spill_blocks: Count = 0
    """The slots for KV offload."""
    banks: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1
    """Block or slot n is in bank n % banks, and a sequence keeps to one bank."""
    epoch: Epoch = 0
    linked: bool = False
    fault: str | None = None
    pipeline: PipelineStatus | None = None
    """From an edge that is linked."""
    hears_cloud: bool = False
    """From an edge whose link carries the cloud's own signs of life."""
    address: Annotated[str, Meta(max_length=300)] | None = None
    """From a cloud that waits to be dialled."""
    losses: Count = 0
    """How often messages to this worker may have been lost."""
    leaving: bool = False
    """It has been told to stop, and finishes what it has."""
    crosses_sites: bool = False
    """Its settings let hidden states leave its machine."""
    step_limit: StepTokens = CPU_STEP_TOKENS
    """The largest step that it can run."""
    release: str = ""
    """Midspan's version. It keeps this name in every protocol version."""
    certificate_expires: Annotated[int, Meta(ge=0, lt=2**40)] | None = None
    """In Unix time."""
    serves_others: bool = False
    """From a cloud that has lately run steps for another site."""


class Refusal(Struct, tag=True):
    """Keeps its shape in every protocol version."""

    instance: int
    reason: str


class Connect(Struct, tag=True):
    """These workers drop all that is in flight and build a link. Any others stand by."""

    epoch: Epoch
    instances: list[int]
    keep: bool = False
    """They are the same as before, so what their KV blocks hold still counts."""
    address: str | None = None
    step_tokens: StepTokens = CPU_STEP_TOKENS
    """The token budget of this epoch's steps, and so the size of its frames."""


class Hello(Struct):
    """Opens each connection of a TLS link, and so gives the cloud its order with no broker in the way."""

    protocol: int
    site: str
    channel: Annotated[int, Meta(ge=0, lt=len(CHANNELS))]
    order: Connect


class LinkKey(Struct, tag=True):
    """An address or the like, which one end of a link needs from the other."""

    epoch: int
    key: str
    value: bytes


class Statistics(Struct, tag=True):
    """The codecs for the two directions."""

    epoch: int
    up: bytes
    down: bytes
    kv: bytes = b""
    """For the last layer's keys and values, if the cloud is to project those."""


class Penalties(Struct, frozen=True):
    """What changes a row of logits before sampling."""

    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    bias: dict[int, float] = {}
    min_tokens: int = 0


class Sampling(Struct, frozen=True):
    temperature: float
    top_k: int
    top_p: float
    seed: int
    choice: int = 0
    min_p: float = 0.0
    penalties: Penalties | None = None


class OutputSpec(Struct, frozen=True):
    """What to report from a row of logits, besides its token's logprob."""

    top: int = 0
    logits: bool = False
    selected: list[int] | None = None
    probs: bool = False
    states: bool = False
    candidates: int = 0


class Candidate(Struct, array_like=True, gc=False):
    token: int
    logprob: float
    score: float
    """The logprob with the penalties applied to it."""


class Logprobs(Struct, omit_defaults=True, gc=False):
    """The bytes are float32."""

    logprob: float
    top: list[tuple[int, float]] = []
    logits: bytes = b""
    probs: bytes = b""
    states: bytes = b""
    candidates: list[Candidate] = []


class Grammar(Struct, frozen=True):
    source: str
    eos: list[int]
    jumps: bool
    is_json: bool = False
    """The answer is JSON, or calls with JSON arguments, so jump-forward may repeat its layout."""
    specials: list[int] | None = None
    """For a caller's own grammar, whose negations would match any token: the special tokens that it may write."""
    padding: str = ""
    """Whitespace that the model may write before the answer. The scheduler leaves it out of the text."""
    checked: bool = False
    """The schema says more than the grammar holds, so the scheduler validates the finished answer."""


class ReasoningTags(Struct, frozen=True):
    """How a model sets its reasoning apart, for an edge that reads no text."""

    open: str
    close: str
    closing: list[int]
    """The tokens that end reasoning which has spent its budget."""
    spellings: dict[int, str]
    """The text of each token that can be part of a tag."""
    next_message: str = ""
    """For a model that writes several messages: the text after which it may reason again."""
    reopening: tuple[int, int] | None = None
    """The two tokens with which it would."""


class ThinkingBudget(Struct, frozen=True):
    tokens: int
    has_begun: bool
    """The prompt has opened the reasoning."""
    tags: ReasoningTags


class HeldTokens(Struct, frozen=True, array_like=True, gc=False):
    """A sequence's last tokens, which the reader has not been sent because a grammar may still retokenize them."""

    tokens: list[int] = []
    final: int = 0
    """How many of them can no longer change, and wait only for their logprobs."""
    after_forced: bool = False
    """They end in text that the grammar forced, so the next token may merge with their end."""


NOTHING_HELD = HeldTokens()


class ImageRows(Struct, frozen=True, array_like=True, gc=False):
    """The input embeddings for the positions from `start` to `end`, in the deployment's dtype."""

    start: int
    end: int
    rows: bytes

    def between(self, start: int, end: int) -> "ImageRows | None":
        """The part within these positions, if any."""
        start = max(start, self.start)
        end = min(end, self.end)
        if start >= end:
            return None
        size = len(self.rows) // (self.end - self.start)
        return ImageRows(start, end, self.rows[(start - self.start) * size : (end - self.start) * size])


class Admission(Struct):
    """What the edge needs to start a sequence."""

    known: int
    """How many tokens the plans will bring before the first is sampled."""
    max_length: int
    stop_token_ids: list[int]
    sampling: Sampling
    cached: int = 0
    """How many of them its blocks already hold."""
    priority: int = 0
    bulk: bool = False
    """It is one of several that its caller has running."""
    prompt: int = 0
    """How many of its tokens are the prompt."""
    output_spec: OutputSpec | None = None
    unscored: int = 0
    """How many of the prompt's last tokens need logprobs, with `prompt_top` alternatives each."""
    prompt_top: int = 0
    traced: bool = False
    grammar: Grammar | None = None
    prediction: list[int] = []
    speculates: bool = True
    held: HeldTokens = NOTHING_HELD
    """As in its latest edit."""
    images: list[ImageRows] = []
    """In order, and only those past the cached tokens."""
    thinking: ThinkingBudget | None = None


class Move(Struct, array_like=True):
    """Copies a block to an offload slot, back, or to another block. Both sites do so, in order, before its use."""

    way: MoveKind
    source: Count
    target: Count
    number: Annotated[int, Meta(ge=0)] = 0
    """From 0 for as long as the blocks count. After a fault, moves are sent again, and each is still made once."""


class Plan(Struct, tag=True):
    """Room for one sequence: it may compute up to `limit` tokens, in the blocks that it has been given.

    The next plan is sent before this one is used up, so the edge does not wait for it. `blocks` extends the sequence's
    block table, which is interleaved by cache group. A block that a window has left is freed without a message.
    """

    epoch: int
    handle: int
    limit: int
    blocks: list[int]
    tokens: list[int] = []
    admission: Admission | None = None
    moves: list[Move] = []
    serial: int = 0


class Clean(Struct, tag=True):
    """Forget a sequence. The scheduler tells the edge, which tells the cloud once nothing of it is in flight."""

    epoch: int
    handle: int


class Extent(Struct, array_like=True, gc=False):
    """One sequence's rows in a frame. `blocks` extends its table."""

    handle: int
    start: Count
    rows: Count
    sampled: Count
    blocks: list[Count]
    path: Annotated[list[Count], Meta(max_length=MAX_DRAFT_TOKENS)] = []
    """For a branch of a draft tree: the branch slots of its ancestors that are off the table, and then its own."""


class Announcement(Struct, tag=True):
    """The shape of the next frame on a channel."""

    epoch: int
    channel: Annotated[int, Meta(ge=0, lt=len(CHANNELS))]
    number: int
    extents: list[Extent]
    slices: Annotated[int, Meta(ge=1)] = 1
    moves: list[Move] = []
    timed: bool = False
    serial: int = 0
    """Its number over both channels."""
    bits: Literal[0, 4, 8] = 0
    """The encoding of the frame and of its answer. 0 is lossless."""
    compressed: bool = False
    """The frame's header gives its size, which may be less than its rows take."""
    histories: Annotated[list[int], Meta(max_length=MAX_HISTORIES)] = []
    """With a compressed frame: the handles whose rows the cloud is to keep after it."""
    projected: bool = False
    """The answer has the last layer's keys and values for every row, and hidden states only for the sampled."""


class Void(Struct, tag=True):
    """These decode frames rest on a rejected draft token. The cloud answers them, and need not compute them."""

    epoch: int
    numbers: Annotated[list[int], Meta(max_length=FRAMES_IN_FLIGHT)]


class SliceTimes(Struct, array_like=True):
    began: int
    ended: int
    laps: list[int]


class CloudTimes(Struct):
    """A timed frame's slices, in ns since the cloud received it. Its clock may say anything, so that is never sent."""

    epoch: int
    channel: int
    number: int
    slices: list[SliceTimes]


class Edit(Struct, array_like=True, gc=False):
    """Keep this many of a sequence's tokens, and append these. Every layer has the KV of the first `written`.

    No later step starts before `written`, so the scheduler may free the blocks that sliding windows have left.
    """

    handle: int
    written: int
    keep: int
    tokens: list[int]
    end: Ending | None = None
    """`broken` is NaN or infinity, `refused` a grammar that cannot be used, and `no_images` an edge that takes none."""
    logprobs: list[Logprobs] | None = None
    """One for each of `tokens`."""
    prompt_logprobs: list[Logprobs] | None = None
    """Of the prompt's next tokens."""
    problem: str | None = None
    """Why its grammar or its images were refused."""
    held: HeldTokens | None = None
    """The tokens that follow `tokens`. The scheduler keeps them for a recompute."""
    forced: int = 0
    drafted: int = 0
    """How many draft tokens have been verified since the last edit."""
    accepted: int = 0


class Timing(Struct, array_like=True, gc=False):
    """One step. `began` is on the edge's wall clock, and the marks that follow it are ns from then."""

    rows: int
    cloud_busy: int
    began: int
    sent: int
    received: int
    answered: int
    returned: int
    resumed: int
    computed: int
    sampled: int
    verified: int

    @property
    def cloud_began(self) -> int:
        """The cloud's work is taken to end with its answer, though other steps may have come between its slices."""
        return max(self.received, self.answered - self.cloud_busy)


class Laps(Struct):
    """The edge's part of a timed step, and the sequences whose traces it goes in."""

    channel: int
    number: int
    handles: list[int]
    head: list[int]
    tail: list[int]


class Result(Struct):
    """One step's edits and times, and the sequences whose blocks neither site will write again."""

    epoch: int
    number: int
    edits: list[Edit] = []
    released: list[int] = []
    timing: Timing | None = None
    laps: Laps | None = None
    moved: int = 0
    """How many moves both sites are known to have made."""


ToEdge: TypeAlias = Refusal | Connect | Plan | Clean
Notice: TypeAlias = Announcement | Void | Clean | Statistics
"""From the edge to the cloud, in order: over NATS beside the collectives, or within a TLS link."""
ToCloud: TypeAlias = Refusal | Connect | Notice
