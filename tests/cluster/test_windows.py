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


def test_a_model_of_gemmas_shape_serves_8192_tokens_from_under_30_percent_of_their_full_kv(tmp_path):
    shape = {"num_hidden_layers": 12, "sliding_window": 512, "sliding_window_pattern": 6, "vocab_size": 49152}
    folder = save_tiny(tmp_path, family="gemma3_text", num_attention_heads=2, num_key_value_heads=1, **shape)
    prompt = torch.randint(100, 9000, (8192 - 4,), generator=torch.Generator().manual_seed(0))
    expected = AutoModelForCausalLM.from_pretrained(folder).generate(prompt[None], max_new_tokens=4, min_new_tokens=4)
    with (
        cluster(folder, dtype="float32", edge_layers="0,0", kv_cache_tokens=2304) as running,
        Client(running.settings.broker_url) as client,
    ):
        reply = client.generate(prompt_token_ids=prompt.tolist(), max_tokens=4, temperature=0)
        status = client.status()
    assert reply.choices[0].token_ids == expected[0, -4:].tolist() and not reply.stats.preemptions
    # The native kernels pad a head of 16 to 32, and keep keys and values in float32.
    full_kv = 8192 * 12 * 2 * 32 * 4
    assert 0.2 * full_kv < status["kv_cache_tokens"] * status["workers"]["cloud"]["kv_bytes_per_token"] < 0.3 * full_kv
