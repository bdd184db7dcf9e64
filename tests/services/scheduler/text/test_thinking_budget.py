"""The edge closes each family's reasoning at its budget, just where the scheduler's filters then find the answer."""

import asyncio
import json
import math
import random
import shutil
from functools import cache

import msgspec
import pytest
import torch
from checkpoints import dress, edit_json
from templates import family_named

from midspan import MidspanError
from midspan.services.edge.core.sequence import Sequence
from midspan.services.edge.sampling.grammars import Grammars
from midspan.services.edge.sampling.penalties import constrain
from midspan.services.scheduler.jobs.answer import Answer
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.jobs import Request
from midspan.shared.protocol.messages import Admission
from midspan.shared.split.deployment import Deployment

EOS, SIZE = 2, 49_216
FINAL = "<|channel|>final<|message|>"
SCRIPTS = {
    "qwen3": ("\n<think>", "\n</think>", "\n\n{}"),
    "magistral": ("[THINK]", "[/THINK]", "{}"),
    "gemma4": ("<|channel>thought", "<channel|>", "{}"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", FINAL + "{}"),
    "granite3_2": ("Here is my thought process:", "\n\nHere is my response:", "{}"),
    "granite3_3": ("<think>", "</think><response>", "{}</response>"),
}
"""What each family's model writes before its reasoning, after it, and around its answer."""
WORDS = [" rain", " or", " not", " Here", " is", " think", " thought"]


class Model:
    """It writes a script for as long as it is let."""

    def __init__(self, folder):
        deployment = Deployment(Settings(model=str(folder)))
        self.processor = InputProcessor(deployment)
        self.grammars = Grammars(deployment)

    def encode(self, text):
        return self.processor.tokenizer.encode(text, add_special_tokens=False).ids

    def admit(self, **fields):
        chat = {"messages": [{"role": "user", "content": "Rain?"}], "chat_template_kwargs": {"thinking": True}}
        self.request = msgspec.convert(chat | fields, Request)
        self.tokens = self.processor.tokens(self.request)
        first = self.processor.sequence(self.request, self.tokens, 30_000)
        known = len(self.tokens)
        own = {"prompt": known, "grammar": first.grammar, "thinking": first.thinking}
        self.sequence = Sequence(0, Admission(known, first.max_length, [EOS], first.sampling, **own))
        if first.grammar:
            self.sequence.guide = asyncio.run(self.grammars.guide(self.sequence.admission))
        return first.thinking

    def allowed(self, tokens):
        row = torch.zeros(SIZE)
        constrain(row, self.sequence, tokens, len(tokens))
        return row > -math.inf

    def write(self, script, chance):
        """Returns whether it got to the end. It drafts wrong tokens on the way, which must leave no trace."""
        for token in script:
            self.sequence.output.settled = max(self.sequence.output.settled, len(self.tokens) - chance.randrange(3))
            if not self.sequence.guide:
                self.allowed(self.tokens + chance.choices(script, k=3))
            if not self.allowed(self.tokens)[token]:
                return False
            self.tokens = [*self.tokens, token]
        return True

    def write_what_is_forced(self):
        while len(only := self.allowed(self.tokens).nonzero()) == 1:
            self.tokens = [*self.tokens, int(only)]

    def parts(self):
        admission = self.sequence.admission
        output = self.processor.outputs.create(self.request, self.tokens[: admission.prompt], admission.grammar)
        answer = Answer(0, self.request, output, self.processor.spelling)
        for token in self.tokens[admission.prompt :]:
            answer.push(token, None, is_stop_token=False)
        answer.close("stop")
        choice = answer.take()
        return choice.reasoning_content or "", choice.text


@pytest.fixture(scope="module")
def model_of(tiny, tmp_path_factory):
    @cache
    def make(family):
        folder = tmp_path_factory.mktemp("family") / "model"
        shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        dress(folder, *family_named(family))
        edit_json(folder / "config.json", vocab_size=SIZE)
        return Model(folder)

    return make


@pytest.mark.parametrize("family", SCRIPTS)
def test_reasoning_ends_at_its_budget_and_an_answer_is_never_touched(model_of, family):
    model, chance = model_of(family), random.Random(0)
    opening, closing, around = SCRIPTS[family]
    answer = "It will rain, or it will not, as the day goes on."
    for budget in (0, 1, 2, 5, 5, 12, 12, 12):
        words = chance.choices(WORDS, k=chance.choice([budget + 1, 9]) if budget < 12 else 3)
        model.admit(thinking_token_budget=budget)
        # The full stop shares a token with a tag of plain text, and so may the answer.
        if not model.write(model.encode(f"{opening}{''.join(words)}.{closing}{around.format(answer)}"), chance):
            model.write_what_is_forced()
            rest = model.encode(around.format(answer))
            if (family, budget) == ("gptoss", 0):
                del rest[0]  # It was stopped within a header, which it has begun already.
            assert model.write(rest, chance)
        assert model.parts() == ("".join([*words, "."][:budget]), answer)

    model.admit(thinking_token_budget=0)
    assert model.write(model.encode(f"{around.format(answer).lstrip()} {opening[-7:]} and more"), chance)


def test_gpt_oss_cannot_begin_more_reasoning_but_may_call_a_tool(model_of):
    model, chance = model_of("gptoss"), random.Random(0)
    opening, closing, _ = SCRIPTS["gptoss"]
    model.admit(thinking_token_budget=5)
    assert not model.write(model.encode(f"{opening} rain or{closing}{opening} not rain or not"), chance)
    model.write_what_is_forced()
    assert model.parts() == (" rain or\n\n not rain", "")
    assert not model.write(model.encode(opening), chance)
    assert model.write(model.encode("commentary to=functions.look<|message|>{}"), chance)


@pytest.mark.parametrize("family", ["qwen3", "gptoss"])
def test_a_grammar_lets_a_character_end_and_then_holds_the_answer(model_of, family):
    model, chance = model_of(family), random.Random(0)
    opening, _, around = SCRIPTS[family]
    assert len(model.encode("🦆")) > 1
    model.admit(thinking_token_budget=2, structured_outputs={"json": {"type": "integer"}})
    assert not model.write(model.encode(f"{opening} rain🦆 or not"), chance)
    closing = model.sequence.admission.thinking.tags.closing
    assert model.allowed(model.tokens).nonzero().tolist() == [closing[:1]]
    assert model.write(closing + model.encode(around.format(42)), chance)
    thought, text = model.parts()
    assert (thought, json.loads(text)) == (" rain🦆", 42)


@pytest.mark.parametrize(
    ("effort", "fields", "budget"),
    [
        ("low", {}, 1024),
        ("high", {}, 16384),
        ("medium", {"max_tokens": 1000}, 500),
        ("max", {"max_tokens": 1000}, 900),
        ("minimal", {"max_tokens": 1000, "thinking_token_budget": 950}, 950),
        ("minimal", {"max_tokens": 1000, "thinking_token_budget": 1000}, None),
        (["unknown"], {}, None),
    ],
)
def test_an_effort_leaves_room_for_the_answer_and_a_budget_wins(model_of, effort, fields, budget):
    thinking = model_of("qwen3").admit(chat_template_kwargs={"reasoning_effort": effort}, **fields)
    assert (thinking and thinking.tokens) == budget


def test_a_budget_leaves_a_model_that_will_not_reason_alone_and_needs_a_chat(model_of):
    off = {"thinking_token_budget": 1, "chat_template_kwargs": {"thinking": False}}
    assert model_of("llama").admit(thinking_token_budget=1) is None
    assert model_of("qwen3").admit(**off) is model_of("granite3_3").admit(**off) is None
    with pytest.raises(MidspanError, match="thinking_token_budget needs messages"):
        model_of("qwen3").admit(prompt="<think>", messages=None, chat_template_kwargs=None, thinking_token_budget=0)
