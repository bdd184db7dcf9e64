"""Each family's template, grammar and markers, with the real grammar engine and the output filters."""

import json
import random
import shutil
from functools import cache

import msgspec
import numpy
import pytest
from checkpoints import dress, edit_json
from llguidance import LLMatcher, LLTokenizer
from templates import TEMPLATES, deepseek
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from midspan import MidspanError
from midspan.services.scheduler.jobs.answer import Answer
from midspan.services.scheduler.text.formats.registry import tool_formats
from midspan.services.scheduler.text.input_processor import InputProcessor
from midspan.services.scheduler.text.output.tool_calls import ToolCallFilter
from midspan.shared.config.settings import Settings
from midspan.shared.protocol.events import Text, read_events, write_events
from midspan.shared.protocol.jobs import Choice, Request
from midspan.shared.split.deployment import Deployment

EOS, SIZE = 2, 288
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
SCHEMAS = {"pick": SCHEMA, "pick_all": SCHEMA}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in SCHEMAS]
QUESTION = [{"role": "user", "content": "Pick."}]


@pytest.fixture(scope="module")
def processor_of(tiny, tmp_path_factory):
    pieces = ["<a>", "<b>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:3])

    @cache
    def make(family):
        folder = tmp_path_factory.mktemp("family") / "model"
        shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        tokenizer.save(str(folder / "tokenizer.json"))
        dress(folder, *TEMPLATES[family])
        edit_json(folder / "config.json", vocab_size=SIZE)
        return InputProcessor(Deployment(Settings(model=str(folder))))

    return make


def request_of(**fields):
    return msgspec.convert({"messages": QUESTION} | fields, Request)


def prompt(input_processor, **fields):
    return input_processor.spelling.text(input_processor.tokens(request_of(**fields)))


def calls_in(text):
    parser = ToolCallFilter(tool_formats(), SCHEMAS)
    choice = Choice(0, "", [], None)
    write_events(choice, parser.push(Text(text)) + parser.flush(), has_tools=True)
    return [
        event.text if isinstance(event, Text) else (event.function.name, json.loads(event.function.arguments))
        for event in read_events(choice)
    ]


def new_answer(input_processor, request, tokens, grammar=None):
    return Answer(0, request, input_processor.outputs.create(request, tokens, grammar), input_processor.spelling)


@cache
def engine_tokenizer(input_processor):
    return LLTokenizer(input_processor.tokenizer.to_str(), SIZE, [EOS])


def walks(input_processor, count, **fields):
    """The thinking and the text of random answers that the request's grammar allows."""
    request, chance = request_of(**fields), random.Random(0)
    tokens = input_processor.tokens(request)
    grammar = input_processor.sequence(request, tokens, 9999).grammar
    start = LLMatcher(engine_tokenizer(input_processor), grammar.source)
    for _ in range(count):
        matcher = start.deep_copy()
        answer = new_answer(input_processor, request, tokens, grammar)
        while not matcher.is_stopped():
            bits = numpy.unpackbits(numpy.frombuffer(matcher.compute_bitmask(), numpy.uint8), bitorder="little")
            allowed = numpy.flatnonzero(bits)
            token = int(allowed[-1] if chance.random() < 0.3 else chance.choice(allowed))  # The markers come last.
            assert matcher.consume_token(token), matcher.get_error()
            answer.push(token, None, is_stop_token=False)
        answer.close("stop")
        choice = answer.take()
        text = choice.text
        yield choice.reasoning_content, json.dumps(json.loads(text)) if text.startswith("{") else text


@pytest.mark.parametrize(
    ("family", "opening", "thinks"),
    [
        ("qwen3", "<tool_call>\n{", True),
        ("qwen3-coder", "<tool_call>\n{", False),
        ("llama", "<|python_tag|>{", False),
        ("mistral-list", "[TOOL_CALLS][{", False),
        ("magistral", "[TOOL_CALLS]pick", True),
        ("deepseek-r1", deepseek("<|tool_calls_begin|><|tool_call_begin|>function"), True),
        ("deepseek-v3.1", deepseek("<|tool_calls_begin|><|tool_call_begin|>pick"), False),
    ],
)
def test_forced_calls_are_in_the_familys_own_form_after_any_thinking(processor_of, family, opening, thinks):
    reasonings, texts = zip(*walks(processor_of(family), 12, tools=TOOLS, tool_choice="required"), strict=True)
    assert any(reasonings) == thinks and all(text.startswith(opening) for text in texts)
    assert all(call in [(name, {"n": n}) for name in SCHEMAS for n in (1, 2)] for t in texts for call in calls_in(t))
    assert {len(calls_in(text)) > 1 for text in texts} == {False, True}


@pytest.mark.parametrize("family", ["qwen3", "magistral", "deepseek-r1"])
@pytest.mark.parametrize(
    ("wanted", "answers"),
    [
        ({"json": SCHEMA}, {'{"n": 1}', '{"n": 2}'}),
        ({"regex": r"\n?a"}, {"a", "\na"}),
        ({"grammar": 'root ::= "<thi" | "b"'}, {"<thi", "b"}),
    ],
)
def test_a_grammar_holds_the_answer_and_leaves_the_thinking_free(processor_of, family, wanted, answers):
    reasonings, texts = zip(*walks(processor_of(family), 12, structured_outputs=wanted), strict=True)
    assert any(reasonings) and set(texts) == answers
    off = walks(processor_of(family), 6, structured_outputs=wanted, chat_template_kwargs={"enable_thinking": False})
    assert all(not reasoning and text in answers for reasoning, text in off)


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.parametrize("arguments", ['{"n": 1}', {"n": 1}])
def test_earlier_calls_reach_the_template_as_it_needs_them(processor_of, family, arguments):
    calls = [{"id": f"call_of_{name}_1", "function": {"name": name, "arguments": arguments}} for name in SCHEMAS]
    results = [{"role": "tool", "content": "Picked", "tool_call_id": call["id"]} for call in calls]
    chat = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    before, *turns, _ = prompt(processor_of(family), messages=chat, tools=TOOLS).split("(assistant)")
    assert '"name": "pick_all"' in before and "".join(turns).count("Picked") == 2
    written = [call for turn in turns for call in calls_in(turn.partition("(tool)")[0])]
    assert written == [(name, {"n": 1}) for name in SCHEMAS]


def test_tools_are_described_in_the_form_that_the_template_writes(processor_of):
    text = prompt(processor_of("deepseek-v3.1"), tools=TOOLS)
    assert deepseek("<|tool_call_begin|>the function's name<|tool_sep|>") in text and "<tool_" not in text


@pytest.mark.parametrize(
    ("family", "variables", "ending"),
    [
        ("qwen3", {"thinking": False}, "</think>"),
        ("qwen3", {"enable_thinking": None}, "(assistant)\n"),
        ("deepseek-v3.1", {"enable_thinking": True}, "\n<think>"),
        ("deepseek-r1", {"enable_thinking": False}, "<think>\n</think>\n\n"),
    ],
)
def test_either_switch_works_on_every_template(processor_of, family, variables, ending):
    assert prompt(processor_of(family), chat_template_kwargs=variables).endswith(ending)


@pytest.mark.parametrize("variables", [{"messages": []}, {"enable_thinking": "no"}])
def test_a_wrong_variable_is_refused_by_name(processor_of, variables):
    with pytest.raises(MidspanError, match=f"chat_template_kwargs.{next(iter(variables))}"):
        prompt(processor_of("qwen3"), chat_template_kwargs=variables)


@pytest.mark.parametrize(("family", "parts"), [("qwen3", ("Hm", "Hi")), ("llama", ("", "<think>Hm</think>Hi"))])
def test_tags_that_are_spelt_out_count_only_if_the_tokenizer_has_them(processor_of, family, parts):
    input_processor, request = processor_of(family), request_of()
    answer = new_answer(input_processor, request, input_processor.tokens(request))
    for character in "<think>Hm</think>Hi":
        answer.push(input_processor.tokenizer.token_to_id(character), None, is_stop_token=False)
    choice = answer.take()
    assert (choice.reasoning_content or "", choice.text) == parts
