"""Walks through real grammars, with the real tokenizer."""

import asyncio
import json
import random
import re

import jsonschema
import msgspec
import numpy
import pytest
from checkpoints import SMOL
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from midspan import MidspanError
from midspan.services.edge.core.guide import MAX_RETOKENIZED_TOKENS
from midspan.services.edge.sampling.grammars import Grammars
from midspan.services.edge.sampling.guide import GrammarGuide
from midspan.services.edge.sampling.vocabulary import load_vocabulary
from midspan.services.scheduler.text.formats.registry import DEFAULT_TOOL_FORMAT
from midspan.services.scheduler.text.grammar.constraint import constraint_of
from midspan.shared.config.settings import Settings
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.protocol.jobs import Request
from midspan.shared.protocol.messages import Admission, Grammar, Sampling
from midspan.shared.split.deployment import Deployment

EOS, SPECIALS, SIZE = 2, 17, 49152
FIELDS = st.sampled_from(
    [
        {"type": "string", "maxLength": 6},
        {"type": "integer", "minimum": -50, "maximum": 5000},
        {"enum": ["the harbour", "these", "naïve 🙂", '<|im_end|>"{', None]},
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
        {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False},
    ]
)
PROPERTIES = st.dictionaries(st.text('abe _é"\\', min_size=1, max_size=9), FIELDS, min_size=1, max_size=4)


@pytest.fixture(scope="module")
def guide_for():
    grammars = Grammars(Deployment(Settings(model=SMOL)))

    def make(markers=None, **fields):
        held = constraint_of(msgspec.convert(fields, Request), DEFAULT_TOOL_FORMAT.layout, markers or {})
        grammar = held.completing(Grammar(held.source, [EOS], jumps=True))
        return asyncio.run(grammars.guide(Admission(1, 999, [EOS], Sampling(0, 0, 1, 0), prompt=1, grammar=grammar)))

    return make


def allowed(guide, tokens):
    bits = numpy.unpackbits(numpy.frombuffer(guide.mask(tokens, len(tokens)), numpy.uint8), bitorder="little")
    return bits.nonzero()[0].tolist()


def walk(guide, draw, jumps=True):
    """The answer's tokens, and how many were drawn."""
    tokens, settled, after_forced, steps = [7], 1, False, 0
    while tokens[-1] != EOS:
        token = draw(tokens, settled)
        first, new = len(tokens), [token]
        if jumps and token != EOS:
            first, new, after_forced = guide.jump(tokens, len(tokens), [token], settled, after_forced)
        assert first >= settled and not guide.problem
        tokens[first:] = new
        settled = max(settled, len(tokens) - MAX_RETOKENIZED_TOKENS)
        steps += 1
    return tokens[1:-1], steps


def object_of(properties, required):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


@settings(max_examples=40, deadline=None)
@given(PROPERTIES, st.integers(0, 99))
def test_every_walk_validates_and_depends_on_its_tokens_alone(guide_for, tokenizer, properties, seed):
    schema = object_of(properties, [*properties][seed % 3 :])
    guide, chance = guide_for(structured_outputs={"json": schema}), random.Random(seed)

    def draw(tokens, settled):
        options = allowed(guide, tokens)
        wrong, token = chance.choice(options), chance.choice(options)
        guide.jump(tokens, len(tokens), [wrong], settled, False)  # As a rejected draft token does.
        resumed = guide_for(structured_outputs={"json": schema})  # As after a preemption.
        jump = tokens, len(tokens), [token], settled, True
        assert resumed.jump(*jump) == guide.jump(*jump)
        return token

    tokens, _ = walk(guide, draw)
    jsonschema.validate(json.loads(tokenizer.decode(tokens)), schema)


