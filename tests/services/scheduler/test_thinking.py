import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from midspan.services.scheduler.text.thinking import MISTRAL_THINK, THINK, Thinking, start_after

ALL_TAGS = st.sampled_from([THINK, MISTRAL_THINK])


def parted(pieces, start="undecided", tags=THINK):
    thinking = Thinking(tags, start)
    parts = [*map(thinking.push, pieces), thinking.flush()]
    return tuple(map("".join, zip(*parts, strict=True)))


@pytest.mark.parametrize(
    ("start", "text", "thought", "answer"),
    [
        ("undecided", "\n<think>\nOne.\n\nTwo.\n</think>\n\n Three\n", "One.\n\nTwo.", " Three\n"),
        ("undecided", "<think>\n\n</think>\n\nHi", "", "Hi"),
        ("undecided", "<think>Cut off in </thi", "Cut off in </thi", ""),
        ("undecided", "\nUse <think>a</think>.", "", "\nUse <think>a</think>."),
        ("undecided", "\n<thi", "", "\n<thi"),
        ("thinking", "a < b</think>c</think>", "a < b", "c</think>"),
        ("thinking", "<think>\nAgain</think>Hi", "Again", "Hi"),
    ],
)
def test_thinking_is_parted_from_the_answer(start, text, thought, answer):
    assert parted([text], start) == parted(text, start) == (thought, answer)


@given(ALL_TAGS, st.text("<>/[]thinkTHINK \n", max_size=20), st.text("<[a \n", max_size=9), st.booleans())
def test_both_parts_come_back_as_they_were_written(tags, thought, answer, opened):
    assume(not thought.lstrip("\n").startswith(tags.open) and tags.close not in thought)
    text = ("" if opened else tags.open) + thought + tags.close + tags.gap + answer
    assert parted(text, "thinking" if opened else "undecided", tags) == (thought.strip("\n"), answer)


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*THINK, "<", "</", "think>", "\n", "a"])), st.sampled_from(["undecided", "thinking"]))
def test_where_tokens_end_changes_nothing(pieces, start):
    assert parted(pieces, start) == parted("".join(pieces), start) == parted(["".join(pieces)], start)


def test_under_a_grammar_only_the_tags_own_tokens_count():
    assert Thinking(THINK, "undecided", spelt=False).push("<think>") == ("", "<think>")
    thinking = Thinking(THINK, "thinking", spelt=False)
    pushed = [("</think>", False), ("</think>", True), ("\n\n\n1", False)]
    assert [thinking.push(*one) for one in pushed] == [("</think>", ""), ("", ""), ("", "\n1")]


@pytest.mark.parametrize(
    ("prompt_end", "begun", "start"),
    [
        ("What is <think>?(assistant)", "", "undecided"),
        ("<think>\n", "", "thinking"),
        ("<think>\n\n</think>\n\n", "", "answer"),
        ("me see", "<think>Let me see", "thinking"),
        ("It is", "<think>Hm</think>It is", "answer"),
    ],
)
def test_the_prompts_end_says_where_the_model_starts(prompt_end, begun, start):
    assert start_after(THINK, prompt_end, begun) == start
