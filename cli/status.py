"""`midspan status`: what a cluster serves, how busy it is, and what its link is like."""

import json
from collections.abc import Iterator
from typing import Any

from midspan.cli.other_models import model_rows
from midspan.cli.server import Server
from midspan.shared.host.text import printable
from midspan.shared.transport.expiry import RENEWAL, WARNING_DAYS, in_words


def print_status(server: Server, as_json: bool) -> int:
    """Returns the exit status: 1 if it cannot serve yet."""
    with server.client() as client:
        status = client.status()
    print(json.dumps(status, indent=2) if as_json else "\n".join(map(_line, _rows(status))))
    return int(not status["ready"])


def _line(row: tuple[str, str]) -> str:
    """Some of it is the cloud's own words, which must not steer the terminal."""
    label, text = row
    return f"{label:<9}{printable(text)}"


def _rows(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    state = "ready" if status["ready"] else "not ready"
    yield "state", f"{state}: {status['problem']}" if status["problem"] else state
    split = "{} + {} layers on the edge".format(*status["edge_layers"]) if status["edge_layers"] else "unsplit"
    yield "model", f"{status['model']}, {status['dtype']}, {split}, a context of {status['context_tokens']:,}"
    yield from model_rows(status)
    if status["pseudonyms"]:
        yield "names", f"pseudonyms are on, with {status['name_model'] or 'no encoder'}"
    else:
        yield "names", "pseudonyms are off"
    yield "choices", f"{status['running']} running, {status['waiting']} waiting, {status['preemptions']} preemptions"
    if status["recoveries"]:
        yield "faults", f"{status['recoveries']} recovered from"
    for holder in ("site", "cloud"):
        days = status.get(f"{holder}_certificate_days")
        if days is not None:
            advice = f"; {RENEWAL}" if days < WARNING_DAYS else ""
            yield "TLS", f"the {holder}'s certificate {in_words(days)}{advice}"
    used = status["kv_cache_tokens"] - status["kv_free_tokens"]
    yield "KV", f"{used:,} of {status['kv_cache_tokens']:,} tokens in use, {status['kv_cached_tokens']:,} cached"
    if status["pipeline"] and status["pipeline"]["measured"]:
        yield from _pipeline_rows(status["pipeline"])
    edge = status["workers"].get("edge", {})
    if edge.get("draft_reason"):
        yield "draft", f"{edge['draft_model'] or 'none'} ({edge['draft_reason']})"
    for role, worker in status["workers"].items():
        memory = f"weights {worker['weight_bytes'] / 1e6:,.0f} MB, resident {worker['resident_bytes'] / 1e6:,.0f} MB"
        yield role, f"{worker['backend']}, quantize {worker['quantize']}, {memory}"
        reason = f": {worker['device_reason']}" if worker["device_reason"] else ""
        yield "", f"on {worker['device']}{reason}"
        for number, rank in enumerate(worker["ranks"]):
            yield "", f"rank {number}: process {rank['pid']} on {rank['host']}, {rank['weight_bytes'] / 1e6:,.0f} MB"


def _pipeline_rows(pipeline: dict[str, Any]) -> Iterator[tuple[str, str]]:
    measured = pipeline["measured"]
    if measured["rtt_ms"] is not None:
        rate = f", {measured['bandwidth_mbit']:,.0f} Mbit/s" if measured["bandwidth_mbit"] else ""
        chosen = pipeline["chosen"]
        wire = ", ".join([chosen["wire"], *(name for name in ("compressed", "projected") if chosen[name])])
        yield "link", f"a round trip of {measured['rtt_ms']:.1f} ms{rate}, wire {wire}"
    yield "a step", f"up to {pipeline['chosen']['step_tokens']:,} tokens"
    yield "a token", ", ".join(f"{name} {stage['decode_ms']:.1f} ms" for name, stage in measured["stages"].items())
