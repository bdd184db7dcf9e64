import pytest
from checkpoints import save_tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


@pytest.fixture(scope="session")
def save_bytewise():
    """Tiny checkpoints whose tokens are bytes, since an attack's cost grows with the vocabulary."""

    def save(folder, **config):
        save_tiny(folder, vocab_size=256, **config)
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
        return str(folder)

    return save


@pytest.fixture(scope="session")
def bytewise(save_bytewise, tmp_path_factory):
    return save_bytewise(tmp_path_factory.mktemp("bytewise"))
