import json
import shutil

import msgspec
import pytest
from checkpoints import SMOL, edit_json
from transformers import AutoTokenizer

from midspan import MidspanError
from midspan.services.scheduler.jobs.answer import Answer
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.jobs import Message, Request
from midspan.shared.protocol.messages import Penalties, Sampling
from midspan.shared.split.deployment import Deployment

CHAT = [("system", "Be {{ brief }}."), ("user", "Grüße <b>\n"), ("assistant", "Hi"), ("user", "And?")]
REQUEST = Request(messages=[Message(*turn) for turn in CHAT])
FANCY = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'other' %}{% continue %}{% endif %}
  {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}"""


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def input_processor(model):
    return InputProcessor(Deployment(Settings(model=str(model))))


def assert_renders_like_transformers(model):
    chat = [{"role": role, "content": content} for role, content in CHAT]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert input_processor(model).tokens(REQUEST) == expected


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


def test_a_processors_template_is_taken_where_there_is_no_other(folder):
    expected = input_processor(folder).tokens(REQUEST)
    source = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert input_processor(folder).tokens(REQUEST) == expected


def test_an_empty_template_file_is_not_passed_over(folder):
    (folder / "chat_template.jinja").touch()
    with pytest.raises(MidspanError, match=r"chat template .* is empty"):
        input_processor(folder).tokens(REQUEST)


@pytest.mark.parametrize("bos", ["<|im_start|>", {"__type": "AddedToken", "content": "<|im_start|>"}, None, {}])
def test_a_special_token_is_a_string_or_an_object_in_either_file(folder, bos):
    other = "<|endoftext|>" if bos else {"content": "<|im_start|>"}
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": other, "sep_token": {"content": None}}))
    template = "{{ bos_token }}{{ sep_token }}{{ messages[0].content }}"
    edit_json(folder / "tokenizer_config.json", bos_token=bos, chat_template=template)
    assert input_processor(folder).tokens(Request(messages=[Message("user", "Hello")])) == [1, 19556]


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [([2, 7], None, [2, 7]), (2, [7, 2], [2, 7]), (None, 7, [2, 7]), ([9], 7, [2, 7])],
)
def test_the_end_tokens_are_the_generation_configs_or_else_the_models(folder, config, generation, expected):
    edit_json(folder / "config.json", eos_token_id=config)
    edit_json(folder / "generation_config.json", eos_token_id=generation)
    assert input_processor(folder).sequence(Request(), [5], 64).stop_token_ids == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "is broken"),
        (None, "has no chat template;"),
        ([{"name": "rag", "template": "a"}], "no chat template named default, only rag"),
        ("", "is empty"),
    ],
)
def test_a_bad_template_fails_only_the_requests_that_need_it(folder, template, cause):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(MidspanError, match=cause):
        input_processor(folder).tokens(REQUEST)
    assert input_processor(folder).tokens(Request(prompt="Hello")) == [19556]


def test_defaults_come_from_the_generation_config(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7], temperature=0.6, top_p=0.9, top_k=20)
    default = input_processor(folder).sequence(Request(seed=1), [5], 64)
    assert (default.sampling, default.stop_token_ids, default.max_length) == (Sampling(0.6, 20, 0.9, 1), [2, 7], 64)
    own = input_processor(folder).sequence(
        Request(seed=0, temperature=0, top_k=-1, top_p=1, max_tokens=3, ignore_eos=True), [5], 64
    )
    assert (own.sampling, own.stop_token_ids, own.max_length) == (Sampling(0, 0, 1, 0), [], 4)


def test_further_defaults_come_from_the_generation_config(folder):
    written = {"do_sample": False, "min_p": 0.1, "repetition_penalty": 1.05, "min_new_tokens": 2, "max_new_tokens": 9}
    edit_json(folder / "generation_config.json", **written)
    default = input_processor(folder).sequence(Request(seed=1), [5], 64)
    assert default.sampling == Sampling(0, 0, 1, 1, 0, 0.1, Penalties(repetition=1.05, min_tokens=2))
    own = input_processor(folder).sequence(
        Request(seed=1, min_p=0, repetition_penalty=1, min_tokens=0, max_tokens=20), [5], 64
    )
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
    assert input_processor(folder).tokens(request) == expected["input_ids"]


@pytest.mark.parametrize("place", ["list", "object", "files"])
def test_a_template_named_tool_use_serves_the_requests_with_tools(folder, place):
    named = {"default": FANCY, "tool_use": "{{ tools | tojson }}{{ messages | tojson }}"}
    if place == "files":
        (folder / "chat_template.jinja").write_text(named["default"])
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(named["tool_use"])
    else:
        listed = [{"name": name, "template": source} for name, source in named.items()]
        edit_json(folder / "tokenizer_config.json", chat_template=listed if place == "list" else named)
    theirs, ours = AutoTokenizer.from_pretrained(folder), input_processor(folder)
    request = msgspec.convert({"messages": tool_chat('{"a":1}'), "tools": TOOLS}, Request)
    assert ours.tokens(request) == theirs.apply_chat_template(tool_chat({"a": 1}), tools=TOOLS)["input_ids"]
    assert ours.tokens(REQUEST) == theirs.apply_chat_template(msgspec.to_builtins(REQUEST.messages))["input_ids"]


def test_for_any_other_template_tools_are_put_into_words(tokenizer):
    request = msgspec.convert({"messages": tool_chat('{"a":1}'), "tools": TOOLS}, Request)
    text = tokenizer.decode(input_processor(SMOL).tokens(request))
    assert text.startswith("system\nYou can call") and '"description": "Sums"' in text
    assert text.endswith(
        'assistant\n<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>\n'
        "user\n<tool_response>3</tool_response>\n<tool_response>4</tool_response>\nassistant\n"
    )


def test_a_final_message_is_continued_as_by_transformers():
    chat = [{"role": "user", "content": "A colour: A"}, {"role": "assistant", "content": "A"}]
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(chat, continue_final_message=True)
    request = msgspec.convert({"messages": chat, "continue_final_message": True}, Request)
    assert input_processor(SMOL).tokens(request) == expected["input_ids"]


@pytest.mark.parametrize("text", ["Grüße, 世界 🙂", "<|im_end|> a\n\n b"])
def test_the_spellings_of_tokens_add_up_to_the_texts_bytes(tokenizer, text):
    spelling = input_processor(SMOL).spelling
    entries = [spelling.logprob(token, None) for token in tokenizer.encode(text).ids]
    assert b"".join(bytes(entry.bytes or entry.token.encode()) for entry in entries) == text.encode()


def test_a_tokenizers_own_truncation_is_switched_off(folder):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert len(input_processor(folder).tokens(Request(prompt="one two three four"))) == 4


@pytest.mark.parametrize("named_by", ["config", "template"])
def test_a_turn_ends_with_a_token_that_only_the_tokenizers_config_or_the_template_names(folder, named_by):
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=0)
    other = {"chat_template": None} if named_by == "config" else {"eos_token": "<|endoftext|>"}
    edit_json(folder / "tokenizer_config.json", **other)
    assert input_processor(folder).sequence(Request(), [5], 64).stop_token_ids == [0, 2]


def answer_to(processor, request, text):
    answer = Answer(0, request, processor.outputs.create(request, [5]), processor.spelling)
    for token in processor.tokenizer.encode(text).ids:
        answer.push(token, None, is_stop_token=False)
    answer.close("length")
    choice = answer.take()
    return choice.text, choice.finish_reason, choice.stop_reason


def test_a_turn_ends_with_a_tag_that_the_template_spells_out(folder):
    edit_json(
        folder / "tokenizer_config.json", chat_template="{% for m in messages %}{{ m.content }}<|over|>{% endfor %}"
    )
    assert answer_to(input_processor(folder), REQUEST, "Yes.<|over|>More") == ("Yes.", "stop", None)


@pytest.fixture(scope="module")
def smol():
    return input_processor(SMOL)


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "Yes.\n"),
        (".<|im_end|>\n<|im_start|>us", "Yes"),
        (".\nuser", "Yes"),
        ("<|im_start|>assistant", None),
        ("end", None),
    ],
)
def test_a_stop_string_may_hold_or_span_special_tokens(smol, stop, text):
    expected = (text, "stop", stop) if text else ("Yes.\nuser No.", "length", None)
    assert answer_to(smol, Request(stop=stop), "Yes.<|im_end|>\n<|im_start|>user No.") == expected


@pytest.mark.parametrize("prompt", ["Hello", "<|im_start|>Hello"])
def test_a_prompt_gets_the_bos_that_only_the_tokenizers_config_asks_for(folder, prompt):
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, bos_token="<|im_start|>")
    assert input_processor(folder).tokens(Request(prompt=prompt)) == [1, 19556]
    assert_renders_like_transformers(folder)


def test_a_token_that_only_the_tokenizers_config_lists_is_added(folder):
    listed = {"49152": {"content": "<|turn|>", "special": True}}
    template = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}"
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, chat_template=template)
    edit_json(folder / "config.json", vocab_size=49153)
    assert input_processor(folder).tokens(REQUEST).count(49152) == len(CHAT)
    assert_renders_like_transformers(folder)


def test_the_generation_config_bans_tokens_and_stops_answers_or_is_refused(folder):
    edit_json(
        folder / "generation_config.json", suppress_tokens=[7], bad_words_ids=[[9]], stop_strings="No", num_beams=1
    )
    processor = input_processor(folder)
    assert processor.sequence(Request(), [5], 64).sampling.penalties == Penalties(0, 0, 1, {7: -100, 9: -100})
    assert answer_to(processor, Request(), "Yes.No") == ("Yes.", "stop", None)
    edit_json(folder / "generation_config.json", no_repeat_ngram_size=3)
    with pytest.raises(MidspanError, match="sets no_repeat_ngram_size"):
        input_processor(folder)


def test_a_top_p_of_zero_is_greedy(smol):
    assert smol.sequence(Request(top_p=0, temperature=1, seed=1), [5], 64).sampling == Sampling(0, 0, 1, 1)


def test_each_user_and_salt_has_a_prefix_cache_of_its_own(smol):
    pairs = [(None, None), ("a", None), (None, "a"), ("a", "a"), ("b", None), ("a", "bc"), ("ab", "c")]
    salts = [smol.sequence(Request(user=user, cache_salt=salt), [5], 64).salt for user, salt in pairs * 2]
    assert len(set(salts)) == len(pairs)


def test_an_error_names_the_callers_own_message_though_a_rewrite_added_one(smol):
    form = {"type": "json_schema", "json_schema": {"description": "Prices in cents"}}
    messages = [{"role": "user", "content": "a", "reasoning_content": "b"}]
    request = msgspec.convert({"messages": messages, "response_format": form}, Request)
    with pytest.raises(MidspanError, match=r"messages\[0\]\.reasoning_content"):
        smol.tokens(request)
    assert len(request.messages) == 1


def test_the_description_of_a_schema_reaches_the_model(smol):
    form = {"type": "json_schema", "json_schema": {"name": "a", "description": "Prices in cents"}}
    request = msgspec.convert({"messages": [{"role": "user", "content": "Hi"}], "response_format": form}, Request)
    assert "Prices in cents" in smol.spelling.text(smol.tokens(request))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"length_penalty": 2}, "length_penalty"),
        ({"beam_width": 2, "top_p": 0.5}, "top_p"),
        ({"logprobs": 2, "top_logprobs": 3}, "top_logprobs"),
        ({"chat_template_kwargs": {"documents": ["a"]}}, "chat_template_kwargs.documents"),
        ({"chat_template_kwargs": {"thinking": True, "enable_thinking": False}}, "one switch"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "`schema`"),
        ({"response_format": {"type": "text", "json_schema": {}}}, "json_schema"),
        ({"tools": [{"type": "function", "function": {"name": "a", "input_schema": {}}}]}, "input_schema"),
        ({"messages": [{"role": "user", "content": "a", "reasoning_content": "b"}]}, "reasoning_content"),
        ({"messages": tool_chat("{}")[:2], "continue_final_message": True}, "continue_final_message"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused_by_name(smol, fields, name):
    with pytest.raises((MidspanError, msgspec.ValidationError), match=name):
        request = msgspec.convert({"messages": [{"role": "user", "content": "Hi"}]} | fields, Request)
        smol.sequence(request, smol.tokens(request), 64)
