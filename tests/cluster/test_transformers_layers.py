"""A decoder that has no family of ours, on a real cluster."""

import shutil

import pytest
import torch
from checkpoints import SMOL
from processes import cluster, generate_together
from transformers import GPT2Config, GPT2LMHeadModel

from midspan import Client
from midspan.shared.loader.checkpoint import Checkpoint

pytestmark = pytest.mark.slow

PROMPTS = [[5, 6, 7, 8] * 20, [900, 30, 41]]


def test_it_gives_the_tokens_of_transformers_and_status_names_the_path(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 49152, "n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 92}
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.5, bos_token_id=1, eos_token_id=2)).eval()
    model.save_pretrained(tmp_path)
    shutil.copy(Checkpoint(SMOL).file("tokenizer.json"), tmp_path)
    expected = [model.generate(torch.tensor([one]), max_new_tokens=12)[0, len(one) :].tolist() for one in PROMPTS]
    requests = [{"prompt_token_ids": one, "max_tokens": 12, "temperature": 0} for one in PROMPTS]
    with cluster(tmp_path, dtype="float32", step_tokens=32) as running:
        replies = generate_together(running.settings.broker_url, requests)
        with Client(running.settings.broker_url) as client:
            workers = client.status()["workers"]
    assert [reply.choices[0].token_ids for reply in replies] == expected
    assert all("transformers" in workers[role]["backend"] for role in ("edge", "cloud"))
