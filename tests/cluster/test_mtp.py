"""DeepSeek-V3's multi-token-prediction layer as the proposer, against the same layer in transformers."""

import pytest
import torch
from checkpoints import edit_json, save_tiny
from processes import cluster, generate_together, midspan
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

pytestmark = pytest.mark.slow

PROMPTS = [list(range(100, 140)), [7, 8, 9]]
NEW_TOKENS = 40
GREEDY = [{"prompt_token_ids": one, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True} for one in PROMPTS]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """The layer learns the model's two greedy answers by heart. Fed any other way, it would propose nothing right."""
    folder = save_tiny(tmp_path_factory.mktemp("v3"), family="deepseek_v3", num_hidden_layers=3)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa").requires_grad_(False)
    texts = [model.generate(torch.tensor([one]), max_new_tokens=NEW_TOKENS, do_sample=False) for one in PROMPTS]
    states = [model.model(text).last_hidden_state[:, :-2] for text in texts]
    last = model.model.layers[-1]
    layer = MtpLayer(model.config, type(last), type(last.input_layernorm), 2)
    layer.mtp_block.load_state_dict(last.state_dict())
    optimiser = torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(50):
        optimiser.zero_grad()
        for text, state in zip(texts, states, strict=True):
            positions = torch.arange(state.shape[1])[None]
            turns = model.model.rotary_emb(state, positions)
            predicted = layer(model.model.embed_tokens(text[:, 1:-1]), state, turns, None, positions, None)
            scores = model.lm_head(predicted[0, 1 - NEW_TOKENS :])
            torch.nn.functional.cross_entropy(scores, text[0, 1 - NEW_TOKENS :]).backward()
        optimiser.step()
    assert (scores.argmax(1) == text[0, 1 - NEW_TOKENS :]).float().mean() > 0.9

    # transformers names a layer's experts for us by saving it as the model's last.
    last.load_state_dict(layer.mtp_block.state_dict())
    model.save_pretrained(scratch := tmp_path_factory.mktemp("named"))
    named = load_file(scratch / "model.safetensors")
    extra = {name.removeprefix("model.layers.2."): one for name, one in named.items() if ".layers.2." in name}
    extra |= {f"{name}.weight": getattr(layer, name).weight.data for name in ("enorm", "hnorm", "eh_proj")}
    extra["shared_head.norm.weight"] = layer.post_norm.weight.data
    tensors = load_file(folder / "model.safetensors") | {f"model.layers.3.{name}": one for name, one in extra.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return folder, [text[0, -NEW_TOKENS:].tolist() for text in texts]


@pytest.mark.parametrize(
    "settings", [{}, {"kernels": "reference", "step_tokens": 16, "kv_cache_tokens": 128}, {"edge_tp": 2}], ids=str
)
def test_its_draft_tokens_are_accepted_and_change_no_token(taught, settings):
    folder, expected = taught
    with cluster(folder, dtype="float32", speculate="mtp", rtt_ms=20, **settings) as running:
        replies = generate_together(running.settings.broker_url, GREEDY)
    assert [reply.choices[0].token_ids for reply in replies] == expected
    assert all(reply.stats.accepted_tokens >= NEW_TOKENS // 3 for reply in replies)


def test_it_needs_the_last_layer_on_the_edge(taught):
    done = midspan("demo", "--model", taught[0], "--speculate", "mtp", "--edge-layers", "1,0")
    assert done.returncode == 2 and "needs the model's last layer on the edge" in done.stderr
