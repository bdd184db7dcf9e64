import shutil

import pytest
from checkpoints import SMOL, edit_json
from transformers import AutoTokenizer

from midspan import MidspanError
from midspan.services.scheduler.intake import Intake
from midspan.shared.deployment import Deployment
from midspan.shared.jobs import Message, Request
from midspan.shared.messages import Sampling
from midspan.shared.settings import Settings

CHAT = [("system", "Be {{ brief }}."), ("user", "Grüße <b>\n"), ("assistant", "Hi"), ("user", "And?")]
REQUEST = Request(messages=[Message(*turn) for turn in CHAT])
FANCY = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'system' %}{% continue %}{% endif %}
  {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}"""


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def intake(model):
    return Intake(Deployment(Settings(model=str(model))))


def assert_renders_like_transformers(model):
    chat = [{"role": role, "content": content} for role, content in CHAT]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert intake(model).tokens(REQUEST) == expected


def test_the_real_template_gives_transformers_tokens():
    assert_renders_like_transformers(SMOL)


@pytest.mark.parametrize("place", ["config", "list", "file"])
def test_a_template_is_found_wherever_transformers_puts_it(folder, place):
    if place == "file":
        (folder / "chat_template.jinja").write_text(FANCY)
    else:
        named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": FANCY}]
        edit_json(folder / "tokenizer_config.json", chat_template=FANCY if place == "config" else named)
    assert_renders_like_transformers(folder)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "is broken"),
        (None, "has no chat template"),
    ],
)
def test_a_bad_template_fails_only_the_requests_that_need_it(folder, template, cause):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(MidspanError, match=cause):
        intake(folder).tokens(REQUEST)
    assert intake(folder).tokens(Request(prompt="Hello")) == [19556]


def test_defaults_come_from_the_generation_config(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7], temperature=0.6, top_p=0.9, top_k=20)
    default = intake(folder).sequence(Request(seed=1), [5], 64)
    assert (default.sampling, default.stop_token_ids, default.max_length) == (Sampling(0.6, 20, 0.9, 1), [2, 7], 64)
    own = intake(folder).sequence(
        Request(seed=0, temperature=0, top_k=-1, top_p=1, max_tokens=3, ignore_eos=True), [5], 64
    )
    assert (own.sampling, own.stop_token_ids, own.max_length) == (Sampling(0, 0, 1, 0), [], 4)


def test_a_tokenizers_own_truncation_is_switched_off(folder):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert len(intake(folder).tokens(Request(prompt="one two three four"))) == 4
