import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from midspan.services.gateway.tool_calls import CallReader

NAMES = {"add", "now"}
ADD = '{"name": "add", "arguments": {"a": 1}}'


def read(pieces, **options):
    reader, text, calls = CallReader(NAMES, **options), "", []
    for index, piece in enumerate([*pieces, ""]):
        for found in reader.read(piece, last=index == len(pieces)):
            if isinstance(found, str):
                text += found
            elif found.name:
                assert found.number == len(calls)
                calls.append((found.name, found.arguments))
            else:
                calls[found.number] = calls[found.number][0], calls[found.number][1] + found.arguments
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


@given(st.lists(st.sampled_from(["<tool_call>", "</tool_call>", ADD, ADD[:30], *'{}[]"\\< \nx']), max_size=12))
def test_where_deltas_end_changes_nothing_and_no_text_is_lost(pieces):
    text, calls = read(pieces)
    assert (text, calls) == read("".join(pieces)) == read(["".join(pieces)])
    assert calls or text == "".join(pieces)
