from hypothesis import assume, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from midspan.services.scheduler.jobs.answer import Answer
from midspan.services.scheduler.text.output.processor import OutputProcessor
from midspan.services.scheduler.text.output.stops import StopFilter
from midspan.services.scheduler.text.tokens.detokenizer import Detokenizer
from midspan.shared.protocol.events import Text
from midspan.shared.protocol.jobs import Request


def deltas(tokenizer, prompt, tokens, stops=(), min_tokens=0):
    """The text and the tokens of each."""
    output = OutputProcessor(Detokenizer(tokenizer, prompt), [StopFilter(stops)], {}, min_tokens)
    answer = Answer(0, Request(), output, spelling=None)
    choices = []
    for token in tokens:
        answer.push(token, None, is_stop_token=False)
        choices.append(answer.take())
    answer.close("length")
    choices.append(answer.take())
    return [(choice.text, choice.token_ids) for choice in choices]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=30))
def test_no_delta_cuts_a_character(tokenizer, text):
    tokens = tokenizer.encode(text).ids
    assume("\ufffd" not in tokenizer.decode(tokens))  # This vocabulary lacks a few rare bytes.
    texts = [delta for delta, _ in deltas(tokenizer, [100], tokens)]
    assert "".join(texts) == tokenizer.decode(tokens) and not any("\ufffd" in delta for delta in texts)


@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=25))
def test_any_tokens_add_up_to_the_tokenizers_own_text(tokenizer, tokens):
    taken = deltas(tokenizer, [100], tokens)
    assert "".join(text for text, _ in taken) == tokenizer.decode(tokens)
    assert [token for _, ids in taken for token in ids] == tokens


def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes():
    pieces = ["<s>", "▁Hello", "▁world", "<0xE2>", "<0x82>", "<0xAC>", "<0xFF>"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    texts = [text for text, _ in deltas(tokenizer, [0, 1], [2, 0, 2, 3, 4, 5, 6, 1])]
    assert texts == [" world", "", " world", "", "", "€", "", "\ufffd Hello", ""]


@given(st.lists(st.text("ab", max_size=4), max_size=8), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_ends_before_the_first_complete_stop_string_however_it_is_cut(pieces, stops):
    whole = "".join(pieces)
    ends = ((end, stop) for end in range(len(whole) + 1) for stop in sorted(stops, key=len, reverse=True))
    expected = next((whole[: end - len(stop)] for end, stop in ends if whole[:end].endswith(stop)), None)
    matcher = StopFilter(stops)
    events = [event for piece in pieces for event in matcher.push(Text(piece))] + matcher.flush()
    assert (matcher.stopped is None) == (expected is None)
    assert "".join(event.text for event in events) == (whole if expected is None else expected)


def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(tokenizer):
    tokens = tokenizer.encode("one two three two four").ids
    texts = []
    for min_tokens in range(5):
        taken = deltas(tokenizer, [100], tokens, [" two", " two three!"], min_tokens)
        texts.append("".join(text for text, _ in taken))
    assert texts == ["one", "one", "one two three", "one two three", "one two three two four"]


def test_a_fork_holds_back_its_own_text(tokenizer):
    one, two, three = tokenizer.encode("one two three").ids
    parent = OutputProcessor(Detokenizer(tokenizer, [100]), [StopFilter(["one two"])], {})
    assert parent.push(one) == []
    fork = parent.fork()
    assert (fork.push(two), fork.stopped) == ([], "one two")
    assert (parent.push(three), parent.stopped) == ([Text("one three")], None)


def test_tokens_past_a_stop_string_are_dropped(tokenizer):
    taken = deltas(tokenizer, [100], tokenizer.encode("one two three four").ids, ["o th"])
    assert "".join(text for text, _ in taken) == "one tw"
    assert [token for _, ids in taken for token in ids] == tokenizer.encode("one two three").ids
