"""Streams one answer to the terminal, and says where its time went."""

import sys
from typing import Unpack

from midspan.shared.client import Client
from midspan.shared.jobs import Options, Reply


def print_answer(url: str, prompt: str | None, **options: Unpack[Options]) -> None:
    with Client(url) as client:
        for reply in client.stream(prompt, **options):
            print(reply.text, end="", flush=True)
    print(flush=True)
    print(summary(reply), file=sys.stderr)


def summary(reply: Reply) -> str:
    assert reply.usage and reply.stats
    tokens, stats = reply.usage.completion_tokens, reply.stats
    speed = f"{(tokens - 1) * 1000 / (stats.total_ms - stats.first_token_ms):.1f} tokens/s, " if tokens > 1 else ""
    parts = {"edge": stats.edge_ms, "link": stats.link_ms, "cloud": stats.cloud_ms}
    parts["other"] = max(0.0, stats.total_ms - sum(parts.values()))
    shares = ", ".join(f"{name} {time:.0f} ms ({time / sum(parts.values()):.0%})" for name, time in parts.items())
    return f"\n{tokens} tokens, {speed}first token after {stats.first_token_ms:.0f} ms\ntime: {shares}"
