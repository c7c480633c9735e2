"""Constraints, stops, end tokens and bad words agree with one another, in any spelling."""

import json
import pickle
import re
import shutil
from math import inf
from unittest import mock

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from fastdeploy import LLM, SamplingParams
from fastdeploy.engine._bad_words import BadWords
from fastdeploy.engine._transcript import Transcript
from fastdeploy.engine._vocabulary import Vocabulary
from tests.engine.test_text import sentencepiece_tokenizer
from tests.models import oracle
from tests.models.test_checkpoints import edit_config

WORDS = ["at", "cat", " cat", "cats", "at.", " w", " world", "ld", "é", "a世"]
STRING = {"type": "string", "minLength": 5, "maxLength": 9}
RECORD = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


def word_tokenizer():
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [spell.pre_tokenize_str(word)[0][0] for word in WORDS]
    words[-1] = words[-1][:2]  # a letter, and the first byte of a character
    symbols = ["<end>", *sorted(spell.alphabet()), *words]
    vocab = {symbol: i for i, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<eot>", "<own>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


TOKENIZER = word_tokenizer()
HALF, EOT, OWN = 256 + len(WORDS), *map(TOKENIZER.token_to_id, ["<eot>", "<own>"])


def id_of(text):
    """Of the token that is this text."""
    return next(i for i in range(HALF + 5) if TOKENIZER.decode([i]) == text)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    oracle.random_model("llama", vocab_size=290).save_pretrained(folder)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eot>"}
    settings["chat_template"] = "{{ messages[0].content }}"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def folder(shared, tmp_path):
    return shutil.copytree(shared, tmp_path / "model")


@pytest.fixture(scope="module", params=[0, 3], ids=["", "drafts"])
def llm(shared, request):
    return LLM(shared, framework="numpy", num_draft_tokens=request.param)


def run(llm, prompt="x", reason="stop", **options):
    params = SamplingParams(**{"seed": 1, "n": 6, "max_tokens": 120} | options)
    news = list(llm.stream(prompt, params))
    completions = news[-1].result.completions
    for number, completion in enumerate(completions):
        assert "".join(item.text for item in news if item.completion == number) == completion.text
        assert completion.finish_reason == reason
    return completions


def texts(llm, **options):
    return {completion.text for completion in run(llm, **options)}


def test_an_end_token_that_only_the_tokenizer_names(folder):
    eager = {"logit_bias": {EOT: 99}, "max_tokens": 3}
    llm = LLM(folder, framework="numpy")
    run(llm, reason="length", **eager)  # as in transformers, where a config names another
    assert run(llm, llm.chat_prompt([{"role": "user", "content": "x"}]), **eager)
    (folder / "generation_config.json").unlink()
    edit_config(folder, eos_token_id=None)
    assert run(LLM(folder, framework="numpy"), **eager)[0].token_ids == [EOT]


@pytest.mark.parametrize("end", [0, EOT, OWN, id_of("x"), id_of("1"), 289])
def test_every_end_token_ends_a_whole_text_and_no_other(llm, end):
    options = {"logit_bias": {end: 99}, "stop_token_ids": [] if end in (0, EOT) else [end]}
    for completion in run(llm, regex="[0-9]{3,}", ignore_eos=True, **options):
        assert completion.token_ids[3:] == [end] and re.fullmatch("[0-9]{3}", completion.text)
    for completion in run(llm, json_schema=STRING, **options):
        assert end not in completion.token_ids and len(json.loads(completion.text)) >= 5


def test_a_checkpoint_whose_end_token_is_plain_text(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": id_of("a")}))
    llm = LLM(folder, framework="numpy")
    assert texts(llm, choices=["banana"]) == {"banana"}
    assert texts(llm, regex="[ab]{2}b*", logit_bias={id_of("a"): 99}) == {"bb"}


def test_a_stop_id_that_the_text_cannot_do_without(llm):
    signs = [id_of(sign) for sign in '"}{']
    eager = {"stop_token_ids": signs, "logit_bias": {signs[0]: 99, signs[1]: 50}}
    assert texts(llm, json_schema=RECORD, **eager) == {'{"a": ""}'}
    assert texts(llm, regex='a+"b', **eager) == {'a"b'}


def test_a_stop_string_counts_only_where_it_leaves_the_form(llm):
    assert texts(llm, json_schema={"const": {"a": "b, c"}}, stop=[",", "}"]) == {'{"a": "b, c"}'}
    assert texts(llm, choices=["a.b"], stop=".") == {"a.b"}
    assert texts(llm, regex=r"a\.b(\.c)?", stop=".", logit_bias={id_of("."): 99}) == {"a.b"}


def test_min_tokens_holds_while_a_constraint_can_go_on(llm):
    eager = {"min_tokens": 6, "logit_bias": {0: 99}}
    assert {
        len(c.token_ids) for c in run(llm, json_schema={"type": "integer", "minimum": 1}, **eager)
    } == {7}
    assert texts(llm, choices=["no", "no!"], **eager) == {"no!"}
    assert texts(llm, choices=["no", "no!"], suppress_tokens=[id_of("!")], **eager) == {"no"}


@pytest.mark.parametrize(
    "ban",
    [
        {"suppress_tokens": [id_of(" world")]},
        {"logit_bias": {id_of(" world"): -inf}},
        {"logit_bias": {id_of(" world"): -1e300}},
        {"stop_token_ids": [id_of(" world")]},
        {"allowed_token_ids": [id_of(letter) for letter in "helo wrd"]},
    ],
    ids=range(5),
)
def test_fixed_text_is_spelled_around_a_ban(llm, ban):
    assert all(id_of(" world") in c.token_ids for c in run(llm, choices=["hello world"]))
    for completion in run(llm, choices=["hello world"], **ban):
        assert completion.text == "hello world" and id_of(" world") not in completion.token_ids


def test_a_constraint_may_hold_any_character_and_any_added_token(llm):
    assert texts(llm, regex="") == {""}
    for text in texts(llm, regex="<think>[a-z]{2}</think>"):
        assert re.fullmatch("<think>[a-z]{2}</think>", text)
    for text in [
        "".join(map(chr, range(0x30))) + "\x7f\x80\x9f\xa0\u2028\ufeff\ufffd\U0010ffff",
        'a\\u0041\\"/ // %ignore 世🙂',
        "<end>",
        "a<eot><think>",
        " ",
    ]:
        options = {"n": 1, "max_tokens": 380}
        assert texts(llm, choices=[text], **options) == {text}
        assert json.loads(*texts(llm, json_schema={"enum": [text]}, **options)) == text


@pytest.mark.parametrize("normalizer", [normalizers.NFC(), normalizers.Lowercase()], ids=range(2))
def test_a_tokenizer_that_would_change_a_choice(folder, normalizer):
    tokenizer = word_tokenizer()
    tokenizer.normalizer = normalizer
    tokenizer.save(str(folder / "tokenizer.json"))
    assert texts(LLM(folder, framework="numpy"), choices=["Cafe\u0301 A"]) == {"Cafe\u0301 A"}


def test_a_vocabulary_that_falls_back_to_bytes(folder):
    sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    llm = LLM(folder, framework="numpy")
    assert texts(llm, prompt="a", choices=[" a世 a"], suppress_tokens=[3]) == {" a世 a"}
    assert texts(llm, prompt="a", regex="( [ab]){9}", bad_words=" a") == {" b" * 9}
    pieces = Vocabulary(llm.tokenizer, 260).pieces
    assert pieces == [b"", b" ", b"a", b" a", *(bytes([byte]) for byte in range(256))]


CLOSED = {"type": "object", "additionalProperties": False}
NAMED = {"properties": {"a": {}, "b": {}}}
LOOP = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (CLOSED | NAMED | {"patternProperties": {"^[ab]$": {}}}, "allows no name"),
        ({"allOf": [NAMED, CLOSED | {"patternProperties": {"^a$": {}}}]}, "allows no name"),
        ({"properties": {"b": {"$ref": "#/$defs/a"}}, "$defs": {"a": LOOP}}, "without end"),
        ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "without end"),
        ({"enum": [2**53 + 1]}, "too many digits"),
        ({"type": "integer", "minimum": 10**30}, "fit int64"),
    ],
    ids=range(6),
)
def test_a_schema_with_a_dead_end_is_refused(llm, schema, message):
    with pytest.raises(ValueError, match=message):
        llm.stream("x", SamplingParams(json_schema=schema))