@pytest.mark.parametrize(
    ("layout", "most_steps"),
    [({}, 19), ({"separators": (",", ":")}, 21), ({"indent": 2}, 24), ({"indent": 4}, 24), ({"indent": "\t"}, 24)],
)
def test_jump_forward_keeps_the_models_own_layout_and_spelling(guide_for, tokenizer, layout, most_steps):
    value = {"first_name": "Ann", "age_in_years": 7, "home_address": {"post_town": "Hull", "county": "$x"}, "ok": True}
    home = object_of(dict.fromkeys(value["home_address"], {"type": "string"}), [*value["home_address"]])  # noqa: RUF024
    kinds = [{"type": "string"}, {"type": "integer"}, home, {"type": "boolean"}]
    guide = guide_for(structured_outputs={"json": object_of(dict(zip(value, kinds, strict=True)), [*value])})
    wanted = [*tokenizer.encode(json.dumps(value, **layout)).ids, EOS]

    def draw(tokens, _):
        assert tokens[1:] == wanted[: len(tokens) - 1] and wanted[len(tokens) - 1] in allowed(guide, tokens)
        return wanted[len(tokens) - 1]

    tokens, steps = walk(guide, draw)
    assert tokens == wanted[:-1] and steps <= most_steps and len(wanted) > 1.6 * steps


@pytest.mark.parametrize("jumps", [True, False])
@pytest.mark.parametrize("text", ["a<|im_end|>b", "<filename>", "<reponame><|endoftext|> x", "<[2]>", "<|im_end|>é"])
def test_a_literal_that_spells_a_special_token_comes_out_as_text(guide_for, tokenizer, text, jumps):
    quoted = json.dumps(text, ensure_ascii=False)
    tools = [{"type": "function", "function": {"name": text}}]
    for fields, answer in (
        ({"structured_outputs": {"choice": [text]}}, text),
        ({"structured_outputs": {"regex": re.escape(text)}}, text),
        ({"structured_outputs": {"grammar": f"start: {quoted}"}}, text),
        ({"structured_outputs": {"grammar": f"root ::= {quoted}"}}, text),
        ({"structured_outputs": {"json": object_of({text: {"enum": [text]}}, [text])}}, f"{{{quoted}:{quoted}}}"),
        (
            {"tools": tools, "tool_choice": "required", "markers": {text: 6}},
            DEFAULT_TOOL_FORMAT.layout.write([(text, "{}")]),
        ),
    ):
        guide = guide_for(**fields)
        tokens, _ = walk(guide, lambda tokens, _, guide=guide: allowed(guide, tokens)[0], jumps)
        assert min(tokens) >= SPECIALS and "".join(tokenizer.decode(tokens).split()) == "".join(answer.split())


def test_a_literal_survives_a_tokenizer_that_normalises_or_strips(tokenizer):
    described = json.loads(Checkpoint(SMOL).text("tokenizer.json"))
    described["normalizer"] = {"type": "NFC"}
    described["added_tokens"][6] |= {"lstrip": True, "rstrip": True}
    vocabulary = load_vocabulary(json.dumps(described), SIZE, [EOS])
    text = "cafe\N{COMBINING ACUTE ACCENT} \N{ANGSTROM SIGN} <filename> x"
    guide = GrammarGuide(LLMatcher(vocabulary, f"start: {json.dumps(text)}"), vocabulary, 1)
    assert tokenizer.decode(walk(guide, lambda tokens, _: allowed(guide, tokens)[0])[0]) == text


@pytest.mark.parametrize(
    "grammar", ["start: TEXT\nTEXT: ~/a?/", '%llguidance {"allow_invalid_utf8": true}\nstart: /(?s-u:.+)/']
)
def test_free_text_holds_no_special_token(guide_for, grammar):
    guide = guide_for(structured_outputs={"grammar": grammar})
    assert allowed(guide, [7])[0] == SPECIALS and allowed(guide, [7, 500])[:2] == [EOS, SPECIALS]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        *((f"start: {token}", "names a token") for token in ("<filename>", "<[5]>", "<[*]>")),
        ("start: a\na[temperature=0.5]: /a+/", "temperature"),
    ],
)
def test_a_grammar_with_a_part_that_would_be_lost_is_refused(guide_for, grammar, cause):
    with pytest.raises(MidspanError, match=cause):
        guide_for(structured_outputs={"grammar": grammar})
