"""The output filters together, and the events on their way to a client."""

import itertools

import msgspec
from hypothesis import example, given, settings
from hypothesis import strategies as st

from midspan.services.scheduler.text.formats import registry, tool_calls
from midspan.services.scheduler.text.formats.reasoning.think import THINK
from midspan.services.scheduler.text.output.filter import flush_through, push_through
from midspan.services.scheduler.text.output.reasoning import ReasoningFilter
from midspan.services.scheduler.text.output.stops import StopFilter
from midspan.services.scheduler.text.output.tool_calls import ToolCallFilter
from midspan.shared.protocol.events import Reasoning, Text, read_events, write_events
from midspan.shared.protocol.jobs import Choice, ParsedToolCall

CALL = '{"name": "add", "arguments": {"a": "é"}}'
SCRAPS = [
    *registry.tool_markers(),
    *(THINK.open, THINK.close, "\n\n", "```", "add", "function", "STOP", "ST", CALL, CALL[:30]),
    *("<function=add>", "<parameter=a>", "</parameter>", "</function>", f"<tool_call>{CALL}</tool_call>"),
    *'{}[]"\\< \nx🙂',
]
answers = st.lists(st.sampled_from(SCRAPS), max_size=14).map("".join)


def deltas(pieces, phase="undecided", stops=(), formats=None):
    """The choices that a stream would carry, through JSON."""
    calls = ToolCallFilter(formats or registry.tool_formats(), {"add": None})
    filters = [ReasoningFilter(THINK, phase), StopFilter(stops), calls]
    choices = []
    for events in [*(push_through(filters, Text(piece)) for piece in pieces), flush_through(filters)]:
        choice = Choice(0, "", [], None)
        write_events(choice, events, has_tools=True)
        choices.append(msgspec.json.decode(msgspec.json.encode(choice), type=Choice))
    return choices


def joined(choices):
    """The text as written, and each run of one kind of event: reasoning, text, or one call."""

    def kind(event):
        return event.index if isinstance(event, ParsedToolCall) else type(event)

    runs = []
    for key, run in itertools.groupby((event for choice in choices for event in read_events(choice)), kind):
        first, *rest = run
        if isinstance(first, ParsedToolCall):
            assert first.id and not any(piece.id or piece.function.name for piece in rest)
            runs.append((first.function.name, "".join(piece.function.arguments for piece in [first, *rest])))
        else:
            runs.append((key, "".join(event.text for event in [first, *rest])))
    return "".join(choice.text for choice in choices), runs


@settings(max_examples=400)
@given(
    answers,
    st.sets(st.integers(0, 200), max_size=12),
    st.sampled_from(["undecided", "reasoning", "answer"]),
    st.lists(st.sampled_from(["STOP", "TO", "x\n", '"a"', "</tool_call>x"]), max_size=2),
)
@example(f"<think>STOP</think>\n\nx <tool_call>{CALL}</tool_call> STOP x", {3, 14, 26, 60}, "undecided", ["STOP"])
def test_any_cutting_of_an_answer_gives_the_same_events(answer, cuts, phase, stops):
    pieces = [answer[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), None])]
    whole = joined(deltas([answer], phase, stops))
    assert joined(deltas(pieces, phase, stops)) == whole
    assert joined(deltas(list(answer), phase, stops)) == whole


def test_events_keep_their_order_and_stops_and_calls_count_only_in_the_answer():
    call = f"<tool_call>{CALL}</tool_call>"
    text, runs = joined(deltas([f"<think>STOP {call}</think>\n\n🙂 {call}And {call} so STOP {call}"], stops=["STOP"]))
    add = ("add", '{"a": "é"}')
    assert runs == [(Reasoning, f"STOP {call}"), (Text, "🙂"), add, (Text, "And"), add, (Text, "so ")]
    assert text == f"🙂 {call}And {call} so "


NEW_FORMAT = """
from midspan.services.scheduler.text.formats.call_layout import NAME, CallLayout
from midspan.services.scheduler.text.formats.tool_format import PROBE_TOOL, ToolFormat


def parse(reader):
    name = yield from reader.take_name()
    return (yield from reader.read_arguments_of(name))


layout = CallLayout("@@" + NAME, "@end")
FORMATS = [ToolFormat("at", "@@" + PROBE_TOOL, layout, ("@@",), parsers={"@@": parse}, closers=("@end",))]
"""


def test_a_new_format_is_one_new_file(tmp_path, monkeypatch):
    (tmp_path / "at_signs.py").write_text(NEW_FORMAT)
    monkeypatch.setattr(tool_calls, "__path__", [*tool_calls.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "tool_formats", registry.tool_formats.__wrapped__)
    found = registry.tool_format_of('(assistant)@@probe_tool{"probe_key": "probe_value"}@end')
    answer = "So" + found.layout.write([("add", '{"a": 1}'), ("add", "{}")])
    assert found.name == "at"
    assert joined(deltas([answer])) == (answer, [(Text, "So"), ("add", '{"a": 1}'), ("add", "{}")])
