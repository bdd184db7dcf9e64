"""Every setting, read once from flags, MIDSPAN_* variables and a TOML file, in that order of precedence."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from midspan.shared.host.folders import cache_home
from midspan.shared.host.text import decode_text
from midspan.shared.protocol.addresses import join_address as join_address
from midspan.shared.protocol.addresses import with_parameter
from midspan.shared.protocol.errors import MidspanError
from midspan.shared.protocol.messages import FRAMES_IN_FLIGHT, MAX_RANKS

SITE_NAME = "[a-z0-9][a-z0-9-]{0,39}"
SERVICES = "gateway", "cloud", "edge", "scheduler"
"""In the order that they are started."""
OPEN_DOORS = "gateway", "broker", "link", "ranks"
LEADER_PORT = 7424
SETTINGS_FILE = "midspan.toml"
FILE_VERSION = 1
"""Of a settings file, and so of the folder that `midspan init` writes around it. One that names none has the first."""
PATHS = "cache_dir", "kv_spill_dir", "certificates", "nats_config", "nats_credentials", "data_dir"


def split_address(address: str, default_port: int | None = None) -> tuple[str, int]:
    """Raises ValueError unless it is HOST:PORT, or a host alone where there is a default."""
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_][A-Za-z0-9_.-]*))(?::([0-9]{1,5}))?", address)
    if not found or not 0 < (port := int(found[3] or default_port or 0)) < 65536:
        raise ValueError("must look like HOST:PORT")
    return found[1] or found[2], port


def _quotas(sites: str) -> dict[str, int | None]:
    entries = [re.fullmatch(rf"({SITE_NAME})(?:=([0-9]{{1,10}}))?", entry.strip()) for entry in sites.split(",")]
    quotas = {entry[1]: int(entry[2]) if entry[2] else None for entry in entries if entry}
    if (
        len(quotas) < len(entries)
        or len(quotas) > 64
        or any(quota < 32 for quota in quotas.values() if quota is not None)
    ):
        raise ValueError("must be up to 64 different lower-case names, each as NAME or NAME=TOKENS, from 32 tokens")
    return quotas


class Settings(BaseSettings):
    """The descriptions make --help and docs/reference.md. Closing brackets hold a default that is not a value."""

    model_config = SettingsConfigDict(env_prefix="MIDSPAN_", env_ignore_empty=True, frozen=True)

    model: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", description="a Hugging Face id, or a folder")
    revision: str = Field("main", description="the checkpoint's branch, tag or commit")
    edge_layers: Annotated[tuple[NonNegativeInt, NonNegativeInt], NoDecode] = Field(
        (1, 1), description="FIRST,LAST: the layers kept at each end; either may be 0, and the cloud needs one"
    )
    edge_model: str | None = Field(None, description="a private checkpoint for the edge's layers (the model)")
    edge_adapter: str | None = Field(None, description="a PEFT LoRA adapter to merge into the edge's layers (none)")
    unsplit: bool = Field(False, description="run all the layers on the edge, with no cloud")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="arithmetic and wire; auto is the checkpoint's, and float32 is the exact mode"
    )
    quantize: Literal["none", "int8", "int4"] = Field(
        "none", description="weights, converted at load; a checkpoint that comes quantised implies int8"
    )
    kv_cache_dtype: Literal["auto", "int8"] = Field("auto", description="auto has 16 bits, or 32 in the exact mode")
    device: Literal["auto", "cpu", "cuda", "npu"] = Field("auto", description="where the layers run")
    kernels: Literal["auto", "reference", "portable", "avx2", "avx512", "avx512vnni", "avx512bf16", "neon"] = Field(
        "auto", description="the torch reference, or an instruction set for the native kernels"
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="a rank's compute threads (its share of the usable cores)"
    )
    tp: int = Field(1, ge=1, le=MAX_RANKS, description="cloud ranks that divide each layer's heads and matrices")
    pp: int = Field(1, ge=1, le=MAX_RANKS, description="ranges of the cloud's layers, each on its own ranks")
    dp: int = Field(1, ge=1, le=MAX_RANKS, description="sets of cloud ranks that each attend to their own sequences")
    cp: int = Field(1, ge=1, le=MAX_RANKS, description="sets of cloud ranks that divide each sequence's tokens")
    ep: int = Field(1, ge=1, le=MAX_RANKS, description="cloud ranks that divide the experts")
    disaggregate: bool = Field(False, description="give prefill a second pool of cloud ranks, like the first")
    shared_memory: bool = Field(True, description="let a host's CPU ranks exchange rows without gloo (on)")
    edge_tp: int = Field(1, ge=1, le=MAX_RANKS, description="as --tp, for the edge")
    hosts: int = Field(1, ge=1, le=MAX_RANKS, description="the machines that the cloud's ranks are spread over")
    host_index: int = Field(0, ge=0, description="which of them this is; 0 has the leader")
    leader: str | None = Field(None, description=f"HOST[:PORT] of host 0, where the ranks meet (port {LEADER_PORT})")
    kv_cache_tokens: int | None = Field(
        None, ge=32, le=2**30, description="KV capacity; memory is taken only as it is used (from free memory)"
    )
    step_tokens: int = Field(256, ge=1, le=8192, description="the most tokens in a step; longer prompts go in chunks")
    max_running: int = Field(64, ge=1, le=4096, description="the most choices that run at once")
    max_waiting: int = Field(1024, ge=1, description="the choices that may wait, shared among callers")
    prefix_cache: bool = Field(True, description="keep prompts' KV, and reuse it for the same beginning (on)")
    kv_spill_tokens: int = Field(0, ge=0, le=2**30, description="the capacity of a second tier for evicted KV")
    kv_spill_dir: Path | None = Field(None, description="a folder for the second tier (host memory)")
    memory_reserve_mb: int = Field(256, ge=0, le=2**30, description="admit nothing while less memory than this is free")
    overlap: bool = Field(True, description="keep several steps in flight; off is for debugging (on)")
    chunk_tokens: int | None = Field(None, ge=1, le=8192, description="the tokens in a prefill step (measured)")
    cloud_slices: int | None = Field(None, ge=1, le=1024, description="the slices of a prefill step (measured)")
    prefill_batches: int | None = Field(None, ge=1, le=FRAMES_IN_FLIGHT, description="prefills in flight (measured)")
    decode_batches: int | None = Field(None, ge=1, le=FRAMES_IN_FLIGHT, description="decodes in flight (measured)")
    speculate: Literal["auto", "off", "ngram", "draft", "mtp"] = Field(
        "auto", description="how the edge guesses tokens"
    )
    draft_model: str | None = Field(None, description="a small model with the same tokenizer, to guess with (none)")
    wire: Literal["auto", "full", "int8", "int4"] = Field(
        "auto", description="the hidden states' encoding on the link; auto is int8 over TLS unless float32, else full"
    )
    rtt_ms: float = Field(0, ge=0, le=1000, description="emulate a link with this round-trip time")
    jitter_ms: float = Field(0, ge=0, le=1000, description="let its round-trip time vary by up to this much")
    bandwidth_mbit: float | None = Field(None, ge=0.1, le=1e6, description="limit each direction of it (no limit)")
    nats_port: int = Field(4222, ge=1, le=65535, description="the broker's port on 127.0.0.1")
    nats_url: str | None = Field(
        None, description="nats://[USER:PASSWORD@]HOST:PORT of a broker; `up` then starts none without --nats-config"
    )
    http_port: int = Field(8000, ge=1, le=65535, description="the gateway's port")
    http_host: str = Field("127.0.0.1", description="the gateway's address")
    api_key: str | None = Field(
        None, pattern=r"^[!-~]+$", description="what callers must present, over HTTP and NATS (none)"
    )
    max_body_mb: int = Field(8, ge=1, le=1024, description="the largest HTTP request")
    served_model_name: str | None = Field(None, description="NAME,...: what HTTP clients may call the model too")
    request_timeout: float = Field(
        600,
        gt=0,
        le=604800,
        description="seconds without progress after which a job with no `ack` or `timeout_ms` ends",
    )
    reader_timeout: float = Field(30, ge=3, le=86400, description="seconds of silence after which a reader's job ends")
    recovery_timeout: float = Field(120, gt=0, le=604800, description="seconds for which a job waits out a fault")
    drain_timeout: float = Field(30, ge=0, le=86400, description="seconds for running jobs to finish after SIGTERM")
    job_retention_hours: float = Field(168, ge=1e-4, le=87600, description="how long a submitted job's result is kept")
    site: str = Field(
        "default", pattern=f"^{SITE_NAME}$", description="the name of these premises: up to 40 of a-z, 0-9 and -"
    )
    sites: str | None = Field(None, description="NAME[=TOKENS],...: those a cloud serves, with KV quotas (--site)")
    services: str = Field(",".join(SERVICES), description="those that `up` starts")
    nats_config: Path | None = Field(None, description="a configuration file for the broker that `up` starts")
    nats_credentials: Path | None = Field(
        None, description="a folder with the services' logins to that broker (new ones for each run)"
    )
    data_dir: Path | None = Field(None, description="where that broker stores jobs (~/.local/share/midspan/jobs-PORT)")
    allow_unauthenticated: str | None = Field(
        None, description="some of gateway,broker,link,ranks: what may listen so beyond loopback"
    )
    link: Literal["collective", "tls"] = Field("collective", description="how hidden states cross")
    certificates: Path | None = Field(None, description="for --link tls, this machine's folder from `midspan init`")
    link_port: int = Field(7423, ge=1, le=65535, description="where the cloud listens for --link tls")
    link_address: str | None = Field(None, description="HOST:PORT at which edges dial it (where it listens)")
    link_host: str | None = Field(
        None, description="where the link listens (with TLS 127.0.0.1, else from the route to the peer)"
    )
    link_timeout: float = Field(600, gt=0, le=86400, description="seconds to wait for a frame that is due")
    otlp_endpoint: str | None = Field(
        None, description="where the gateway and the scheduler send spans, over OTLP/HTTP"
    )
    jaeger_url: str = Field("http://127.0.0.1:16686", description="where the web page's links to traces lead")
    cache_dir: Path = Field(
        default_factory=cache_home,
        description="for nats-server, converted weights and the cost model (~/.cache/midspan)",
    )

    @field_validator("edge_layers", mode="before")
    @classmethod
    def _two_numbers(cls, value: object) -> object:
        parts = value.split(",") if isinstance(value, str) else value
        if not isinstance(parts, list | tuple) or len(parts) != 2:
            raise ValueError("must be two numbers, FIRST,LAST")
        return parts

    @field_validator("otlp_endpoint", "jaeger_url")
    @classmethod
    def _http_url(cls, value: str | None) -> str | None:
        if value is not None and urlsplit(value).scheme not in ("http", "https"):
            raise ValueError("must start with http:// or https://")
        return value

    @field_validator("sites", "link_address", "leader")
    @classmethod
    def _readable(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is not None:
            port = LEADER_PORT if info.field_name == "leader" else None
            _quotas(value) if info.field_name == "sites" else split_address(value, port)
        return value

    @field_validator("host_index")
    @classmethod
    def _among_the_hosts(cls, value: int, info: ValidationInfo) -> int:
        if value >= info.data.get("hosts", value + 1):
            raise ValueError(f"must be less than --hosts, {info.data['hosts']}")
        return value

    @field_validator("services", "allow_unauthenticated")
    @classmethod
    def _known_names(cls, value: str | None, info: ValidationInfo) -> str | None:
        known = SERVICES if info.field_name == "services" else OPEN_DOORS
        if value is not None and not set(value.split(",")) <= set(known):
            raise ValueError(f"must be some of {','.join(known)}")
        return value

    @field_validator(*PATHS)
    @classmethod
    def _expand_home(cls, value: Path | None) -> Path | None:
        return value and value.expanduser()

    @field_validator("chunk_tokens")
    @classmethod
    def _within_a_step(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value and value > info.data.get("step_tokens", value):
            raise ValueError(f"must not exceed --step-tokens, {info.data['step_tokens']}")
        return value

    @property
    def emulates_link(self) -> bool:
        return bool(self.rtt_ms or self.jitter_ms or self.bandwidth_mbit)

    @property
    def quotas(self) -> dict[str, int | None]:
        """The sites that a cloud serves, and the tokens of KV for each. Those with None share the rest."""
        return _quotas(self.sites or self.site)

    def allows_unauthenticated(self, door: str) -> bool:
        return door in (self.allow_unauthenticated or "").split(",")

    @property
    def broker_url(self) -> str:
        return self.nats_url or f"nats://127.0.0.1:{self.nats_port}"

    @property
    def client_url(self) -> str:
        """Where a caller of the job API connects. It may hold the key, and only Midspan's own clients read that."""
        return with_parameter(self.broker_url, "api_key", self.api_key) if self.api_key else self.broker_url

    @property
    def http_address(self) -> tuple[str, int]:
        """Where the gateway is reached from its own machine."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.http_host, self.http_host), self.http_port

    @property
    def http_url(self) -> str:
        return f"http://{join_address(*self.http_address)}"

    def as_environment(self) -> dict[str, str]:
        """For a child process. Unlike flags, variables keep a broker's password out of the process list."""
        values = self.model_dump(exclude_none=True) | {"edge_layers": "{},{}".format(*self.edge_layers)}
        return {f"MIDSPAN_{name.upper()}": str(value) for name, value in values.items()}


