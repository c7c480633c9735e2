"""Generation on small random checkpoints."""

import contextlib
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from scipy.special import log_softmax

from fastdeploy import LLM, SamplingParams
from fastdeploy.engine._runner import Runner
from fastdeploy.models import GPTModel, TransformerConfig
from fastdeploy.ops.gpu import sample
from tests.models import oracle

PROMPTS = ["a", "to be or not to be or not to", "ab" * 20, "héllo 世界", [7, 8, 9, 7, 8], "xyz"]
LONG = SamplingParams(max_tokens=24, seed=1, ignore_eos=True)
MIXED = [
    replace(LONG, temperature=0),
    replace(LONG, temperature=0.3, top_k=3, max_tokens=9),
    replace(LONG, top_p=0.7, repetition_penalty=1.4, seed=2),
    replace(LONG, min_p=0.2, max_tokens=1),
    replace(LONG, allowed_token_ids=[7, 8, 9], frequency_penalty=0.2, presence_penalty=-0.5),
    replace(LONG, allowed_token_ids=[0, 5, 6], logit_bias={0: 9}, min_tokens=17, ignore_eos=False),
]


def tokens(results):
    return [result.outputs.token_ids for result in results]


@contextlib.contextmanager
def steps_of_runner():
    """Yields a list, which gets each step's numbers of tokens and of rows of logits."""
    steps, real = [], Runner._step

    def noting(runner, chunks, *rest):
        tensors, drawn = real(runner, chunks, *rest)
        rows = tensors[1].shape[0] if drawn else 0
        steps.append(SimpleNamespace(tokens=sum(map(len, chunks)), rows=rows))
        return tensors, drawn

    with mock.patch.object(Runner, "_step", noting):
        yield steps


def naive(kind, prompt, params):
    """transformers on the whole text for each token, and `sample` on that one row."""
    new = []
    while len(new) < params.max_tokens and (params.ignore_eos or 0 not in new):
        logits = oracle.logits(oracle.shared_model(kind), [prompt + new])[:, -1]
        for token, bias in params.logit_bias.items():
            logits[0, token] += bias
        if params.allowed_token_ids:
            logits[0, np.setdiff1d(range(oracle.VOCAB), params.allowed_token_ids)] = -np.inf
        if len(new) < params.min_tokens:
            logits[0, 0] = -np.inf
        names = (
            "temperature top_k top_p min_p repetition_penalty frequency_penalty presence_penalty"
        )
        new += sample(
            logits,
            **{name: getattr(params, name) for name in names.split()},
            seed=np.array([params.seed]),
            position=len(prompt + new) - 1,
            prompt_ids=np.array([prompt]),
            output_ids=np.array([[-1, *new]]),
        ).tolist()
    return new


@pytest.mark.parametrize("kind", oracle.KINDS)
def test_every_schedule_gives_the_tokens_of_a_naive_loop(kind, folder_of):
    llm = LLM(folder_of(kind))
    results = llm.generate(PROMPTS, MIXED)
    expected = [naive(kind, r.prompt_token_ids, p) for r, p in zip(results, MIXED, strict=True)]
    assert tokens(results) == expected
    assert [result.prompt for result in results] == PROMPTS
    assert [result.outputs.finish_reason for result in results] == ["length"] * 5 + ["stop"]

    schedules = [(1, 512, 0), (2, 512, 0), (3, 7, 0), (6, 2, 0)]
    if kind in ("gpt2", "llama"):
        schedules += [(1, 512, 1), (6, 512, 4), (3, 7, 32)]
    for llm.max_num_seqs, llm.max_num_batched_tokens, llm.num_draft_tokens in schedules:
        assert llm.generate(PROMPTS, MIXED) == results


def test_penalties_hold_over_a_long_history(llm):
    params = replace(
        LONG, max_tokens=300, temperature=0, presence_penalty=1e4, frequency_penalty=1e4
    )
    (new,) = tokens(llm.generate("a", params))
    assert sorted(new[: oracle.VOCAB]) == list(range(oracle.VOCAB))
    assert len(set(new[oracle.VOCAB :])) == 300 - oracle.VOCAB