def test_schemas_that_only_resemble_those_run(llm):
    null, closers = {"type": "null"}, {id_of("}"): 3, id_of('"'): 3}
    tree = LOOP | CLOSED | {"type": ["object", "null"]}
    for schema, names in [
        (CLOSED | {"properties": {"a": null}, "patternProperties": {"^[ab]$": null}}, "[ab]"),
        ({"$ref": "#/$defs/a", "$defs": {"a": tree}}, "a"),
        (CLOSED | {"properties": {f"p{n}": null for n in range(1000)}}, r"p\d+"),
    ]:
        for text in texts(llm, json_schema=schema, logit_bias=closers, max_tokens=390):
            assert all(re.fullmatch(names, name) for name in json.loads(text) or {})


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("integer", -(2**63), 2**63 - 1),
        ("integer", 0, 2**64 - 1),
        ("integer", 2**53 + 1, 2**53 + 3),
        ("number", -1.7976931348623157e308, 1.7976931348623157e308),
        ("number", 5e-324, 1),
    ],
)
def test_bounds_at_the_ends_of_a_type(llm, kind, low, high):
    schema = {"type": kind, "minimum": low, "maximum": high}
    for text in texts(llm, json_schema=schema, logit_bias={0: 9}):
        assert low <= json.loads(text) <= high


