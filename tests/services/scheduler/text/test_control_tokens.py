"""Kinds of tokenizers. Each is held to a copy of itself in which the control token has a spelling that no text has."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from midspan.services.scheduler.text.tokens.control_tokens import END, MARK, ControlTokens
from midspan.shared.protocol.jobs import Request

LETTERS = "<>/sab ▁"
FULL_WIDTH = "\uff1c/s\uff1e"
KINDS = {
    "plain": {},
    "prefix space": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")},
    "prefix space in each part": {"normalizer": normalizers.Prepend("▁")},
    "strips": {"lstrip": True, "rstrip": True},
    "NFKC": {"normalizer": normalizers.NFKC(), "normalized": True},
    "lower case": {"normalizer": normalizers.Lowercase(), "normalized": True},
}


def tokenizer_of(spelling, normalizer=None, pre_tokenizer=None, **flags):
    pieces = [*LETTERS, "ab", "▁a"]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("a", "b"), ("▁", "a")]))
    if normalizer:
        tokenizer.normalizer = normalizer
    if pre_tokenizer:
        tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_tokens([AddedToken(spelling, **{"special": True, "normalized": False} | flags), "<b>"])
    return tokenizer


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.sampled_from([None, "</s>", "</S>", FULL_WIDTH, "</", "s>", "<b>", *LETTERS]), max_size=8))
def test_only_a_marked_token_gets_its_id_and_the_rest_is_cut_as_ever(kind, pieces):
    controls = ControlTokens(tokenizer_of("</s>", **KINDS[kind]), "", None)
    marked = "".join(piece or controls.mark("</s>") for piece in pieces)
    expected = tokenizer_of("#", **KINDS[kind]).encode("".join(piece or "#" for piece in pieces)).ids
    assert controls.encode(marked) == expected


def test_a_control_token_that_is_also_a_piece_is_spelt_out():
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((one, -5) for one in "</s>")], 0))
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    controls = ControlTokens(tokenizer, "", "<unk>")
    assert controls.encode(f"</s>?{controls.mark('</s>')}") == [2, 3, 4, 5, 0, 1]


def test_added_tokens_that_are_words_spaces_or_html_are_no_control_tokens():
    tokenizer = tokenizer_of("</s>")
    unflagged = ["<tool_call>", "<\uff5cUser\uff5c>", "<|fim_prefix|>", "[INST]", "\uff5cDSML\uff5c", "/nothink"]
    tokenizer.add_tokens([*unflagged, "   ", "▁▁", "\n\n", "<table>", "</td>", "user", "你好", "C++"])
    assert set(ControlTokens(tokenizer, "user\n\n你好   /nothink", None).ids) == {"</s>", *unflagged}


@pytest.mark.parametrize("mark", [MARK, END])
def test_no_request_can_hold_a_mark(mark):
    for body in (json.dumps({"prompt": mark}).encode(), f'{{"prompt": "{mark}"}}'.encode(errors="surrogatepass")):
        with pytest.raises((msgspec.DecodeError, UnicodeDecodeError)):
            msgspec.json.decode(body, type=Request)
