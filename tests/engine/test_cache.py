"""The cache changes how much is computed, and never what comes out."""

import copy
import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fastdeploy import LLM
from fastdeploy.devices import Device
from fastdeploy.engine._blocks import BLOCK_SIZE
from tests.engine.test_generate import LONG, MIXED, PROMPTS, steps_of_runner

EXACT = replace(LONG, max_tokens=6, logprobs=2)  # log-probabilities show every bit of a fault
IDS = np.random.default_rng(0).integers(1, 260, 5 * BLOCK_SIZE).tolist()


def cold(llm, prompts, params):
    """Each prompt alone, on an empty cache."""
    return [copy.copy(llm).generate([prompt], params)[0] for prompt in prompts]


def tokens_read(llm, work):
    with steps_of_runner() as steps:
        work()
    return sum(step.tokens for step in steps)


@pytest.mark.parametrize(
    ("prompt", "blocks"),
    [
        (IDS, 4),  # the same prompt, which ends on a block's edge
        (IDS[:-1], 4),
        ([*IDS, 7], 5),
        ([*IDS[:-1], 0], 4),
        ([*IDS[:-1], 0, 7], 4),
        (IDS[: 2 * BLOCK_SIZE + 1], 2),
        ([0, *IDS[1:]], 0),  # later blocks have the same ids, after another start
        (IDS[BLOCK_SIZE:], 0),
    ],
    ids=range(8),
)
def test_a_cached_prefix_gives_the_cold_result(llm, prompt, blocks):
    assert llm.generate(IDS, EXACT)[0].num_cached_tokens == 0
    (result,) = llm.generate(prompt, EXACT)
    assert result.num_cached_tokens == blocks * BLOCK_SIZE
    assert [result] == cold(llm, [prompt], EXACT)


def test_generated_tokens_are_cached_too(llm):
    (first,) = llm.generate(IDS[:3], LONG)
    prompt = first.prompt_token_ids + first.outputs.token_ids + [5]
    (second,) = llm.generate(prompt, EXACT)
    assert second.num_cached_tokens == len(prompt) - 2  # the last one drawn was never read
    assert [second] == cold(llm, [prompt], EXACT)


def test_a_block_that_is_not_full_goes_to_one_request_with_the_same_ids(llm):
    start = IDS[: BLOCK_SIZE + 3]
    llm.generate(start, replace(EXACT, max_tokens=1))
    prompts = [[*start[:-1], 0, 1], start, [*start, 2], [*start, 3]]
    results = llm.generate(prompts, EXACT)
    assert [result.num_cached_tokens - BLOCK_SIZE for result in results] == [0, 0, 3, 0]
    assert results == cold(llm, prompts, EXACT)


def test_prompts_of_one_call_read_their_common_start_once(llm):
    prompts = [[*IDS, last] for last in range(4)]
    assert (
        tokens_read(llm, lambda: llm.generate(prompts, replace(LONG, max_tokens=1))) == len(IDS) + 4
    )


def test_a_cached_prefix_hides_no_prompt_logprobs(llm):
    params = replace(EXACT, prompt_logprobs=1)
    llm.generate(IDS, EXACT)
    results = llm.generate(IDS, params)
    assert len(results[0].prompt_logprobs) == len(IDS) and results == cold(llm, [IDS], params)


@pytest.mark.parametrize("kind", ["llama", "nemotron_h"])
def test_endings_are_scored_after_one_reading_of_their_context(folder_of, kind):
    llm = LLM(folder_of(kind))
    llm.max_num_batched_tokens, start = 32, len(IDS) + 1
    prompts = [[*IDS, 1, first, 2, 3] for first in range(8)]
    params, results = replace(EXACT, max_tokens=0, prompt_logprobs=1), []
    endings = replace(params, prompt_logprobs_from=start)
    assert tokens_read(llm, lambda: results.extend(llm.generate(prompts, endings))) == len(IDS) + 32
    for result, whole in zip(results, cold(llm, prompts, params), strict=True):
        assert result.prompt_logprobs == [None] * start + whole.prompt_logprobs[start:]
    past_the_end = replace(LONG, prompt_logprobs_from=9)
    assert llm.generate([1, 2], past_the_end)[0].prompt_logprobs == [None, None]


