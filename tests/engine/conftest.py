import functools

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fastdeploy import LLM
from tests.models import oracle


def byte_tokenizer():
    """A token for each byte, after the end token, which is id 0."""
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder of a small random checkpoint of one of `oracle.KINDS`."""

    @functools.cache
    def save(kind):
        folder = tmp_path_factory.mktemp(f"{kind} model")
        oracle.shared_model(kind).save_pretrained(folder)
        tokenizer = byte_tokenizer()
        # As training scripts leave it. Prompts must be neither cut nor padded.
        tokenizer.enable_truncation(4)
        tokenizer.enable_padding(length=4)
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    return save


@pytest.fixture
def llm(folder_of):
    return LLM(folder_of("llama"))
