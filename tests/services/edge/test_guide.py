"""Random walks through a real grammar, with the real tokenizer."""

import json
import random

import jsonschema
import numpy
import pytest
from checkpoints import SMOL
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from midspan.services.edge.guide import GrammarGuide
from midspan.services.edge.sequence import SEAM_TOKENS
from midspan.services.scheduler.call_form import PLAIN
from midspan.services.scheduler.grammar import grammar_of
from midspan.shared.checkpoint import Checkpoint
from midspan.shared.jobs import Request, StructuredOutputs

EOS = 2
FIELDS = st.sampled_from(
    [
        {"type": "string", "maxLength": 6},
        {"type": "integer", "minimum": -50, "maximum": 5000},
        {"enum": ["the harbour", "these", "naïve 🙂", None]},
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    ]
)
PROPERTIES = st.dictionaries(st.text("abe _é", min_size=1, max_size=9), FIELDS, min_size=1, max_size=4)


@pytest.fixture(scope="module")
def vocabulary():
    return LLTokenizer(Checkpoint(SMOL).text("tokenizer.json"), 49152, [EOS])


@settings(max_examples=40)
@given(PROPERTIES, st.integers(0, 99))
def test_every_walk_validates_despite_detours_and_never_respells_what_is_settled(vocabulary, properties, seed):
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    source = grammar_of(Request(structured_outputs=StructuredOutputs(json=schema)), PLAIN, {})
    guide, chance = GrammarGuide(LLMatcher(vocabulary, source), vocabulary, 1), random.Random(seed)

    def draw(tokens):
        bits = numpy.unpackbits(numpy.frombuffer(guide.mask(tokens, len(tokens)), numpy.uint8), bitorder="little")
        return int(chance.choice(bits.nonzero()[0]))

    tokens, settled, seam = [7], 1, False
    while tokens[-1] != EOS:
        guide.jump(tokens, len(tokens), [draw(tokens)], settled, False)  # As a wrong guess does.
        first, new, seam = guide.jump(tokens, len(tokens), [draw(tokens)], settled, seam)
        assert first >= settled and not guide.problem
        tokens[first:] = new
        settled = max(settled, len(tokens) - SEAM_TOKENS)
    jsonschema.validate(json.loads(vocabulary.decode_bytes(tokens[1:-1])), schema)
