"""What a folder says about its tokenizer counts as it does in transformers."""

import functools
import json
import shutil

import pytest
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer

from fastdeploy.checkpoints import Checkpoint

TEXTS = [
    "Hello the world",
    " Hello  the world ",
    "<s>Hello</s> the<s> world</s>the",
    "A<|turn|>B <|turn|> the <|TURN|> x<|turn|>",
    "<|endoftext|>the<|padding|> <tool> <pad><unk>",
    "the  12 and\n\n345",
    "cafe\u0301 世界 🙂\t",
]
CORPUS = ["Hello the world, and the  12 or 345 worlds.\n\nthe café"] * 3


@functools.cache
def byte_level():
    """As SmolLM2's, it splits digits, which no class of transformers does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), tokenizer.pre_tokenizer]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str()


def starting_with(token, saved):
    tokenizer = Tokenizer.from_str(saved)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))]
    )
    return tokenizer.to_str()


def byte_level_with_start():
    return starting_with("<|endoftext|>", byte_level())


@functools.cache
def llama_2():
    """A normalizer writes the spaces, and puts one before every piece of text."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=reserved))
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][3:]
    return starting_with("<s>", json.dumps(saved))


def write(folder, pipeline, model_type="llama", **files):
    (folder / "tokenizer.json").write_text(pipeline, "utf-8")
    for name, content in ({"config": {"model_type": model_type}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def assert_same(model, texts=TEXTS):
    ours, theirs = Checkpoint(model).tokenizer, AutoTokenizer.from_pretrained(model)
    for text in texts:
        ids = theirs(text).input_ids
        assert ours.encode(text).ids == ids, text
        for skip in False, True:
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)


def token(content, **flags):
    return {"content": content, "normalized": False, "special": True} | flags


CLASSES = [
    (byte_level, "gpt2", None),
    (byte_level_with_start, "mamba2", None),
    (byte_level, "llama", None),
    (byte_level_with_start, "llama", "GPT2TokenizerFast"),
    (byte_level_with_start, "llama", "LlamaTokenizerFast"),
    (byte_level, "llama", "Qwen2Tokenizer"),
    (byte_level_with_start, "gpt2", "PreTrainedTokenizerFast"),
    (byte_level, "nemotron_h", "SomeNewTokenizer"),
    (llama_2, "llama", None),
    (llama_2, "llama", "LlamaTokenizer"),
    (llama_2, "mamba2", "LlamaTokenizerFast"),
    (llama_2, "ernie4_5", "LlamaTokenizer"),
    (llama_2, "phi3", "LlamaTokenizer"),
    (llama_2, "mistral", "LlamaTokenizer"),
    (llama_2, "gemma2", "GemmaTokenizer"),
    (llama_2, "gemma3_text", None),
    (byte_level, "qwen2", "LlamaTokenizerFast"),
    (byte_level, "qwen3", None),
    (byte_level, "qwen3_5_text", None),
    (byte_level, "smollm3", "PreTrainedTokenizerFast"),
    (byte_level_with_start, "granite", "GPT2Tokenizer"),
]
SETTINGS = [
    {},
    {"add_prefix_space": True, "legacy": True},
    {"add_prefix_space": False},
    {"add_bos_token": True, "add_eos_token": True, "legacy": False},
    {"add_bos_token": False, "split_special_tokens": True},
    {"pad_token": "<pad>", "eos_token": "<|turn|>", "additional_special_tokens": ["<tool>"]},
    {"extra_special_tokens": {"tool_token": "<tool>"}, "turn_token": "<|turn|>", "bos_token": None},
    {"eos_token": token("<|turn|>", lstrip=True, rstrip=True, __type="AddedToken")},
]


@pytest.mark.parametrize(("pipeline", "model_type", "name"), CLASSES)
def test_classes_and_their_settings(pipeline, model_type, name, tmp_path):
    for settings in SETTINGS:
        config = settings | {"tokenizer_class": name}
        assert_same(write(tmp_path, pipeline(), model_type, tokenizer_config=config))


def test_code_llama_and_a_class_in_the_models_config(tmp_path):
    config = {"model_type": "llama", "tokenizer_class": "CodeLlamaTokenizer"}
    assert_same(write(tmp_path, llama_2(), config=config, tokenizer_config={"legacy": True}))


@pytest.mark.parametrize(("pipeline", "model_type", "name"), [CLASSES[i] for i in (0, 2, 9)])
def test_tokens_that_only_other_files_hold(pipeline, model_type, name, tmp_path):
    size = Tokenizer.from_str(pipeline()).get_vocab_size()
    saved = {entry.pop("id"): entry for entry in json.loads(pipeline())["added_tokens"]}
    turn, tool = token("<|turn|>", rstrip=True), token("<tool>", special=False, normalized=True)
    older = {
        "added_tokens": {"<tool>": size + 1, "<|turn|>": size},
        "special_tokens_map": {"eos_token": "<|turn|>", "pad_token": token("<pad>", lstrip=True)},
    }
    for number, (settings, files) in enumerate(
        [
            ({"added_tokens_decoder": saved | {size + 1: tool, size: turn}}, {}),
            ({"added_tokens_decoder": saved | {size: tool}, "eos_token": "<tool>"}, {}),
            ({"added_tokens_decoder": saved | {0: saved[0] | {"lstrip": True}}}, {}),
            ({"added_tokens_decoder": saved}, older),
            ({"eos_token": "<tool>"}, older),
            ({}, {"special_tokens_map": {"additional_special_tokens": ["<tool>", "<|turn|>"]}}),
        ]
    ):
        (folder := tmp_path / str(number)).mkdir()
        config = settings | {"tokenizer_class": name}
        assert_same(write(folder, pipeline(), model_type, tokenizer_config=config, **files))


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_tokenizers(model):
    assert_same(model)


def test_a_tag_added_to_gpt2_in_its_settings(tmp_path):
    for file in "config.json", "tokenizer.json":
        shutil.copy(Checkpoint("openai-community/gpt2").folder / file, tmp_path)
    settings = {"added_tokens_decoder": {"50257": token("<|turn|>")}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert Checkpoint(tmp_path).tokenizer.encode("A<|turn|>B").ids == [32, 50257, 33]


def test_where_transformers_would_lose_a_part_of_the_file(tmp_path):
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "?": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = Checkpoint(write(tmp_path, words.to_str(), "gpt2")).tokenizer
    assert tokenizer.encode("b a c").ids == [1, 0, 2]

    grown = Tokenizer.from_str(byte_level())
    grown.add_tokens(["<tool>"])
    write(tmp_path, grown.to_str(), "gpt2", tokenizer_config={"added_tokens_decoder": {}})
    assert Checkpoint(tmp_path).tokenizer.encode("<tool>").ids == grown.encode("<tool>").ids


def test_saved_truncation_and_padding_are_dropped(tmp_path):
    saved = Tokenizer.from_str(byte_level())
    expected = [saved.encode(text).ids for text in ("a", TEXTS[-1])]
    saved.enable_truncation(4)
    saved.enable_padding(length=4)
    tokenizer = Checkpoint(write(tmp_path, saved.to_str())).tokenizer
    assert [tokenizer.encode(text).ids for text in ("a", TEXTS[-1])] == expected


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer", {"model": None}, "tokenizer of .*: tokenizer.json: "),
        ("tokenizer", [], "tokenizer.json must hold a JSON object"),
        ("tokenizer_config", None, "tokenizer_config.json must hold a JSON object"),
        ("tokenizer_config", {"added_tokens_decoder": ["a"]}, "added_tokens_decoder must be"),
        ("tokenizer_config", {"added_tokens_decoder": {"x": {}}}, "with ids as its keys"),
        ("tokenizer_config", {"added_tokens_decoder": {"7": None}}, r"decoder\[7\] must be text"),
        ("tokenizer_config", {"eos_token": 2}, "eos_token must be text.* got 2"),
        ("tokenizer_config", {"eos_token": token("a", lstrip="no")}, "true or false"),
        ("special_tokens_map", {"additional_special_tokens": "<a>"}, "must be a list of tokens"),
        ("added_tokens", {"<a>": None}, "the id of '<a>' in added_tokens.json must be an int"),
    ],
    ids=range(10),
)
def test_a_damaged_file_is_named(file, content, message, tmp_path):
    write(tmp_path, byte_level(), "gpt2", **{file: content})
    with pytest.raises(ValueError, match=message):
        _ = Checkpoint(tmp_path).tokenizer
