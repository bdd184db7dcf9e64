"""Which settings act on which command. A flag that cannot act is refused by name.

A settings file and the environment are shared between commands, so they may hold settings for the others.
"""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from midspan.shared.config.access import AccessSettings
from midspan.shared.config.backend import BackendSettings
from midspan.shared.config.broker import BrokerSettings
from midspan.shared.config.cache import CacheSettings
from midspan.shared.config.cloud import CloudSettings
from midspan.shared.config.debugging import DebuggingSettings
from midspan.shared.config.group import Group, flag_of
from midspan.shared.config.http import HttpSettings
from midspan.shared.config.images import ImageSettings
from midspan.shared.config.link import EmulationSettings
from midspan.shared.config.model import ModelSettings
from midspan.shared.config.parallel import ParallelSettings
from midspan.shared.config.premises import LOCAL_EDGE, PremisesSettings
from midspan.shared.config.pseudonyms import PseudonymSettings
from midspan.shared.config.scheduling import SchedulingSettings
from midspan.shared.config.settings import Settings
from midspan.shared.config.sites import SERVICES
from midspan.shared.config.speculation import SpeculationSettings
from midspan.shared.config.tracing import TracingSettings
from midspan.shared.protocol.addresses import names_user
from midspan.shared.protocol.errors import MidspanError

log = logging.getLogger(__name__)


def _names(*groups: type[Group]) -> set[str]:
    return {name for group in groups for name in group.model_fields}


_EVERY = set(Settings.model_fields) - {"url"}
_BACK_END = _names(BackendSettings)
_EMULATED_LINK = _names(EmulationSettings)
_PIPELINE = _names(DebuggingSettings) | {"wire", "wire_compression"}
_ACCESS_LOG = {"access_log", "access_log_mb"}
_HTTP = _names(HttpSettings) | {"jaeger_url"}
_PRIVATE_LAYERS = {"edge_model", "edge_adapter"}
_MODEL = _names(ModelSettings) - _PRIVATE_LAYERS | {"step_tokens"}
_CLOUD_RANKS = {"tp", "pp", "dp", "cp", "ep", "disaggregate"}
_HOSTS = {"hosts", "host_index", "leader"}
_TLS = {"certificates", "link_port", "link_address"}

_PSEUDONYMS = _names(PseudonymSettings)
_FINDING = {"name_model", "always_hide", "never_hide", "hide_public_names"}

_PREMISES = _names(PremisesSettings)
_RETRIEVAL = {"embedding_model", "rerank_model"}
_LOCAL = _PREMISES - _RETRIEVAL

_SERVICE = {"nats_url", "nats_port", "nats_credentials", "drain_timeout"}
_WORKER = {
    *_SERVICE,
    *_MODEL,
    *_BACK_END,
    *_names(CacheSettings) - {"prefix_cache"},
    *("link", "certificates", "link_host", "link_timeout", "allow_unauthenticated"),
    *("site", "shared_memory", "max_running"),
}
_PROCESSES = {
    "gateway": _SERVICE | _names(HttpSettings, AccessSettings, TracingSettings) | {"recovery_timeout"},
    "scheduler": {
        *(_SERVICE | _MODEL | _names(SchedulingSettings, ImageSettings) | _PSEUDONYMS - {"name_model"}),
        *("prefix_cache", "link", "allow_unauthenticated", "site", "otlp_endpoint"),
        *_names(CloudSettings) - {"cloud_address"},
        *("api_key", "keys_file", "served_model_name", *_ACCESS_LOG, *_RETRIEVAL),
        *("local_model", "local_model_name"),
    },
    "encoder": _SERVICE
    | _RETRIEVAL
    | {"name_model", "site", "threads", "model", "revision", "max_images", "pseudonyms"},
    "edge": _WORKER | _names(ModelSettings, SpeculationSettings) | _PIPELINE | _LOCAL | {"edge_tp", "cloud_address"},
    LOCAL_EDGE: {
        *(_SERVICE | _LOCAL | _BACK_END - {"quantize"}),
        *("site", "step_tokens", "max_running", "speculate", "memory_reserve_mb", "cache_dir"),
    },
    "cloud": _WORKER | _names(ParallelSettings) - {"edge_tp"} | _TLS | {"sites"},
    "broker": _names(BrokerSettings, AccessSettings) | {"cache_dir", "site", "cloud_address"},
}
_LAUNCHER = _EMULATED_LINK | {"services"}
_CHOSEN_BY_BENCH = {
    *_names(BrokerSettings, CloudSettings),
    *_HOSTS,
    *("api_key", "services", "http_port", "http_host", "certificates", "link_address", "sites"),
    *("keys_file", "https_certificate", "https_key", "allow_plain_http", "cors_origins", *_ACCESS_LOG),
}

