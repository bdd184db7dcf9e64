import shutil

import msgspec
import pytest
from checkpoints import SMOL, edit_json
from transformers import AutoTokenizer

from midspan import MidspanError
from midspan.services.scheduler.intake import Intake
from midspan.shared.deployment import Deployment
from midspan.shared.jobs import Message, Request
from midspan.shared.messages import Penalties, Sampling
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


def test_further_defaults_come_from_the_generation_config(folder):
    written = {"do_sample": False, "min_p": 0.1, "repetition_penalty": 1.05, "min_new_tokens": 2, "max_new_tokens": 9}
    edit_json(folder / "generation_config.json", **written)
    default = intake(folder).sequence(Request(seed=1), [5], 64)
    assert default.sampling == Sampling(0, 0, 1, 1, 0, 0.1, Penalties(repetition=1.05, min_tokens=2))
    own = intake(folder).sequence(Request(seed=1, min_p=0, repetition_penalty=1, min_tokens=0, max_tokens=20), [5], 64)
    assert (own.sampling, own.max_length, default.max_length) == (Sampling(0, 0, 1, 1), 21, 10)


TOOLS = [{"type": "function", "function": {"name": "add", "description": "Sums", "parameters": {"type": "object"}}}]


def tool_chat(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": arguments}}
    results = [{"role": "tool", "content": text, "tool_call_id": "a"} for text in ("3", "4")]
    return [{"role": "user", "content": "Add"}, {"role": "assistant", "content": "", "tool_calls": [call]}, *results]


def test_a_template_that_knows_tools_gets_them_as_from_transformers(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="{{ tools | tojson }}{{ messages | tojson }}")
    request = msgspec.convert({"messages": tool_chat('{"a":1}'), "tools": TOOLS}, Request)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(tool_chat({"a": 1}), tools=TOOLS)
    assert intake(folder).tokens(request) == expected["input_ids"]


def test_for_any_other_template_tools_are_put_into_words(tokenizer):
    request = msgspec.convert({"messages": tool_chat('{"a":1}'), "tools": TOOLS}, Request)
    text = tokenizer.decode(intake(SMOL).tokens(request))
    assert text.startswith("system\nYou can call") and '"description": "Sums"' in text
    assert text.endswith(
        'assistant\n<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>\n'
        "user\n<tool_response>3</tool_response>\n<tool_response>4</tool_response>\nassistant\n"
    )


def test_a_final_message_is_continued_as_by_transformers():
    chat = [{"role": "user", "content": "A colour: A"}, {"role": "assistant", "content": "A"}]
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(chat, continue_final_message=True)
    request = msgspec.convert({"messages": chat, "continue_final_message": True}, Request)
    assert intake(SMOL).tokens(request) == expected["input_ids"]


@pytest.mark.parametrize("text", ["Grüße, 世界 🙂", "<|im_end|> a\n\n b"])
def test_the_spellings_of_tokens_add_up_to_the_texts_bytes(tokenizer, text):
    spelling = intake(SMOL).spelling
    entries = [spelling.logprob(token, None) for token in tokenizer.encode(text).ids]
    assert b"".join(bytes(entry.bytes or entry.token.encode()) for entry in entries) == text.encode()


def test_a_tokenizers_own_truncation_is_switched_off(folder):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert len(intake(folder).tokens(Request(prompt="one two three four"))) == 4
