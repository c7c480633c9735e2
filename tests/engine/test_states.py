"""Models with recurrent states go on from saved ones, with the bits of a fresh reading."""

import math
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fastdeploy import LLM
from tests.emulator import arrays
from tests.emulator.device import emulated_llm
from tests.engine.test_cache import EXACT, cold, tokens_read
from tests.engine.test_engine import blocks_held, finish

IDS = np.random.default_rng(0).integers(1, 260, 200).tolist()


@pytest.fixture
def llm(folder_of):
    return LLM(folder_of("nemotron_h"), framework="numpy")


def chat(llm, length=100):
    """A turn, one that repeats its reply, and one that lacks its prompt's last tokens."""
    (first,) = llm.generate(IDS[:length], EXACT)
    prompts = [IDS[:length] + first.outputs.token_ids + [5, 6], [*IDS[: length - 5], 7, 8]]
    return prompts, [llm.generate(prompt, EXACT)[0] for prompt in prompts]


def cached(results):
    return [result.num_cached_tokens for result in results]


@pytest.mark.parametrize("framework", ["paddle", "torch", "numpy"])
@pytest.mark.parametrize(("kind", "length"), [("mamba2", 107), ("nemotron_h", 100)])
def test_a_next_turn_reads_only_what_is_new(folder_of, kind, length, framework):
    llm = LLM(folder_of(kind), framework=framework)
    prompts, results = chat(llm, length)
    assert cached(results) == [length + 5, 80]
    assert results == cold(llm, prompts, EXACT)


def test_on_the_cuda_kernels(folder_of):
    llm = emulated_llm(folder_of("nemotron_h"), "small", dtype="bfloat16", batch_invariant=True)
    with arrays.counting() as counts:
        prompts, results = chat(llm, 80)
    assert cached(results) == [85, 64] and counts["graph_launches"]
    llm.enable_prefix_caching = False
    assert results == llm.generate(prompts, EXACT)


def test_another_salt_or_no_caching_finds_no_state(llm):
    (prompt, _), _ = chat(llm)
    assert cached(llm.generate(prompt, replace(EXACT, cache_salt="a"))) == [0]
    llm.enable_prefix_caching = False
    assert cached(chat(llm)[1]) == [0, 0]


def test_a_start_that_two_requests_had_serves_the_third(llm):
    prompts = [IDS[:70] + [own] * 60 for own in range(3)]
    results = [llm.generate(prompt, EXACT)[0] for prompt in prompts]
    assert cached(results) == [0, 0, 64] and results == cold(llm, prompts, EXACT)


@pytest.mark.parametrize("caches", [True, False])
def test_completions_read_their_prompt_once(llm, caches):
    llm.enable_prefix_caching, params, results = caches, replace(EXACT, n=4, max_tokens=1), []
    assert tokens_read(llm, lambda: results.extend(llm.generate(IDS[:99], params))) == 96 + 4 * 3
    llm.max_num_seqs = 1
    assert tokens_read(llm, lambda: results.extend(llm.generate(IDS[:99], params))) == 80 + 4 * 19
    assert results[0] == results[1]


def test_the_states_that_are_kept_fit_their_bytes(llm):
    with mock.patch("fastdeploy.engine._cache._SAVED_BYTES", 20_000):  # a state has 5,952
        llm.generate([1], EXACT)
    once = replace(EXACT, max_tokens=1)
    for first in range(5):
        llm.generate([first] * 3, once)
    assert cached(llm.generate([[first] * 4 for first in range(5)], once)) == [0, 0, 3, 3, 3]


def test_on_a_gpu_they_take_a_part_of_the_free_memory(folder_of):
    """A state has 5,952 bytes, and a block 2,048."""
    limits = {"max_num_seqs": 2, "gpu_memory_utilization": 1, "dtype": "float32"}
    llm = emulated_llm(folder_of("nemotron_h"), "small", **limits)
    with arrays.settings(free_bytes=(2 + 4 * 3) * 5952):
        cache = llm.engine()._loop.cache
    assert (cache.num_saved, cache.num_blocks) == (3, 9 * 5952 // 2048)


def test_a_request_that_failed_leaves_no_state(folder_of):
    llm = LLM(folder_of("nemotron_h"), max_num_batched_tokens=4)
    llm.model.embedding.word_embeddings.weight[9] = math.nan
    llm.generate([1, 2, 3, 4, 9, 5], replace(EXACT, prompt_logprobs=0), on_error="return")
    assert llm.generate([1, 2, 3, 4, 5], EXACT) == cold(llm, [[1, 2, 3, 4, 5]], EXACT)


def test_many_chats_in_a_tight_cache(llm):
    """They branch, are aborted, are set aside, and push out each other's blocks and states."""
    llm.max_num_seqs, llm.max_num_batched_tokens, llm.num_cache_tokens = 4, 40, 448
    rng, engine, texts, finished = random.Random(0), llm.engine(), [IDS[:90], IDS[90:]], []
    for step in range(600):
        if step % 5 == 0:
            text = rng.choice(texts[-6:])
            start = text[: rng.choice([len(text), len(text), len(text) - 3, 70])][:180]
            request = engine.add_request(start + rng.choices(IDS, k=rng.randint(1, 30)), EXACT)
        if rng.random() < 0.03:
            engine.abort(request)
        for result in filter(None, (item.result for item in engine.step())):
            texts.append(result.prompt_token_ids + result.outputs.token_ids)
            finished += [result] * (result.outputs.finish_reason == "length")
    finish(engine)
    assert blocks_held(engine) == 0
    assert {count % 16 > 0 for count in cached(finished) if count} == {True, False}
    llm.enable_prefix_caching = False
    assert finished == llm.generate([result.prompt for result in finished], EXACT)
