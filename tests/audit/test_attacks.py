"""What the attacks read, and what they are given."""

from pathlib import Path

import pytest
import torch
from checkpoints import SMOL
from transformers import LlamaForCausalLM

from midspan.audit.stage import STEP_ROWS, Stage
from midspan.audit.survey import Survey
from midspan.audit.victim import Victim
from midspan.shared.config.settings import Settings
from midspan.shared.loader.weights import Weights
from midspan.shared.models.decoder import Model
from midspan.shared.runner.backends import open_backend
from midspan.shared.split.deployment import Deployment

LETTER = Path(__file__).with_name("letter.txt").read_text("utf-8")


def audit(model, wires=("full",), budget=256, tokens=40, new_tokens=12, **settings):
    deployment = Deployment(Settings(model=model, threads=1, **settings))
    return list(Survey(deployment, LETTER, tokens, new_tokens, [], wires).run(budget))


def load(model, **settings):
    deployment = Deployment(Settings(model=model, threads=1, **settings))
    return deployment, (
        open_backend(deployment.settings, torch.float32),
        Model(deployment.config, Weights(deployment.checkpoint)),
    )


@pytest.mark.slow
def test_a_real_model_gives_the_letter_away():
    [found] = audit(SMOL, budget=32, tokens=64, new_tokens=4, quantize="int8")
    assert LETTER.startswith(found.recovered) and "4,385,000" in found.recovered
    assert found.prompt_search == 1 and found.prompt_lookup > 0.95 and found.sampled_search >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "wire", "tokens"), [("auto", "int4", 40), ("reference", "full", 4)])
def test_the_search_reads_what_the_table_misses(bytewise, kernels, wire, tokens):
    [found] = audit(bytewise, [wire], edge_layers=(2, 1), kernels=kernels, tokens=tokens, new_tokens=2)
    assert found.prompt_lookup < found.prompt_search == 1 and found.recovered == LETTER[:tokens]


def test_a_light_fine_tune_hides_nothing(bytewise, tmp_path):
    torch.manual_seed(0)
    model = LlamaForCausalLM.from_pretrained(bytewise)
    for weight in model.model.layers[0].parameters():
        weight.data += 0.03 * weight.data.std() * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    [found] = audit(bytewise, edge_model=str(tmp_path))
    assert found.prompt_lookup < found.prompt_search == 1


def test_a_larger_budget_reads_more(bytewise):
    [small], [large] = (audit(bytewise, budget=budget, edge_layers=(3, 0)) for budget in (8, 512))
    assert small.prompt_search < large.prompt_search == 1


def test_the_tail_tells_a_greedy_answer_and_the_head_a_sampled_one(bytewise):
    [found] = audit(bytewise)
    assert found.greedy_tail == found.greedy_search == 1
    assert found.sampled_tail < 0.5 and found.sampled_search >= 11 / 12


def test_the_attacker_reads_the_states_and_not_the_text(bytewise, monkeypatch):
    answer = Victim.answer

    def backwards(self, prompt, *rest):
        return answer(self, torch.cat([prompt[:1], prompt[1:].flip(0)]), *rest)

    monkeypatch.setattr(Victim, "answer", backwards)
    [found] = audit(bytewise)
    assert found.recovered == LETTER[:40][::-1] and found.prompt_search < 0.2


def test_the_attacker_has_neither_the_private_layers_nor_the_tokens(bytewise, save_bytewise, tmp_path):
    unrelated = save_bytewise(tmp_path, seed=1)
    [found] = audit(bytewise, edge_model=unrelated)
    assert max(found.prompt_lookup, found.prompt_search, found.greedy_tail, found.sampled_search) < 0.2


def test_the_victim_answers_as_transformers_does(bytewise):
    deployment, site = load(bytewise)
    victim, prompt = Victim(deployment, site, site, 40), torch.arange(1, 30)
    greedy, sampled = victim.answer(prompt, 8, victim.wires(0))
    with torch.no_grad():
        true = LlamaForCausalLM.from_pretrained(bytewise)(
            torch.cat([prompt, greedy.tokens[:-1]])[None], output_hidden_states=True
        )
    assert greedy.tokens.tolist() == true.logits[0, -8:].argmax(1).tolist() != sampled.tokens.tolist()
    for captured, layer in zip(greedy.capture, (1, 3), strict=True):
        torch.testing.assert_close(captured, true.hidden_states[layer][0], atol=1e-3, rtol=1e-3)


def test_fewer_bits_blur_every_row_that_the_cloud_gets_but_the_first(bytewise):
    deployment, site = load(bytewise)
    victim = Victim(deployment, site, site, 40)
    full, *coded = (victim.answer(torch.arange(30), 1, victim.wires(bits))[0].capture.received for bits in (0, 8, 4))
    eight, four = ((rows - full).norm(dim=1) / full.norm(dim=1) for rows in coded)
    assert eight[0] == four[0] == 0 < eight[1:].min() and eight.max() < four[1:].min() and four.max() < 0.2


def test_trying_a_token_out_is_running_it_there(bytewise):
    _, (backend, model) = load(bytewise)
    count = STEP_ROWS + 40
    head, tokens = Stage(backend, model.head(range(2)), count), torch.arange(count) % 256
    states = head.run(tokens)
    assert not torch.equal(head.try_out(tokens.flip(0), range(count)), states)
    torch.testing.assert_close(head.try_out(tokens, range(count)), states, atol=1e-4, rtol=1e-4)
