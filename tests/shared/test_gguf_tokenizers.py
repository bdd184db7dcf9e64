"""A GGUF's tokenizer, template and end tokens, as the scheduler gets them."""

import numpy as np
import pytest
from ggufs import VOCAB_SIZE, WORDS, metadata, write_gguf
from tokenizers import Tokenizer

from midspan import MidspanError
from midspan.services.scheduler.text.tokens.vocabulary import Vocabulary
from midspan.shared.loader.checkpoint import Checkpoint
from midspan.shared.split.deployment import vocabulary_difference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = "  I'LL pay 12345½ ٣²\r\n\n\tcafe\u0301 我想 🦙\u200d\x00<|im_end|> x\xa0 \n  "
PIECES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -2.0, "▁a": -4.0, "▁ab": -5.0}


def checkpoint_of(folder, others=(), **keys):
    values = metadata("llama") | {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | dict(others)
    table = {"token_embd.weight": np.zeros((VOCAB_SIZE, 2), np.float32)}
    return Checkpoint(str(write_gguf(folder / "m.gguf", "llama", values, table)))


def sentencepiece(folder, added=(), pieces=PIECES, **keys):
    octets = [f"<0x{octet:02X}>" for octet in range(256)]
    tokens = ["<unk>", "<s>", "</s>", *octets, *pieces, *added]
    types = [2, 3, 3] + [6] * 256 + [1] * len(pieces) + [4] * len(added)
    scores = [0.0] * 259 + [*pieces.values()] + [0.0] * len(added)
    unset = dict.fromkeys(["pre", "merges", "bos_token_id", "eos_token_id"])
    return Vocabulary(
        checkpoint_of(folder, model="llama", tokens=tokens, token_type=types, scores=scores, **unset | keys)
    )


def spelt(vocabulary, text):
    return " ".join(map(vocabulary.tokenizer.id_to_token, vocabulary.encode_prompt(text)))


def test_a_real_vocabulary_gives_the_originals_ids(tmp_path):
    original = Checkpoint(SMOL)
    source = original.json("tokenizer.json")
    tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    types = [3 if id < len(source["added_tokens"]) else 1 for id in range(len(tokens))]
    checkpoint = checkpoint_of(
        tmp_path, pre="smollm", tokens=tokens, token_type=types, merges=source["model"]["merges"]
    )
    ours, theirs = (Tokenizer.from_file(str(one.file("tokenizer.json"))) for one in (checkpoint, original))
    ids = theirs.encode(AWKWARD).ids
    assert ours.encode(AWKWARD).ids == ids
    assert ours.decode(ids) == theirs.decode(ids)
    assert not vocabulary_difference(checkpoint.json("tokenizer.json"), source)


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 Ċ x y z Ċ e Ì ģ"),
        ("smollm", "1 2 3 4 Ċ x y z Ċ e Ì ģ"),
        ("qwen2", "1 2 3 4 Ċ x y z Ċ Ã©"),
        ("llama-bpe", "<|im_start|> 123 4 Ċ xyz Ċ e Ì ģ"),
        ("tekken", "<|im_start|> 1 2 3 4 Ċ xyz Ċ e Ì ģ"),
    ],
)
def test_the_pre_tokenizer_decides_on_digits_whole_words_accents_and_the_bos(tmp_path, pre, expected):
    assert spelt(Vocabulary(checkpoint_of(tmp_path, pre=pre)), "1234\nxyz\ne\u0301") == expected


def test_added_tokens_keep_their_ids_and_only_control_tokens_are_special(tmp_path):
    checkpoint = checkpoint_of(tmp_path, add_eos_token=True)
    vocabulary = Vocabulary(checkpoint)
    ids = vocabulary.encode_prompt("<|im_end|><think>")
    assert ids == [len(WORDS) + 2, len(WORDS) + 3, len(WORDS)]
    assert vocabulary.tokenizer.decode(ids) == "<think>"
    assert list(checkpoint.json("tokenizer.json")["model"]["vocab"]) == WORDS


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    vocabulary = sentencepiece(tmp_path)
    assert spelt(vocabulary, "abc ab é") == "<s> ▁a bc ▁ab ▁ <0xC3> <0xA9>"
    assert vocabulary.tokenizer.decode(vocabulary.encode_prompt(" abc é")) == " abc é"


def test_without_scores_the_earlier_token_wins(tmp_path):
    assert spelt(sentencepiece(tmp_path, pieces=dict.fromkeys(PIECES, -1000.0)), "abc") == "<s> ▁ab c"


def test_gemmas_indents_are_tokens_and_no_space_is_put_first(tmp_path):
    vocabulary = sentencepiece(tmp_path, added=["  ", "   "], add_space_prefix=False, add_bos_token=False)
    assert spelt(vocabulary, "ab     a ab") == "ab ▁▁▁ ▁▁ a ▁ab"
    assert vocabulary.tokenizer.decode(vocabulary.encode_prompt("   a")) == "   a"


def test_the_templates_end_tokens_and_sampling_defaults_come_from_the_metadata(tmp_path):
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    checkpoint = checkpoint_of(tmp_path, templates | {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    vocabulary = Vocabulary(checkpoint)
    assert vocabulary.config["chat_template"] == {"default": "plain", "tool_use": "tools"}
    assert vocabulary.named == {"bos_token": "<|im_start|>", "eos_token": "<|endoftext|>"}
    given = {key: value for key, value in checkpoint.json("generation_config.json").items() if value is not None}
    assert given == {"temperature": 0.6, "top_k": 20, "eos_token_id": [len(WORDS), len(WORDS) + 2]}


def test_a_token_with_two_ids_is_refused(tmp_path):
    with pytest.raises(MidspanError, match="has 'a' twice"):
        Vocabulary(checkpoint_of(tmp_path, tokens=["a", "b", "a"], token_type=[1, 1, 1]))