CLIENTS = "generate", "chat", "extract", "preview", "status"
CLIENT_SETTINGS = "url", "allow_plain_http", "nats_url", "nats_port", "api_key"

ACTING: dict[str, set[str]] = {
    **_PROCESSES,
    **{client: set(CLIENT_SETTINGS) for client in CLIENTS},
    "up": _EVERY,
    "init": _EVERY,  # It refuses by itself what it cannot write.
    "doctor": _EVERY,  # It checks what `up` would run.
    "demo": _EVERY - _PREMISES - _HTTP - _ACCESS_LOG - {"api_key", "keys_file"},
    "keys": {"keys_file"},
    "usage": {"access_log", "data_dir", "nats_port", "nats_url"},
    "bench": _EVERY - _PREMISES - _CHOSEN_BY_BENCH - {"served_model_name", "jaeger_url", "job_retention_hours"},
    "audit": _MODEL | _BACK_END | _PRIVATE_LAYERS | _FINDING | {"wire", "pseudonyms", "pseudonym_secret"},
    "plan": {
        *(_MODEL | _BACK_END | _CLOUD_RANKS | _PIPELINE | _EMULATED_LINK),
        *("edge_tp", "kv_cache_tokens", "max_running", "speculate", "draft_model", "link", "max_images"),
    },
}

CLUSTER_WIDE = {
    *(_MODEL | _BACK_END),
    *("link", "site", "speculate", "max_running", "kv_cache_tokens", "cache_dir"),
    *("otlp_endpoint", "allow_unauthenticated", "pseudonyms", "name_model"),
}
"""Scripts give these to every service of a cluster alike. A service that does not read one warns, and starts."""
_SITE_WIDE = {"http_port", "data_dir"}
"""Likewise, scripts give these to the `up` of every site."""


def check_flags(command: str, settings: Settings, typed: Collection[str]) -> None:
    """`typed` names the settings that came as flags."""
    acting = ACTING[command]
    tolerated = CLUSTER_WIDE if command in (*SERVICES, LOCAL_EDGE) else set()
    subject = f"`midspan {command}`"
    if command == "up":
        started = _started_by_up(settings)
        acting = _read_by(started) | _LAUNCHER | {"unsplit"}
        tolerated = CLUSTER_WIDE | _SITE_WIDE
        subject = f"this `midspan up`, which starts only the {' and the '.join(started)}"

    for name, reason in _overridden(command, settings):
        if name not in ACTING[command] or getattr(settings, name) == Settings.model_fields[name].default:
            continue
        if name in typed:
            raise MidspanError(f"{flag_of(name)} has no effect {reason}")
        if command not in _PROCESSES:  # Those get every setting from `up`, which has said it once.
            log.warning("the setting %s has no effect %s", name, reason)

    # Refusals come first, so that no warning is printed before an error.
    for name in sorted(set(typed) - acting, key=lambda name: (name in tolerated, name)):
        complaint = f"{flag_of(name)} has no effect on {subject}; it is for {_readers(name)}"
        if name not in tolerated:
            raise MidspanError(complaint)
        log.warning("%s", complaint)


def _read_by(processes: Collection[str]) -> set[str]:
    return {name for process in processes for name in _PROCESSES[process]}


def _readers(setting: str) -> str:
    if setting == "url":
        return "the clients, such as `midspan chat`"
    readers = [f"the {process}" for process, names in _PROCESSES.items() if setting in names and process != LOCAL_EDGE]
    return " and ".join(readers) or "a local cluster, such as `midspan up` starts"


