"""Streams one answer to the terminal, and says where its time went."""

import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from midspan.cli.server import Server
from midspan.shared.clients.client import Client
from midspan.shared.protocol.jobs import Reply

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
FAINT = "\x1b[2m{}\x1b[0m"


def print_replies(client: Client, prompt: str | None, **options: Any) -> Iterator[Reply]:
    """Prints each reply, and then yields it. Reasoning goes to stderr, so that a pipe gets the answer alone."""
    is_beam_search = (options.get("beam_width") or 1) > 1  # It has no answer to stream until it ends.
    replies = [client.generate(prompt, **options)] if is_beam_search else client.stream(prompt, **options)
    is_reasoning = False
    for reply in replies:
        if reasoning := reply.choices[0].reasoning_content:
            _show(reasoning, sys.stderr, FAINT)
            is_reasoning = True
        if is_reasoning and reply.text:
            _show("\n\n", sys.stderr)
            is_reasoning = False
        _show(reply.text, sys.stdout)
        yield reply


def _show(text: str, stream: TextIO, style: str = "{}") -> None:
    if stream.isatty():  # A terminal would obey a model's control characters.
        text = style.format(_CONTROLS.sub("", text))
    print(text, end="", file=stream, flush=True)


def print_answer(server: Server, prompt: str | None, **options: Any) -> None:
    with server.client() as client:
        for reply in print_replies(client, prompt, **options):
            if reply.finished:
                print(flush=True)
                print(summary(reply), file=sys.stderr)


def summary(reply: Reply) -> str:
    assert reply.usage and reply.stats
    tokens = reply.usage.completion_tokens
    stats = reply.stats
    decoding_ms = stats.total_ms - stats.first_token_ms
    speed = f"{(tokens - 1) * 1000 / decoding_ms:.1f} tokens/s, " if tokens > 1 and decoding_ms > 0 else ""
    parts = {"edge": stats.edge_ms, "link": stats.link_ms, "cloud": stats.cloud_ms, "waiting": stats.waiting_ms}
    shares = ", ".join(f"{name} {time:.0f} ms ({time / stats.total_ms:.0%})" for name, time in parts.items())
    trace = f"\ntrace: {stats.trace_id}" if stats.trace_id else ""
    return f"\n{tokens} tokens, {speed}first token after {stats.first_token_ms:.0f} ms\ntime: {shares}{trace}"
