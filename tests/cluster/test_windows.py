"""A model with sliding windows on a real cluster, whose cache is far too small for its full KV."""

import pytest
import torch
from checkpoints import save_noisy_copy, save_tiny
from processes import cluster, eventually, generate_together
from transformers import AutoModelForCausalLM

from midspan import Client

pytestmark = pytest.mark.slow

NEW_TOKENS = 100
PROMPTS = [list(range(100, 700)), list(range(900, 1230)), [7, 8, 9]]


def test_prompts_longer_than_the_cache_get_the_tokens_of_transformers(tmp_path):
    folder = save_tiny(tmp_path / "mistral", family="mistral", sliding_window=70)
    model = AutoModelForCausalLM.from_pretrained(folder)
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    expected = [model.generate(torch.tensor([one]), **lengths)[0, -NEW_TOKENS:].tolist() for one in PROMPTS]
    requests = [{"prompt_token_ids": one, "max_tokens": NEW_TOKENS, "temperature": 0} for one in PROMPTS]
    settings = {"kv_cache_tokens": 320, "speculate": "draft", "draft_model": save_noisy_copy(folder, tmp_path)}
    with cluster(folder, dtype="float32", rtt_ms=4, **settings) as running:
        replies = generate_together(running.settings.broker_url, requests)
        with Client(running.settings.broker_url) as client:
            client.generate(**requests[0] | {"max_tokens": 1})
            again = client.generate(**requests[0], n=2)
            eventually(lambda: client.status()["kv_free_tokens"] == 320, 10)
            assert client.status()["max_sequence_tokens"] == model.config.max_position_embeddings
    assert [reply.choices[0].token_ids for reply in replies] == expected
    assert [choice.token_ids for choice in again.choices] == [expected[0]] * 2
    assert again.usage.cached_tokens == 576
    assert all(reply.stats.accepted_tokens >= 5 for reply in replies)
