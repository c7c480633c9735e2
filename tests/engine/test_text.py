"""Text that is decoded a token at a time equals text decoded at once."""

import random
from unittest import mock

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from fastdeploy.engine._text import Detokenizer
from tests.engine.conftest import byte_tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: a space is a part of the next word, and rare characters fall back to bytes."""
    symbols = ["<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {symbol: i for i, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def pieces(tokenizer, prompt, new):
    detokenizer = Detokenizer(tokenizer, prompt, True)
    return [detokenizer.add(token, count == len(new)) for count, token in enumerate(new, 1)]


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_any_split_into_prompt_and_output(make):
    tokenizer, text = make(), "a a  aa 世界世界🙂🙂é a\n\ufffd a"
    ids = tokenizer.encode(text).ids
    for split in range(1, len(text)):
        prompt = tokenizer.encode(text[:split]).ids
        if prompt == ids[: len(prompt)]:
            assert "".join(pieces(tokenizer, prompt, ids[len(prompt) :])) == text[split:]


def test_special_tokens_do_not_swallow_a_space():
    assert pieces(sentencepiece_tokenizer(), [3], [3, 0, 0, 3]) == [" a", "", "", " a"]


def test_a_character_comes_whole_and_a_cut_one_is_marked():
    tokenizer = byte_tokenizer()
    a, *world = tokenizer.encode("a世界").ids
    assert pieces(tokenizer, [a], world[:5]) == ["", "", "世", "", "\ufffd"]
    assert pieces(tokenizer, [a, world[0]], world[1:3]) == ["", "世"]


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_the_replacement_character_itself_is_not_held_back(make):
    tokenizer = make()
    ids = tokenizer.encode("a" + "\ufffd" * 3 + "a").ids
    assert pieces(tokenizer, ids[:1], ids[1:]) == ["", "", "\ufffd"] * 3 + ["a"]


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_bytes_that_begin_no_character_flow_too(make):
    tokenizer = make()
    a, _, stray, _ = tokenizer.encode("a世").ids
    new = pieces(tokenizer, [a], [stray] * 9)
    assert "".join(new) == "\ufffd" * 9 and all(new[3:])


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_an_endless_run_is_decoded_a_few_tokens_at_a_time(make):
    tokenizer, rng = make(), random.Random(0)
    a, *parts = tokenizer.encode("a世🙂").ids
    (special,) = tokenizer.get_added_tokens_decoder()
    for tokens in [parts[0]], [parts[1]], [special], [*parts, special]:
        new = [parts[1], *rng.choices(tokens, k=300), a]
        watched = mock.Mock(wraps=tokenizer)
        assert "a" + "".join(pieces(watched, [a], new)) == tokenizer.decode([a, *new])
        if len(tokens) == 1:
            assert max(len(call.args[0]) for call in watched.decode.call_args_list) < 16
