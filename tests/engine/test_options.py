"""What a request can ask for beyond plain sampling."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import paddle
import pytest
import torch
import transformers
from scipy.special import log_softmax

from fastdeploy import LLM, SamplingParams
from tests.engine.test_generate import LONG, MIXED, PROMPTS, naive, tokens
from tests.models import oracle

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["aaa", "aab"]}, "minItems": 3, "maxItems": 4},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}


def test_n(llm):
    (result,) = llm.generate("hello", replace(LONG, n=11))
    assert result.outputs == result.completions[0] == llm.generate("hello", LONG)[0].outputs
    others = tokens(llm.generate(["hello"] * 9, [replace(LONG, seed=s) for s in range(2, 11)]))
    assert len({tuple(ids) for ids in [*others, *(c.token_ids for c in result.completions)]}) == 20
    news = list(llm.stream("hello", replace(LONG, n=11)))
    assert [item.result for item in news if item.result] == [news[-1].result] == [result]


@pytest.mark.parametrize("kind", ["llama", "nemotron_h"])
def test_prompt_logprobs(folder_of, kind):
    llm = LLM(folder_of(kind))
    prompt = np.random.default_rng(0).integers(0, oracle.VOCAB, 150).tolist()
    params = SamplingParams(prompt_logprobs=3, max_tokens=0)
    (result,) = llm.generate(prompt, params)
    assert (result.outputs.token_ids, result.outputs.finish_reason) == ([], "length")
    rows = log_softmax(oracle.logits(oracle.shared_model(kind), [prompt])[0].astype("f8"), axis=1)
    assert result.prompt_logprobs[0] is None
    for row, token, got in zip(rows[:-1], prompt[1:], result.prompt_logprobs[1:], strict=True):
        assert got.logprob == pytest.approx(row[token], abs=1e-4)
        assert (row > row[token] + 1e-4).sum() < got.rank <= (row > row[token] - 1e-4).sum()
        np.testing.assert_allclose(row[list(got.top)], np.sort(row)[:-4:-1], atol=1e-4)

    llm.max_num_batched_tokens = 37
    _, longer = llm.generate(["a", prompt], replace(params, max_tokens=2))
    assert longer.prompt_logprobs == result.prompt_logprobs
    assert llm.generate("a", params)[0].prompt_logprobs == [None]


def test_the_whole_context_can_be_scored_or_filled(folder_of):
    llm, scoring = LLM(folder_of("gpt2")), SamplingParams(prompt_logprobs=0, max_tokens=0)
    assert len(llm.generate("a" * 96, scoring)[0].prompt_logprobs) == 96
    with pytest.raises(ValueError, match="has 97 tokens"):
        llm.generate("a" * 97, scoring)
    assert len(tokens(llm.generate("a" * 50, replace(LONG, max_tokens=None)))[0]) == 46


def test_constraints_hold_and_drafts_change_nothing(folder_of):
    llm = LLM(folder_of("llama"), draft_model=folder_of("gpt2"), num_draft_tokens=0)
    choices = ["yes", "yes, sir", 'a "b"\n\\', "世界🙂"]
    options = [{"json_schema": SCHEMA}, {"json_schema": json.dumps(SCHEMA)}]
    options += [{"regex": r"(aab|aac){5}/\d"}, {"choices": choices}, {}]
    params = [replace(LONG, max_tokens=90, n=3, temperature=3, **each) for each in options]
    results = llm.generate(["aab"] * len(params), params)
    assert results[0] == results[1]
    for record, _, match, choice in zip(*(r.completions for r in results[:4]), strict=True):
        assert {record.finish_reason, match.finish_reason, choice.finish_reason} == {"stop"}
        value = json.loads(record.text)
        assert list(value) == ["name", "tags"] and set(value["tags"]) <= {"aaa", "aab"}
        assert re.fullmatch(params[2].regex, match.text) and choice.text in choices
    llm.num_draft_tokens = 4
    for drafting in llm, LLM(folder_of("llama"), num_draft_tokens=4):
        news = list(drafting.stream(["aab"] * len(params), params))
        assert {n.index: n.result for n in news if n.result} == dict(enumerate(results))
        assert any(len(item.token_ids) > 1 for item in news if item.index == 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": "{"}, "cannot be used"),
        ({"json_schema": {"const": {1}}}, "cannot be used"),
        ({"regex": "(?=a)"}, "look-around"),
    ],
)
def test_a_constraint_that_cannot_be_used_is_refused_at_once(llm, options, message):
    with pytest.raises(ValueError, match=rf"(?s)prompts\[0\] .*{message}"):
        llm.stream("a", SamplingParams(**options))


def test_bad_words_and_repeats(llm):
    letters = replace(LONG, allowed_token_ids=llm.tokenizer.encode("abc ").ids, temperature=9)
    letters = replace(letters, max_tokens=200)
    free = llm.generate("a", letters)[0].outputs.text
    assert "ab" in free and "ccc" in free
    for llm.num_draft_tokens in 0, 3:
        text = "a" + llm.generate("a", replace(letters, bad_words=["ab", "ccc"]))[0].outputs.text
        assert "ab" not in text and "ccc" not in text and "cc" in text and "ba" in text
        params = replace(letters, no_repeat_ngram_size=4, max_tokens=60)
        text = "abca" + llm.generate("abca", params)[0].outputs.text
        assert len({text[i : i + 4] for i in range(61)}) == 61


def test_a_draft_model_changes_no_result(folder_of):
    params = [replace(each, logprobs=1) for each in MIXED]
    expected = LLM(folder_of("llama")).generate(PROMPTS, params)
    assert (
        LLM(folder_of("llama"), draft_model=folder_of("gpt2")).generate(PROMPTS, params) == expected
    )


def test_a_model_accepts_all_its_own_drafts_after_a_cached_prefix_too(folder_of):
    llm = LLM(folder_of("llama"), draft_model=folder_of("llama"), max_num_batched_tokens=5)
    params, prompt = replace(LONG, max_tokens=33, frequency_penalty=0.5), [5, 6, 7]
    for cached in 0, 34:
        news = list(llm.stream(prompt, params))
        assert [len(item.token_ids) for item in news] == [1] + [4] * 8
        assert news[-1].result.num_cached_tokens == cached
        prompt = prompt + news[-1].result.outputs.token_ids


def test_a_draft_model_with_a_shorter_context(folder_of):
    prompts, params = ["a" * 85, "b" * 120], replace(LONG, top_k=2)
    expected = LLM(folder_of("llama")).generate(prompts, params)
    assert (
        LLM(folder_of("llama"), draft_model=folder_of("gpt2")).generate(prompts, params) == expected
    )


def test_unfit_draft_models(folder_of, tmp_path):
    oracle.random_model("gpt2", vocab_size=50).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="vocabulary of 260 tokens, got 50"):
        LLM(folder_of("llama"), draft_model=tmp_path)
    with pytest.raises(ValueError, match="draft_model must have no Mamba layers"):
        LLM(folder_of("llama"), draft_model=folder_of("mamba2"))


def test_special_tokens_in_the_text_and_in_stop_strings(llm):
    (a,) = llm.tokenizer.encode("a").ids
    # The penalty makes it write "a", the end token, "a", and so on.
    params = SamplingParams(
        temperature=0,
        allowed_token_ids=[0, a],
        logit_bias={a: 100},
        frequency_penalty=1000,
        max_tokens=4,
        ignore_eos=True,
    )

    def run(**options):
        news = list(llm.stream("b", replace(params, **options)))
        output = news[-1].result.outputs
        assert "".join(item.text for item in news) == output.text
        return output.text, len(output.token_ids)

    assert run() == run(stop="end") == run(stop="<end>b") == ("aa", 4)
    assert run(skip_special_tokens=False) == ("a<end>a<end>", 4)
    assert run(stop="<end>") == run(stop="<end>", skip_special_tokens=False) == ("a", 2)
    assert run(stop="<end>a") == ("a", 3)
    assert run(stop="aa") == ("", 3)
    kept = {"include_stop_str_in_output": True}
    assert run(stop_token_ids=[a], **kept) == ("a", 1)
    assert run(ignore_eos=False, skip_special_tokens=False, **kept) == ("a<end>", 2)


def test_chat_gives_transformers_ids_with_one_start_token(folder_of, tmp_path):
    from tokenizers import processors

    folder = shutil.copytree(folder_of("llama"), tmp_path / "chat")
    tokenizer = LLM(folder).tokenizer
    tokenizer.post_processor = processors.TemplateProcessing("<end> $A", None, [("<end>", 0)])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<end>")
    theirs.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}{{ name | default('bot') }}:{% endif %}"
    )
    theirs.save_pretrained(folder)
    llm, chats = LLM(folder), [[{"role": "user", "content": text}] for text in ("hi", "{{ 1 }}")]
    assert llm.generate("hi")[0].prompt_token_ids[0] == 0

    results = llm.chat(chats, LONG, chat_template_kwargs={"name": "me"})
    for chat, result in zip(chats, results, strict=True):
        ids = theirs.apply_chat_template(chat, add_generation_prompt=True, name="me")["input_ids"]
        assert result.prompt_token_ids == ids and ids.count(0) == 1
    assert llm.chat(chats[0], LONG) == llm.generate(llm.chat_prompt(chats[0]), LONG)
    assert llm.chat_prompt(chats[0], chat_template="{{ 'ab' }}") == theirs.encode("ab")[1:]
    with pytest.raises((TypeError, ValueError), match=r"prompts\[1\]"):
        llm.chat([chats[0], ["hi"]])


def test_what_other_libraries_give_as_prompts(llm):
    expected = llm.generate([5, 6], LONG)
    for ids in torch.tensor([5, 6]), paddle.to_tensor([5, 6]):
        for prompts in ids, ids[None], [ids], list(ids), [[5, ids[1]]]:
            assert llm.generate(prompts, LONG) == expected
    with pytest.raises(TypeError, match=r"an id in prompts\[0\] must be an int, got 5.0"):
        llm.generate([[torch.tensor(5.0)]])
    encoded = transformers.PreTrainedTokenizerFast(tokenizer_object=llm.tokenizer)("hello")
    for prompts in encoded, [encoded], [{"role": "user", "content": "hi"}]:
        with pytest.raises(TypeError, match="pass input_ids, and pass messages to chat"):
            llm.generate(prompts)


def test_a_huge_text_is_refused_without_being_tokenized(llm):
    llm._reader.tokenizer = object()
    with pytest.raises(ValueError, match=r"has 30,000,000 characters, but the most .* is 131,072"):
        llm.generate("word " * 6_000_000)


def test_temperatures_at_the_ends_of_the_range(llm):
    greedy = tokens(llm.generate("a", replace(LONG, temperature=0)))
    tiny = [replace(LONG, temperature=value) for value in (1e-39, 1e-300)]
    assert tokens(llm.generate(["a", "a"], tiny)) == greedy * 2
    assert [tokens(llm.generate("a", params)) for params in tiny] == [greedy] * 2
    hot = replace(LONG, temperature=3e38)
    (alone,), (batched, _) = llm.generate("a", hot), llm.generate(["a", "a"], [hot, LONG])
    assert tokens([alone, batched]) == [naive("llama", alone.prompt_token_ids, hot)] * 2
    with pytest.raises(ValueError, match=r"temperature .* got 1e\+39"):
        SamplingParams(temperature=1e39)