def _started_by_up(settings: Settings) -> list[str]:
    if settings.host_index:
        return ["cloud"]
    started = settings.services_to_start
    if settings.nats_config or not settings.nats_url:
        started.append("broker")
    return started


def _overridden(command: str, settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields each setting that another one leaves without effect, with the end of a sentence that says why."""
    if command == "init":  # The deployment's own files may hold the rest.
        return
    if command in CLIENTS and settings.url:
        for name in ("nats_url", "nats_port"):
            yield name, "beside --url or MIDSPAN_URL, which names a gateway"
    if settings.unsplit:
        of_the_link = {*_TLS, "link", "link_host", "link_timeout", "wire", "cloud_slices", "edge_layers"}
        for name in sorted({*of_the_link, *_HOSTS, "sites", "wire_compression"}):
            yield name, "with --unsplit, which has no cloud and no link"
        for name in sorted(_CLOUD_RANKS):
            yield name, "here: --unsplit has no cloud to divide among ranks; the edge has --edge-tp"
        if command == "plan":
            for name in sorted(_EMULATED_LINK):
                yield name, "with --unsplit, which has no link"
    elif settings.link != "tls":
        for name in sorted({*_TLS, "cloud_address"}):
            yield name, "without --link tls"
    if settings.unsplit or (command in ("up", "demo") and {"cloud", "edge"} <= set(settings.services_to_start)):
        for name in sorted(_names(CloudSettings)):
            yield name, "without a cloud on another machine"
    decides_alone = command in ("up", "demo", "bench", "doctor") and "edge" in settings.services_to_start
    if (settings.pseudonyms == "off" and command not in ("encoder", "audit")) or (
        decides_alone and not settings.uses_pseudonyms
    ):
        for name in sorted(_FINDING | {"allow_opt_out", "allow_images"}):
            yield name, "while pseudonyms are off; give --pseudonyms on"
    if settings.speculate not in ("auto", "draft") and settings.named_draft:
        yield "draft_model", f"with --speculate {settings.speculate}"
    if settings.speculate != "auto" or settings.draft_model or settings.unsplit:
        yield "expected_rtt_ms", "without a default draft to choose: a split, --speculate auto and no --draft-model"
    if command == "plan" and settings.speculate == "ngram":
        yield "speculate", "on a forecast, which does not count n-gram lookup"
    if not settings.kv_spill_tokens:
        yield "kv_spill_dir", "without --kv-spill-tokens"
    if not settings.overlap:
        for name in ("prefill_batches", "decode_batches"):
            if getattr(settings, name) != 1:
                yield name, "with --no-overlap, which keeps one step in flight"
    if command == "scheduler" and not settings.keys_file:
        yield "api_key", "on a scheduler without --keys-file"
    if not settings.local_model:
        for name in sorted(_LOCAL):
            yield name, "without --local-model"
    if settings.https_certificate and command not in CLIENTS:
        yield "allow_plain_http", "beside --https-certificate"
    if not settings.access_log_mb and command != "usage":
        yield "access_log", "with --access-log-mb 0"
    if not settings.access_log and command in _PROCESSES:
        yield "access_log_mb", "without --access-log"
    if settings.hosts == 1:
        yield "leader", "without --hosts"
    if settings.nats_url:
        yield "nats_port", "beside --nats-url, which has a port of its own"
    if command in SERVICES and settings.nats_url and names_user(settings.nats_url):
        yield "nats_credentials", "beside a --nats-url that names a user"
    if command in ("up", "demo") and settings.nats_url and not settings.nats_config:
        yield "data_dir", "with --nats-url, whose broker stores the jobs"
    if command == "cloud" and settings.sites and settings.site not in settings.quotas:
        yield "site", "beside --sites, which does not name it"
    if settings.model and Path(settings.model).expanduser().is_dir():
        yield "revision", f"on the folder {settings.model}; it is for a model from the hub"
    elif settings.model and Path(settings.model).expanduser().is_file():
        yield "revision", f"on the file {settings.model}; it is for a model from the hub"