@pytest.mark.parametrize("kind", ["llama", "nemotron_h"])
def test_prefixes_are_shared_only_under_one_salt(folder_of, kind):
    llm = LLM(folder_of(kind))
    salts = [None, "a", "b", "", "a", None]
    results = llm.generate([IDS] * len(salts), [replace(EXACT, cache_salt=salt) for salt in salts])
    assert [result.num_cached_tokens // BLOCK_SIZE for result in results] == [0, 0, 0, 0, 4, 4]
    assert all(result == results[0] for result in results)


def test_turning_it_off_still_reads_a_prompt_once_for_all_its_completions(llm):
    llm.enable_prefix_caching, prompt = False, [*IDS, 1]
    llm.generate(prompt)
    assert llm.generate(prompt)[0].num_cached_tokens == 0
    for llm.max_num_seqs in 8, 1:
        read = tokens_read(llm, lambda: llm.generate(prompt, replace(LONG, n=4, max_tokens=1)))
        assert read == len(prompt) + 3


def test_blocks_do_not_outlive_their_weights(llm):
    before = llm.generate(IDS, EXACT)
    weight = llm.model.decoder.layers[0].self_attention.qkv_proj.weight
    llm.generate(IDS, EXACT)
    for _ in range(2):  # through a reference that was taken before the last call
        weight.set_value(weight * 0.5)
        after = llm.generate(IDS, EXACT)
        assert after != before and after == cold(llm, [IDS], EXACT)
        before = after
    del weight
    assert llm.generate(IDS, EXACT)[0].num_cached_tokens == 4 * BLOCK_SIZE

    llm.model.load_state_dict({k: v * 0.9 for k, v in llm.model.state_dict().items()})
    assert llm.generate(IDS, EXACT) == cold(llm, [IDS], EXACT) != before


def test_a_request_that_spans_a_change_of_weights_leaves_nothing_to_find(llm):
    news = llm.stream(IDS, LONG)
    next(news)
    llm.model.load_state_dict({k: v * 0.9 for k, v in llm.model.state_dict().items()})
    prompt = IDS + list(news)[-1].result.outputs.token_ids
    assert llm.generate(prompt, EXACT)[0].num_cached_tokens == 0


def test_the_least_recently_used_go_first(llm):
    llm.num_cache_tokens = 9 * BLOCK_SIZE
    a, b, c = ([first] * (2 * BLOCK_SIZE + 1) for first in (1, 2, 3))

    def cached(prompt):
        return llm.generate(prompt, replace(LONG, max_tokens=1))[0].num_cached_tokens // BLOCK_SIZE

    assert [cached(prompt) for prompt in (a, b, c, a)] == [0, 0, 0, 2]
    cached([4] * len(a))
    assert [cached(prompt) for prompt in (a, c, b)] == [2, 2, 0]


@pytest.mark.parametrize(("kind", "drafts"), [("llama", 0), ("gpt2", 3), ("nemotron_h", 0)])
def test_requests_that_are_set_aside_keep_their_penalties_and_seeds(folder_of, kind, drafts):
    llm = LLM(folder_of(kind), num_draft_tokens=drafts, enable_prefix_caching=False)
    results = []

    def run():
        results.append(llm.generate(PROMPTS, MIXED))

    roomy, llm.num_cache_tokens = tokens_read(llm, run), 64
    assert tokens_read(llm, run) > roomy
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", ["llama", "nemotron_h"])
def test_the_default_cache_grows_and_keeps_what_it_holds(folder_of, kind):
    llm = LLM(folder_of(kind), max_num_seqs=20, max_num_batched_tokens=700)
    prompts = np.random.default_rng(1).integers(1, 260, (20, 300)).tolist()
    params, results = replace(EXACT, max_tokens=12), []
    assert tokens_read(llm, lambda: results.extend(llm.generate(prompts, params))) == 20 * 311
    assert results[::6] == cold(llm, prompts[::6], params)


def test_a_request_that_could_never_fit_is_refused(llm):
    llm.num_cache_tokens = 50
    with pytest.raises(ValueError, match=r"prompts\[1\] has 40 tokens and may add 10, .* holds 48"):
        llm.stream(["a", IDS[:40]], replace(LONG, max_tokens=10))
    for most in 9, None:
        assert len(llm.generate(IDS[:40], replace(LONG, max_tokens=most))[0].outputs.token_ids) == 9


def test_a_cache_that_does_not_fit_in_memory(llm):
    llm.num_cache_tokens, empty = 2**31, Device.empty
    # As a large model's would be. Some systems grant any size that is merely too large for them.
    with (
        mock.patch.object(Device, "empty", lambda d, shape, kind: empty(d, [2**20, *shape], kind)),
        pytest.raises(MemoryError, match=r"2,147,483,648 tokens does not fit .* num_cache_tokens"),
    ):
        llm.generate("a")
    llm.num_cache_tokens = None
    assert llm.generate("a", EXACT) == cold(llm, ["a"], EXACT)


def test_an_llm_can_be_copied_after_use(llm):
    params = replace(EXACT, regex="[a-z]+")
    template = {"chat_template": "{{ messages[0].content }}"}
    expected = llm.chat([{"role": "user", "content": "hi"}], params, **template)
    for other in copy.deepcopy(llm), pickle.loads(pickle.dumps(llm)):
        assert other.chat([{"role": "user", "content": "hi"}], params, **template) == expected