def test_speculation_saves_steps_and_stops_in_the_right_place(llm):
    llm.num_draft_tokens = 4
    (a,) = llm.tokenizer.encode("a").ids
    params = replace(LONG, allowed_token_ids=[a])
    news = list(llm.stream("a" * 20, params))
    assert [len(item.token_ids) for item in news] == [1, 5, 5, 5, 5, 3]
    (result,) = llm.generate("a" * 20, replace(params, stop="aaa"))
    assert (result.outputs.token_ids, result.outputs.text) == ([a] * 3, "")


def test_speculation_is_refused_for_recurrent_layers(folder_of):
    with pytest.raises(ValueError, match="needs a model without Mamba layers"):
        LLM(folder_of("nemotron_h"), num_draft_tokens=2)
    config = TransformerConfig(
        1, 16, 2, linear_attention_layers=(0,), linear_num_key_heads=1, linear_num_value_heads=1
    )
    with pytest.raises(ValueError, match="or Gated DeltaNets"):
        LLM(GPTModel(config, vocab_size=10, max_sequence_length=8), num_draft_tokens=2)


def test_batching_is_continuous_and_the_head_sees_only_last_rows(llm):
    llm.max_num_seqs = 2
    params = [replace(LONG, max_tokens=count) for count in (5, 2, 2)]
    with steps_of_runner() as steps:
        order = [item.index for item in llm.stream(["first", "second", "third"], params)]
    assert order == [0, 1, 0, 1, 0, 2, 0, 2, 0]
    assert [step.rows for step in steps] == [2, 2, 2, 2, 1]


def test_caches_are_made_once_and_written_in_place(folder_of):
    llm, seen = LLM(folder_of("nemotron_h"), max_num_seqs=2), []

    def note(layer, inputs):
        seen.append([tensor for cache in inputs[-1].caches.values() for tensor in cache])

    llm.model.decoder.register_forward_pre_hook(note)
    llm.generate(PROMPTS, MIXED)
    assert len({tuple(tensor.data_ptr() for tensor in step) for step in seen}) == 1
    assert len(seen) > 24


def test_seeds(llm):
    unseeded, runs = replace(LONG, seed=None), []
    for seed in 3, 3, 4:
        paddle.seed(seed)
        runs.append(tokens(llm.generate(["a", "a"], unseeded)))
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize("num_draft_tokens", [0, 3])
def test_logprobs(llm, num_draft_tokens):
    llm.num_draft_tokens = num_draft_tokens
    params = [replace(LONG, logprobs=count, temperature=2) for count in (3, None, 0, 1024)]
    results = llm.generate(PROMPTS[:4], params)
    assert tokens(results) == tokens(llm.generate(PROMPTS[:4], params[1]))
    assert results[1].outputs.logprobs is None
    for index in 0, 2, 3:
        prompt, output = results[index].prompt_token_ids, results[index].outputs
        logits = oracle.logits(oracle.shared_model("llama"), [prompt + output.token_ids[:-1]])
        rows = log_softmax(logits[0, len(prompt) - 1 :].astype("float64"), axis=1)
        for row, token, got in zip(rows, output.token_ids, output.logprobs, strict=True):
            assert got.logprob == pytest.approx(row[token], abs=1e-4)
            assert got.rank == 1 + (row > row[token]).sum()
            best = np.sort(row)[::-1][: params[index].logprobs]
            np.testing.assert_allclose(
                [list(got.top.values()), row[list(got.top)]], [best] * 2, atol=1e-4
            )


def test_stop_ids_and_strings(llm):
    letters = replace(LONG, allowed_token_ids=llm.tokenizer.encode("abcdefgh").ids, temperature=9)
    whole = llm.generate("a", letters)[0].outputs
    text, ids = whole.text, whole.token_ids

    def run(**options):
        news = list(llm.stream("a", replace(letters, **options)))
        output = news[-1].result.outputs
        assert "".join(item.text for item in news) == output.text
        assert [token for item in news for token in item.token_ids] == output.token_ids
        return output.text, output.token_ids, output.finish_reason

    first = ids.index(ids[9])
    assert run(stop_token_ids=[ids[9]]) == (text[:first], ids[: first + 1], "stop")
    assert run(stop=text[6:11]) == (text[:6], ids[:11], "stop")
    assert run(stop=[text[7:11], text[5:11], text[4:12]]) == (text[:5], ids[:11], "stop")
    assert run(stop=text[19:]) == (text[:19], ids, "stop")
    assert run(stop=text[19:] + "z") == (text, ids, "length")
    assert run(stop=text[6:11], min_tokens=10) == (text[:6], ids[:11], "stop")
    assert run(stop=text[6:11], min_tokens=11) == (text, ids, "length")


