"""Reading more never changes an answer, and a forced token's readings are the model's own."""

import pytest
import torch
from processes import cluster, generate_together
from transformers import LlamaForCausalLM

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"the_title": {"type": "string", "maxLength": 6}, "kind": {"enum": ["novel", "these poems"]}},
    "required": ["the_title", "kind"],
    "additionalProperties": False,
}
GRAMMARS = [
    {"json": SCHEMA},
    {"regex": "[tw][ho]e capital of [a-z]{3}( very){12} [a-z]{2}ing, and so it ends"},
    {"choice": ["all of this is forced"]},
]
READINGS = [
    {"logprobs": 2},
    {"prompt_logprobs": 0},
    {"include": ["hidden_states", "perplexity", "cumulative_logprob"]},
    {"include": ["logits"]},
]
PROMPT = list(range(1000, 1030))
REQUESTS = [
    {"prompt_token_ids": PROMPT, "structured_outputs": grammar, "seed": seed, "max_tokens": max_tokens}
    for grammar in GRAMMARS
    for seed, max_tokens in [(0, 60), (1, 60), (2, 11)]
]


@pytest.fixture(scope="module")
def url(tiny):
    # The cache is too small for all, so sequences are preempted between a token and its reading.
    with cluster(tiny, dtype="float32", speculate="ngram", step_tokens=8, kv_cache_tokens=224) as running:
        yield running.settings.broker_url


@pytest.mark.parametrize("reading", READINGS, ids=str)
def test_a_seeded_answer_under_a_grammar_is_the_same_whatever_is_read(url, reading):
    plain = generate_together(url, REQUESTS)
    read = generate_together(url, [request | reading for request in REQUESTS])
    for one, other in zip(plain, read, strict=True):
        assert one.choices[0].token_ids == other.choices[0].token_ids
        assert one.choices[0].finish_reason == other.choices[0].finish_reason
        assert one.stats.forced_tokens == other.stats.forced_tokens > 0


def test_forced_and_respelt_tokens_have_the_logprobs_of_transformers(url, tiny):
    model = LlamaForCausalLM.from_pretrained(tiny)
    for reply in generate_together(url, [request | {"logprobs": 0, "prompt_logprobs": 0} for request in REQUESTS]):
        tokens = PROMPT + reply.choices[0].token_ids
        with torch.no_grad():
            logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(1)
        ours = [entry.logprob for entry in reply.prompt_logprobs[1:] + reply.choices[0].logprobs]
        assert ours == pytest.approx(logprobs[range(len(tokens) - 1), tokens[1:]].tolist(), abs=1e-3)
