"""`LLM` on two and four real ranks, against one."""

import os
from dataclasses import replace

import paddle
import paddle.distributed as dist
import pytest

from fastdeploy import LLM, SamplingParams
from tests.distributed.launch import call_on_ranks

OPTIONS = {
    "gpt2": {"n_head": 4},
    "llama": {"num_attention_heads": 8},
    "nemotron_h": {"n_groups": 4},
}
BASE = SamplingParams(max_tokens=8, seed=1, ignore_eos=True)
PARAMS = [
    replace(BASE, temperature=0, logprobs=2, prompt_logprobs=1),
    replace(BASE, top_k=5, repetition_penalty=1.3, n=2, bad_words="ab"),
    replace(BASE, top_p=0.8, seed=None),
    replace(BASE, regex="(ab)+", logit_bias={0: -5}),
]
PROMPTS = ["to be or not to be", "a", "to be or not to be or", "abab"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    # Imported here, since the ranks import this module and need no transformers.
    from tests.engine.conftest import byte_tokenizer
    from tests.models import oracle

    folders = {kind: tmp_path_factory.mktemp(kind) for kind in OPTIONS}
    for kind, options in OPTIONS.items():
        oracle.random_model(kind, **options).save_pretrained(folders[kind])
        byte_tokenizer().save(str(folders[kind] / "tokenizer.json"))
    return folders


def split(folder, **options):
    return LLM(folder, tensor_parallel_size=dist.get_world_size(), **options)


def generate(folder, options):
    paddle.seed(dist.get_rank())  # a request without a seed gets the first rank's
    return split(folder, max_num_batched_tokens=16, **options).generate(PROMPTS, PARAMS)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", OPTIONS)
def test_every_rank_gives_one_ranks_tokens(folders, kind, size):
    options = {"gpt2": {"num_draft_tokens": 2}, "llama": {"draft_model": folders["gpt2"]}}
    results = call_on_ranks(generate, folders[kind], options.get(kind, {}), size=size)
    assert results == results[:1] * size
    expected = generate(folders[kind], {})
    for ours, theirs in zip(results[0], expected, strict=True):
        assert [c.token_ids for c in ours.completions] == [c.token_ids for c in theirs.completions]
    ours, theirs = (
        r.prompt_logprobs[1:] + r.outputs.logprobs for r in (results[0][0], expected[0])
    )
    for got, wanted in zip(ours, theirs, strict=True):
        assert got.logprob == pytest.approx(wanted.logprob, abs=1e-4)
        assert got.top == pytest.approx(wanted.top, abs=1e-4)


def chat_twice(folder):
    llm, params, prompt = split(folder), replace(BASE, logprobs=1), list(range(1, 100))
    (first,) = llm.generate(prompt, params)
    prompts = [[*prompt, *first.outputs.token_ids, 5], [*prompt[:-5], 7]]
    results, llm.enable_prefix_caching = llm.generate(prompts, params), False
    assert results == llm.generate(prompts, params)
    return [result.num_cached_tokens for result in results]


def test_every_rank_goes_on_from_its_share_of_a_saved_state(folders):
    assert call_on_ranks(chat_twice, folders["nemotron_h"], size=2) == [[106, 80]] * 2


def disagree(folder):
    llm, rank = split(folder), dist.get_rank()
    expected = llm.generate("a", BASE)
    with pytest.raises(ValueError, match=r"checksum of prompts\[0\] must be the same"):
        llm.generate("ab"[rank], BASE)
    with pytest.raises(ValueError, match="sampling_params must be the same"):
        llm.generate("a", replace(BASE, max_tokens=3 + rank))
    with pytest.raises(ValueError, match=r"prompts\[0\] is empty"):
        llm.generate("a" * rank, BASE)
    with pytest.raises(ValueError, match="the call must be the same"):
        llm.generate(["a"] * (1 + rank), BASE)
    assert llm.generate("a", BASE) == expected
    llm.max_num_batched_tokens = 2 + rank
    with pytest.raises(ValueError, match="the batch's checksum must be the same"):
        llm.generate("abcdef", BASE)


def test_ranks_that_disagree_all_get_an_error(folders):
    call_on_ranks(disagree, folders["llama"], size=2)


def lose_a_rank(folder):
    news = split(folder).stream("a", BASE)
    next(news)
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError) as caught:
        list(news)
    return str(caught.value)


def test_a_rank_that_dies_in_mid_run_gives_the_other_an_error(folders):
    (message,) = call_on_ranks(lose_a_rank, folders["llama"], size=2, dying=1)
    assert "rank" in message