def test_a_bad_word_appears_in_no_spelling(llm):
    tokens = [*map(id_of, ["c", "a", "t", "at", "at.", "cat", " cat", " "]), OWN]
    options = {"allowed_token_ids": tokens, "temperature": 9, "reason": "length"}
    assert all("cat" in text for text in texts(llm, **options))
    for text in texts(llm, prompt="c", bad_words=["cat"], **options):
        assert "cat" not in "c" + text and "at" in text and "ca" in text
    assert texts(llm, choices=["cat", "locate", "a cat"], bad_words="cat") == {"locate"}
    for completion in run(llm, bad_words=["<own>", "own"], **options):
        assert OWN not in completion.token_ids


def test_what_a_bad_word_bans():
    def banned(words, history):
        mask = BadWords(Vocabulary(TOKENIZER, 290), words).banned_after(history)
        return set(np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist())

    assert banned(["cat"], []) == {id_of("cat"), id_of(" cat")}  # "cats" is another word
    *start, last = TOKENIZER.encode("世").ids
    assert banned(["世"], [HALF, start[1]]) == banned(["a世"], [id_of("a"), *start]) == {last}


def test_bad_words_are_prepared_once(shared):
    llm, params = LLM(shared, framework="numpy"), SamplingParams(bad_words=["a", "b"])
    with mock.patch.object(BadWords, "_whole_in_a_token", return_value=[]) as prepare:
        llm.stream(["x"] * 9, params)
    assert prepare.call_count == 1
    assert pickle.loads(pickle.dumps(llm)).generate("x", params)


def pieces(ids, **options):
    transcript, found = Transcript(TOKENIZER, [1], SamplingParams(**options), {}), []
    for token in ids:
        stops = transcript.add(token, False, lambda text: True)
        found.append(transcript.take_new(stops))
        if stops:
            break
    return found


def test_only_what_could_begin_a_stop_string_is_held_back():
    ids = list(map(id_of, "a-b--c---d"))
    assert pieces(ids, stop="---") == ["a", "", "-b", "", "", "--c", "", "", ""]
    assert pieces(ids, stop="---", include_stop_str_in_output=True) == list("a-b--c---")


def test_half_a_character_holds_back_nothing_before_it():
    ids = [id_of("b"), HALF, *TOKENIZER.encode("世").ids[1:]]
    assert pieces(ids) == ["b", "a", "", "世"]
    assert pieces(ids, stop="a") == ["b", ""]