def read_settings(flags: Mapping[str, Any], file: Path | None = None) -> Settings:
    return checked_settings((_read_toml(file) if file else {}) | EnvSettingsSource(Settings)() | dict(flags))


def misspelt_variables(variables: Iterable[str]) -> dict[str, str]:
    """Those that are no setting but nearly one, each with what it resembles. Other MIDSPAN_ names may be anyone's."""
    known = [*Settings.model_fields, "config"]
    names = {one: one.lower().removeprefix("midspan_") for one in variables if one.upper().startswith("MIDSPAN_")}
    return {
        variable: f"MIDSPAN_{near.upper()}"
        for variable, name in sorted(names.items())
        if name not in known
        for near in difflib.get_close_matches(name, known, 1, cutoff=0.8)
    }


def read_settings_file(file: Path) -> Settings:
    """Another machine's, so this one's variables do not count."""
    return checked_settings(_read_toml(file))


def checked_settings(values: Mapping[str, Any]) -> Settings:
    try:
        Settings.__pydantic_validator__.validate_python(values, self_instance=(settings := Settings.model_construct()))
        return settings
    except ValidationError as error:
        problem = error.errors()[0]
        flag, reason = str(problem["loc"][0]).replace("_", "-"), problem["msg"].removeprefix("Value error, ")
        if flag == "api-key":
            raise MidspanError("--api-key must be printable ASCII, with no spaces") from None
        raise MidspanError(f"--{flag} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}") from None


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        written = tomllib.loads(decode_text(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise MidspanError(f"cannot read the settings in {file}: {error}") from None
    if (version := written.pop("version", 1)) != FILE_VERSION:
        raise MidspanError(f"{file} has version {version!r}, and this Midspan reads version {FILE_VERSION}")
    values = {key.replace("-", "_"): value for key, value in written.items()}
    if len(values) < len(written):
        names = [key.replace("-", "_") for key in written]
        raise MidspanError(f"{file} sets {max(names, key=names.count)!r} twice, with dashes and with underscores")
    for key in values.keys() - Settings.model_fields.keys():
        hint = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(key, Settings.model_fields, 1))
        raise MidspanError(f"{file} has an unknown setting, {key!r}{hint}")
    # So that a folder of settings and certificates works wherever it is copied.
    paths = {name: Path(values[name]).expanduser() for name in PATHS if isinstance(values.get(name), str)}
    return values | {name: file.absolute().parent / path for name, path in paths.items()}
