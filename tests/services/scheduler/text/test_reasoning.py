import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from midspan.services.scheduler.text.formats.reasoning.mistral import MISTRAL_THINK
from midspan.services.scheduler.text.formats.reasoning.think import THINK
from midspan.services.scheduler.text.output.filter import MarkerToken
from midspan.services.scheduler.text.output.reasoning import ReasoningFilter
from midspan.shared.protocol.events import Reasoning, Text

ALL_TAGS = st.sampled_from([THINK, MISTRAL_THINK])


def parted(pieces, phase="undecided", tags=THINK):
    parser = ReasoningFilter(tags, phase)
    events = [event for piece in pieces for event in parser.push(Text(piece))] + parser.flush()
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
