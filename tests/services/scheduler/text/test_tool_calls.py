import json
import re

import pytest
from growth import growth
from hypothesis import given, settings
from hypothesis import strategies as st
from templates import deepseek

from midspan.services.scheduler.text.formats.registry import tool_formats, tool_markers
from midspan.services.scheduler.text.output.tool_calls import ToolCallFilter
from midspan.shared.protocol.events import Text, ToolCall

KINDS = {
    "text": {"type": "string"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "pick": {"enum": ["1"]},
}
NAMES = {"add": {"properties": KINDS}, "now": None, "function": None}
ADD = '{"name": "add", "arguments": {"a": 1}}'


def read(pieces, **options):
    parser = ToolCallFilter(tool_formats(), NAMES, **options)
    events = [event for piece in pieces for event in parser.push(Text(piece))] + parser.flush()
    text = "".join(event.text for event in events if isinstance(event, Text))
    calls = []
    for event in events:
        if isinstance(event, ToolCall):
            if event.name:
                calls.append((event.name, ""))
            assert event.index == len(calls) - 1
            name, arguments = calls[-1]
            calls[-1] = (name, arguments + event.text)
    return text, calls


@pytest.mark.parametrize(
    ("answer", "text", "calls"),
    [
        (f"Let me see.\n<tool_call>\n{ADD}\n</tool_call>\n", "Let me see.", [("add", '{"a": 1}')]),
        (f"<tool_call>[{ADD}, {ADD}]</tool_call>", "", [("add", '{"a": 1}')] * 2),
        (f"<tool_call>{ADD}</tool_call>\n<tool_call>{ADD}</tool_call> Done.", "Done.", [("add", '{"a": 1}')] * 2),
        (' {"name": "add", "parameters": {"a": "}"}}', "", [("add", '{"a": "}"}')]),
        ('<tool_call>{"arguments": {"a":"ü"}, "name": "add"}', "", [("add", '{"a": "ü"}')]),
        ('<tool_call>{"name": "now"}</tool_call>', "", [("now", "{}")]),
        ('<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}', "", [("add", '{"a": 1}')]),
        (f"<tool_call>{ADD[:-1]}</tool_call>Hm", "Hm", [("add", '{"a": 1}')]),
        (f"<<tool_call>{ADD[:-4]}", "<", [("add", '{"a":')]),
        (f"<tool_call>{ADD}</tool_c", "", [("add", '{"a": 1}')]),
        ('<|python_tag|>{"type": "function", "name": "add", "parameters": {"a"', "", [("add", '{"a"')]),
        ('<function=add>{"a": 1}</function>', "", [("add", '{"a": 1}')]),
        (f"[TOOL_CALLS] [{ADD}] Done.", "Done.", [("add", '{"a": 1}')]),
        ("[TOOL_CALLS]nod[ARGS]{}[TOOL_CALLS]now{}", "[TOOL_CALLS]nod[ARGS]{}", [("now", "{}")]),
        ("<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2", "", [("add", '{"a": 1')]),
        ("<function=add>\n<parameter=a>\n1\n<parameter=b>\n2\n</function>", "", [("add", '{"a": 1, "b": 2}')]),
        ("<tool_call>now</tool_call>", "", [("now", "{}")]),
        (
            "<tool_call>add<arg_key>text</arg_key><arg_value> 1\n</arg_value></tool_call>",
            "",
            [("add", '{"text": " 1\\n"}')],
        ),
        ("<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1", "", [("add", "{")]),
        ("<invoke name=add><parameter name='text'>1</parameter></invoke>", "", [("add", '{"text": "1"}')]),
        ("<|tool_call>call:add{a b: None,c:[x,-1.5]}<tool_call|>", "", [("add", '{"a b": null, "c": ["x", -1.5]}')]),
        ('<|tool_call>call:add{a:1,b:<|"|>Cut', "", [("add", '{"a": 1, "b": ')]),
        (
            "[add(from='a)', b=[true, None],), now(),] Done.",
            "Done.",
            [("add", '{"from": "a)", "b": [true, null]}'), ("now", "{}")],
        ),
        ("[now(), add(1)]", ", add(1)]", [("now", "{}")]),
        (f"<|python_start|><|python_end|>{ADD}", "", [("add", '{"a": 1}')]),
    ],
)
def test_each_form_of_call_is_found(answer, text, calls):
    assert read([answer]) == read(answer) == (text, calls)


@pytest.mark.parametrize(
    "answer",
    [
        "a < b <tool_cal",
        f"An example: {ADD}",
        '{"answer": 42} and more',
        '<tool_call>{"name": "remove", "arguments": {}}</tool_call>',
        '<tool_call>{"name": ["add"]}',
        "<tool_call>{broken}</tool_call>",
        "<tool_call> none </tool_call>  ",
        '{"arguments": {"a": "\\ud800"}, "name": "add"}',
        "<|python_tag|>print(add(1))",
        "[TOOL_CALLS] is how add is called",
        "[TOOL_CALLS]add[ARGS]",
        "Write [add(a=1)]",
        "[add(a=b)]",
        "[add(a=print(1))]",
        "[add(a={1})]",
        "[add(a=1e999)]",
        "[add(a=1",
        f"[{ADD}]",
        "<tool_call>add is a tool",
        "<|tool_call>call:remove{}<tool_call|>",
        "<|channel|>commentary<|message|>{}",
        "<|tool_call_begin|>functions.remove:0<|tool_call_argument_begin|>{}<|tool_call_end|>",
        "<tool_call>\n<function=remove>\n</function>\n</tool_call>",
        deepseek("<|tool_calls_begin|><|tool_call_begin|>remove<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"),
    ],
)
def test_what_is_no_call_stays_text(answer):
    assert read([answer]) == read(answer) == (answer, [])


def test_without_parallel_calls_only_the_first_is_kept():
    assert read([f'<tool_call>[{ADD}, {{"name": "now", "arguments": {{}}}}]'], parallel=False) == (
        "",
        [("add", '{"a": 1}')],
    )


values = st.recursive(
    st.integers() | st.text('{}"\\<é \n') | st.just("</tool_call>"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a}"'), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.text("ab"), values, max_size=3), st.sampled_from([None, 1]))
def test_any_arguments_come_through_unchanged(arguments, indent):
    text, ((name, written),) = read(
        f"<tool_call>{json.dumps({'name': 'add', 'arguments': arguments}, indent=indent)}</tool_call>"
    )
    assert (text, name, json.loads(written)) == ("", "add", arguments)


def in_gemmas_syntax(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, list):
        return "[" + ",".join(map(in_gemmas_syntax, value)) + "]"
    if isinstance(value, dict):
        # A key is bare if it can be.
        keys = [key if key.isalpha() else in_gemmas_syntax(key) for key in value]
        return "{" + ",".join(map("{}:{}".format, keys, map(in_gemmas_syntax, value.values()))) + "}"
    return str(value)


def written_as(call, name, arguments):
    def each(form, write=json.dumps):
        return "".join(form.format(key, write(value)) for key, value in arguments.items())

    parts = {
        "NAME": name,
        "JSON": json.dumps(arguments),
        "XML": each("<parameter={}>\n{}\n</parameter>\n"),
        "PAIRS": each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"),
        "TAGS": each('<parameter name="{}">{}</parameter>\n'),
        "KEYWORDS": each("{}={!r}, ", write=lambda value: value),
        "GEMMA": in_gemmas_syntax(arguments),
    }
    return re.sub("|".join(parts), lambda found: parts[found[0]], call)


# What comes first, a call, what stands between two, and what comes last.
FORMS = {
    "qwen": ("", '<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>', "\n", ""),
    "qwen3-coder": ("", "<tool_call>\n<function=NAME>\nXML</function>\n</tool_call>", "\n", ""),
    "llama": ("<|python_tag|>", '{"name": "NAME", "parameters": JSON}', "; ", ""),
    "mistral-list": ("[TOOL_CALLS][", '{"name": "NAME", "arguments": JSON, "id": "a1b2c3d4e"}', ", ", "]"),
    "mistral-id": ("", "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]JSON", "", ""),
    "mistral": ("", "[TOOL_CALLS]NAME[ARGS]JSON", "", ""),
    "granite": ("<|tool_call|>[", '{"name": "NAME", "arguments": JSON}', ", ", "]"),
    "phi": ("<|tool_call|>[", '{"name": "NAME", "arguments": JSON}', ",", "]<|/tool_call|>"),
    "glm": ("", "<tool_call>NAME\nPAIRS</tool_call>", "\n", ""),
    "minimax": ("<minimax:tool_call>\n", '<invoke name="NAME">\nTAGS</invoke>\n', "", "</minimax:tool_call>"),
    "gemma": ("", "<|tool_call>call:NAMEGEMMA<tool_call|>", "", ""),
    "harmony": ("", "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>JSON", "", ""),
    "llama4": ("<|python_start|>[", "NAME(KEYWORDS)", ", ", "]<|python_end|>"),
    "kimi": (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:7<|tool_call_argument_begin|>JSON<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "deepseek-v3": (
        "<|tool_calls_begin|>",
        "<|tool_call_begin|>function<|tool_sep|>NAME\n```json\nJSON\n```<|tool_call_end|>",
        "\n",
        "<|tool_calls_end|>",
    ),
    "deepseek-v3.1": (
        "<|tool_calls_begin|>",
        "<|tool_call_begin|>NAME<|tool_sep|>JSON<|tool_call_end|>",
        "",
        "<|tool_calls_end|>",
    ),
}
made = st.tuples(st.sampled_from(list(NAMES)), st.dictionaries(st.text("ab", min_size=1), values, max_size=2))


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=30)
@given(st.sampled_from(["", "See [1], a < b."]), st.lists(made, min_size=1, max_size=3), st.integers(1, 40))
def test_each_familys_calls_come_through_in_deltas_of_any_size(form, words, calls, size):
    first, call, between, last = map(deepseek if "deepseek" in form else str, FORMS[form])
    each = [written_as(call, name, given) for name, given in calls]
    answer = f"{words}\n{first}{between.join(each)}{last}"
    text, found = read([answer[at : at + size] for at in range(0, len(answer), size)])
    assert (text, [(name, json.loads(written)) for name, written in found]) == (words, calls)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "12", "12"),
        ("text", "\n <b>None</b>\n", "\n <b>None</b>\n"),
        ("maybe", "None", None),
        ("maybe", "true", "true"),
        ("pick", "1", "1"),
        ("other", "True", True),
        ("other", "NaN", "NaN"),
        ("other", "two words", "two words"),
    ],
)
def test_the_schema_gives_a_bare_argument_its_type(key, written, value):
    _, ((_, arguments),) = read(f"<tool_call>\n<function=add>\n<parameter={key}>\n{written}\n</parameter>\n</function>")
    assert json.loads(arguments) == {key: value}


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", " "),
        ("", "a "),
        ("{", "{"),
        ("", '<tool_call>{"'),
        (ADD[:-3], '"x"'),
        ("<function=add><parameter=a>", "<"),
        ("<|tool_call>call:add{", "a:["),
        ("[add(a=", "(''"),
        ("<|channel|>", "a"),
    ],
)
def test_the_time_grows_no_faster_than_the_text(start, repeated):
    assert growth(lambda count: read([start, *[repeated * 8] * count]), 160) < 4


SCRAPS = [
    *tool_markers(),
    ADD,
    ADD[:30],
    "add",
    "function",
    "<function=add>",
    "<parameter=a>",
    "</parameter>",
    "</function>",
    *(
        "<tool_call>add<arg_key>",
        '<invoke name="add">',
        '<parameter name="a">',
        "<|tool_call>call:add{",
        "[add(a=",
        ")",
    ),
    *("<|channel|>commentary to=functions.add", "<|tool_call_begin|>functions.add:0", ":", ","),
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*SCRAPS, "```", *'{}[]"\\< \nx']), max_size=12))
def test_where_deltas_end_changes_nothing_and_no_text_is_lost(pieces):
    text, calls = read(pieces)
    assert (text, calls) == read("".join(pieces)) == read(["".join(pieces)])
    assert calls or text == "".join(pieces)
