import pytest
from growth import growth
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from midspan.services.scheduler.text.formats.reasoning.gemma import GEMMA_THOUGHT
from midspan.services.scheduler.text.formats.reasoning.harmony import HARMONY_CHANNELS
from midspan.services.scheduler.text.formats.reasoning.mistral import MISTRAL_THINK
from midspan.services.scheduler.text.formats.reasoning.think import THINK
from midspan.services.scheduler.text.output.answer_tags import AnswerTagFilter
from midspan.services.scheduler.text.output.channels import ChannelFilter
from midspan.services.scheduler.text.output.filter import MarkerToken, SilentToken
from midspan.services.scheduler.text.output.reasoning import ReasoningFilter
from midspan.shared.protocol.events import Reasoning, Text

ALL_TAGS = st.sampled_from([THINK, MISTRAL_THINK, GEMMA_THOUGHT])


def parted(pieces, phase="undecided", tags=THINK):
    return parted_by(ReasoningFilter(tags, phase), map(Text, pieces))


def parted_by(parser, pushed):
    events = [event for one in pushed for event in parser.push(one)] + parser.flush()
    return tuple("".join(event.text for event in events if isinstance(event, kind)) for kind in (Reasoning, Text))


@pytest.mark.parametrize(
    ("phase", "text", "reasoning", "answer"),
    [
        ("undecided", "\n<think>\nOne.\n\nTwo.\n</think>\n\n Three\n", "One.\n\nTwo.", " Three\n"),
        ("undecided", "<think>\n\n</think>\n\nHi", "", "Hi"),
        ("undecided", "<think>Cut off in </thi", "Cut off in </thi", ""),
        ("undecided", "\nUse <think>a</think>.", "", "\nUse <think>a</think>."),
        ("undecided", "\n<thi", "", "\n<thi"),
        ("reasoning", "a < b</think>c</think>", "a < b", "c</think>"),
        ("reasoning", "<think>\nAgain</think>Hi", "Again", "Hi"),
    ],
)
def test_reasoning_is_parted_from_the_answer(phase, text, reasoning, answer):
    assert parted([text], phase) == parted(text, phase) == (reasoning, answer)


@given(ALL_TAGS, st.text("<>/[]thinkTHINK \n", max_size=20), st.text("<[a \n", max_size=9), st.booleans())
def test_both_parts_come_back_as_they_were_written(tags, reasoning, answer, opened):
    assume(not reasoning.lstrip("\n").startswith(tags.open) and tags.close not in reasoning)
    text = ("" if opened else tags.open) + reasoning + tags.close + tags.gap + answer
    assert parted(text, "reasoning" if opened else "undecided", tags) == (reasoning.strip("\n"), answer)


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([THINK.open, THINK.close, THINK.gap, "<", "</", "think>", "\n", "a"])),
    st.sampled_from(["undecided", "reasoning"]),
)
def test_where_tokens_end_changes_nothing(pieces, phase):
    assert parted(pieces, phase) == parted("".join(pieces), phase) == parted(["".join(pieces)], phase)


def test_under_a_grammar_only_the_tags_own_tokens_count():
    assert ReasoningFilter(THINK, "undecided", reads_spelt_tags=False).push(Text("<think>")) == [Text("<think>")]
    parser = ReasoningFilter(THINK, "reasoning", reads_spelt_tags=False)
    pushed = [Text("</think>"), MarkerToken("</think>"), Text("\n\n\n1")]
    assert [parser.push(event) for event in pushed] == [[Reasoning("</think>")], [], [Text("\n1")]]


@pytest.mark.parametrize(
    ("prompt_end", "begun", "phase"),
    [
        ("What is <think>?(assistant)", "", "undecided"),
        ("<think>\n", "", "reasoning"),
        ("<think>\n\n</think>\n\n", "", "answer"),
        ("me see", "<think>Let me see", "reasoning"),
        ("It is", "<think>Hm</think>It is", "answer"),
    ],
)
def test_the_prompts_end_says_where_the_model_starts(prompt_end, begun, phase):
    assert THINK.phase_after(prompt_end, begun) == phase


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.sampled_from(["<r>", "</r>", "</", "r>", "a"]), max_size=6))
def test_only_the_tags_at_an_answers_two_ends_are_dropped(pieces):
    text = "".join(pieces)
    expected = text.removeprefix("<r>").removesuffix("</r>") if text.startswith("<r>") else text
    for cut in (pieces, text, [text]):
        assert parted_by(AnswerTagFilter("<r>", "</r>"), map(Text, cut)) == ("", expected)


def message(channel, *body):
    header = [MarkerToken("<|channel|>"), *map(Text, channel), MarkerToken("<|message|>")]
    return [*header, *body, MarkerToken("<|end|>"), MarkerToken("<|start|>"), Text("assistant")]


bodies = st.lists(st.sampled_from([*HARMONY_CHANNELS.markers, "a", "\n"]), min_size=1, max_size=3).map("".join)


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["analysis", "commentary", "final"]), bodies), max_size=4))
def test_each_channels_text_comes_back_as_it_was_written_even_if_it_spells_markers(messages):
    reasoning = "\n\n".join(body for channel, body in messages if channel == "analysis")
    answer = "\n\n".join(body for channel, body in messages if channel != "analysis")
    for cut in (list, lambda body: [body]):
        pushed = [event for channel, body in messages for event in message(channel, *map(Text, cut(body)))]
        assert parted_by(ChannelFilter(HARMONY_CHANNELS, "undecided"), pushed) == (reasoning, answer)


def test_a_stop_strings_token_counts_only_on_the_answers_channel():
    parser = ChannelFilter(HARMONY_CHANNELS, "undecided")
    pushed = message("analysis", SilentToken("<a>")) + message("final", SilentToken("<b>"))
    assert [event for one in pushed for event in parser.push(one)] == [SilentToken("<b>")]


def test_a_beam_that_forks_in_a_header_has_its_own_channel():
    parser = ChannelFilter(HARMONY_CHANNELS, "undecided")
    parser.push(MarkerToken("<|channel|>"))
    other = parser.fork()
    parser.push(Text("final"))
    assert parted_by(other, message("analysis", Text("a"))[1:]) == ("a", "")
    assert parted_by(parser, [MarkerToken("<|message|>"), Text("b")]) == ("", "b")


def test_a_long_header_takes_linear_time():
    assert growth(lambda count: parted_by(ChannelFilter(HARMONY_CHANNELS, "undecided"), message("a" * count)), 300) < 4
