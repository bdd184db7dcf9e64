"""Compares answers under a constraint with free answers to the same prompts, and counts jump-forward's steps.

Start `midspan up --speculate off`, then: .venv/bin/python tools/structured_quality.py [NATS_URL [PROMPTS.toml]]
"""

import asyncio
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from midspan import AsyncClient, Reply
from midspan.bench import texts
from midspan.bench.cases import Case

MAX_TOKENS = 96
WANTED_ITEMS = 3
LIST = {
    "type": "object",
    "properties": {"items": {"type": "array", "items": {"type": "string"}}},
    "required": ["items"],
    "additionalProperties": False,
}


class Trial(NamedTuple):
    prompt: dict[str, Any]
    constraint: dict[str, Any]
    right: list[str]
    """An answer scores a point for each of these that it has, up to `max_points`."""
    max_points: int

    def score(self, text: str) -> int:
        return min(self.max_points, sum(bool(re.search(rf"\b{word}", text, re.IGNORECASE)) for word in self.right))


def _chat(question: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}]}


def trials(prompts: dict[str, Any]) -> Iterator[tuple[str, list[Trial]]]:
    tool = {"type": "function", "function": {"name": "save_list", "parameters": LIST}}
    for name, constraint in (
        ("Lists, under a schema", {"structured_outputs": {"json": LIST}}),
        ("Lists, as `json_object`", {"response_format": {"type": "json_object"}}),
        ("Lists, as a forced call", {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}),
    ):
        lists = [
            Trial(_chat(f"List three {topic} as JSON."), constraint, members.split(), WANTED_ITEMS)
            for topic, members in prompts["lists"].items()
        ]
        yield name, lists

    bare = {"structured_outputs": {"json": {"type": "array", "items": {"type": "string"}}}}
    arrays = [
        Trial(_chat(f"Name three {topic}."), bare, members.split(), WANTED_ITEMS)
        for topic, members in prompts["lists"].items()
    ]
    yield "Lists, as a bare array, with no word of JSON", arrays

    records = []
    for text, facts in prompts["records"].items():
        # The schema has the properties in the opposite order to the question.
        properties = {name: {"type": ["string", "integer"]} for name in reversed(facts)}
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        question = _chat(f"Extract {', '.join(facts)} from this text, as JSON:\n\n{text}")
        records.append(Trial(question, {"structured_outputs": {"json": schema}}, list(facts.values()), len(facts)))
    yield "Optional properties", records

    choices = [
        Trial({"prompt": text, "max_tokens": 6}, {"structured_outputs": {"choice": sorted(options)}}, options[:1], 1)
        for text, options in prompts["choices"].items()
    ]
    yield "A choice after a plain prompt", choices


async def main(url: str = "nats://127.0.0.1:4222", path: str = str(Path(__file__).with_suffix(".toml"))) -> None:
    async with AsyncClient(url) as client:

        async def answers(requests: list[dict[str, Any]], **more: Any) -> list[Reply]:
            options: Any = {"temperature": 0, "max_tokens": MAX_TOKENS} | more
            return await asyncio.gather(*(client.generate(**options | request) for request in requests))

        print("| Prompts | Most | Free | Constrained | No jump-forward | Constrained, with no point |")
        for name, group in trials(tomllib.loads(Path(path).read_text())):
            constrained = [trial.prompt | trial.constraint for trial in group]
            runs = [await answers([trial.prompt for trial in group])]
            runs += [await answers(constrained, jump_forward=jumps) for jumps in (True, False)]
            scores = [[trial.score(reply.text) for trial, reply in zip(group, run, strict=True)] for run in runs]
            max_points = sum(trial.max_points for trial in group)
            print("", name, max_points, *map(sum, scores), scores[1].count(0), "", sep=" | ", flush=True)

        extractions = [
            msgspec.to_builtins(request)
            for request in texts.requests(Case("json", "json", new_tokens=MAX_TOKENS, streams=20, number=0))
        ]
        for jumps in (True, False):
            steps = forced = tokens = 0
            # One at a time, since prompts that share a step are cut into more chunks.
            for request in extractions:
                (reply,) = await answers([request], jump_forward=jumps)
                assert reply.stats and reply.usage
                steps += reply.stats.steps
                forced += reply.stats.forced_tokens
                tokens += reply.usage.completion_tokens
            print(f"The benchmark's `json`, jump_forward={jumps}: {tokens} tokens, {forced} forced, {steps} steps")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