def test_the_end_of_the_context(folder_of):
    llm = LLM(folder_of("gpt2"))
    for llm.num_draft_tokens in 0, 4:
        results = llm.generate(
            ["a" * 95, "a" * 80], replace(LONG, max_tokens=10**12, allowed_token_ids=[5])
        )
        assert tokens(results) == [[5], [5] * 16]
        assert {result.outputs.finish_reason for result in results} == {"length"}


def test_progress(llm):
    llm.max_num_batched_tokens, calls = 16, []
    list(llm.stream(PROMPTS[2:], MIXED[2:], on_progress=lambda *call: calls.append(call)))
    done, totals = zip(*calls, strict=True)
    assert done[0] == 16 + 2  # the two shortest prompts are read at once, and draw a token each
    assert list(done) == sorted(set(done)) and set(totals) == {done[-1]}


def test_forms_of_prompts(llm):
    expected = llm.generate([[5, 6]], LONG)
    for form in [5, 6], [(5, 6)], np.array([[5, 6]]), [np.int32([5, 6])], paddle.to_tensor([5, 6]):
        assert llm.generate(form, LONG) == expected
    assert llm.generate(iter(["ab"]), LONG) == llm.generate("ab", [LONG])
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("", {}, ValueError, r"prompts\[1\] is empty"),
        ([], {}, ValueError, r"prompts\[1\] is empty"),
        ("b" * 400, {}, ValueError, r"prompts\[1\] \('bbb.*has 400 tokens, .* context of 400"),
        ([1, 260], {}, ValueError, r"an id in prompts\[1\] must be from 0 to 259, got 260"),
        ([1.0], {}, TypeError, r"an id in prompts\[1\] must be an int"),
        (b"bytes", {}, TypeError, r"prompts\[1\] must be text or a list of ids"),
        ("a\udc80", {}, ValueError, r"prompts\[1\] is not valid Unicode at character 1"),
        ("a", {"logit_bias": {260: 1}}, ValueError, r"prompts\[1\]: an id in logit_bias"),
        (
            "a",
            {"allowed_token_ids": [300]},
            ValueError,
            r"prompts\[1\]: an id in allowed_token_ids",
        ),
    ],
    ids=range(9),
)
def test_bad_prompts_are_refused_before_any_work(llm, prompt, options, error, message):
    with pytest.raises(error, match=message):
        llm.stream(["fine", prompt], [LONG, SamplingParams(**options)])


def test_bad_calls(llm):
    with pytest.raises(ValueError, match="2 prompts but 1 SamplingParams"):
        llm.generate(["a", "b"], [LONG])
    with pytest.raises(TypeError, match="expected SamplingParams"):
        llm.generate("a", {"max_tokens": 1})
    llm.max_num_seqs = 0
    with pytest.raises(ValueError, match="max_num_seqs must be 1 or more"):
        llm.generate("a")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"min_p": "0"},
        {"repetition_penalty": 0},
        {"seed": 2**64},
        {"max_tokens": 0},
        {"min_tokens": 17, "max_tokens": 16},
        {"stop": [""]},
        {"stop_token_ids": 3},
        {"stop_token_ids": [-1]},
        {"allowed_token_ids": []},
        {"logit_bias": {1: math.inf}},
        {"logprobs": 1025},
        {"prompt_logprobs": -1},
        {"n": 0},
        {"json_schema": 3},
        {"regex": "a", "choices": ["a"]},
        {"choices": []},
        {"choices": [1]},
        {"bad_words": [""]},
        {"no_repeat_ngram_size": -1},
    ],
    ids=str,
)
def test_bad_sampling_params(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        SamplingParams(**options)


def test_ids_need_no_tokenizer(llm, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "bare")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not valid JSON"):
        LLM(folder)
    (folder / "tokenizer.json").unlink()
    bare = LLM(folder)
    assert tokens(bare.generate([5, 6], LONG)) == tokens(llm.generate([5, 6], LONG))
    with pytest.raises(ValueError, match=r"prompts\[0\] is text, but .* no tokenizer\.json"):
        bare.generate("a")
