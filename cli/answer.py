"""Streams one answer to the terminal, and says where its time went."""

import re
import sys
from collections.abc import Iterator
from typing import TextIO, Unpack

from midspan.shared.clients.client import Client
from midspan.shared.protocol.jobs import Options, Reply

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
FAINT = "\x1b[2m{}\x1b[0m"


def printed(client: Client, prompt: str | None, **options: Unpack[Options]) -> Iterator[Reply]:
    """Each reply, once its text is on the screen. Thinking goes to stderr, so that a pipe gets the answer alone."""
    whole, thinking = (options.get("beam_width") or 1) > 1, False
    for reply in [client.generate(prompt, **options)] if whole else client.stream(prompt, **options):
        if thought := reply.choices[0].reasoning_content:
            _show(thought, sys.stderr, FAINT)
            thinking = True
        if thinking and reply.text:
            _show("\n\n", sys.stderr)
            thinking = False
        _show(reply.text, sys.stdout)
        yield reply


def _show(text: str, stream: TextIO, style: str = "{}") -> None:
    """A terminal would obey a model's control characters."""
    print(style.format(_CONTROLS.sub("", text)) if stream.isatty() else text, end="", file=stream, flush=True)


def print_answer(url: str, prompt: str | None, **options: Unpack[Options]) -> None:
    with Client(url) as client:
        for reply in printed(client, prompt, **options):
            if reply.finished:
                print(flush=True)
                print(summary(reply), file=sys.stderr)


def summary(reply: Reply) -> str:
    assert reply.usage and reply.stats
    tokens, stats = reply.usage.completion_tokens, reply.stats
    decoding_ms = stats.total_ms - stats.first_token_ms
    speed = f"{(tokens - 1) * 1000 / decoding_ms:.1f} tokens/s, " if tokens > 1 and decoding_ms > 0 else ""
    parts = {"edge": stats.edge_ms, "link": stats.link_ms, "cloud": stats.cloud_ms, "waiting": stats.waiting_ms}
    shares = ", ".join(f"{name} {time:.0f} ms ({time / stats.total_ms:.0%})" for name, time in parts.items())
    trace = f"\ntrace: {stats.trace_id}" if stats.trace_id else ""
    return f"\n{tokens} tokens, {speed}first token after {stats.first_token_ms:.0f} ms\ntime: {shares}{trace}"
