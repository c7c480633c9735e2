"""Requests that come and go, through `LLM.engine()`."""

import copy
import math
import random
import threading
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest

from fastdeploy import LLM, SamplingParams
from fastdeploy.engine import EngineStats
from fastdeploy.engine._staging import Staging
from tests.engine.test_generate import LONG, MIXED, PROMPTS


def finish(engine):
    results = {}
    while engine.has_unfinished_requests():
        results |= {item.request_id: item.result for item in engine.step() if item.result}
    return results


def blocks_held(engine):
    return engine._loop.scheduler.blocks.num_held


def test_requests_join_between_steps(llm):
    engine, ids = llm.engine(), []
    assert not engine.has_unfinished_requests() and engine.step() == []
    results = {}
    for prompt, params in zip(PROMPTS, MIXED, strict=True):
        ids.append(engine.add_request(prompt, params))
        results |= {item.request_id: item.result for item in engine.step() if item.result}
    results |= finish(engine)
    assert [results[each] for each in ids] == llm.generate(PROMPTS, MIXED)


def test_bad_requests_are_refused_when_added(llm):
    engine = llm.engine()
    with pytest.raises(ValueError, match="the prompt is empty"):
        engine.add_request("")
    with pytest.raises(TypeError, match="expected SamplingParams"):
        engine.add_request("a", {"n": 2})
    assert not engine.has_unfinished_requests()


def test_an_impossible_request_ends_alone(llm):
    engine = llm.engine()
    healthy = engine.add_request("a", LONG)
    hopeless = engine.add_request(
        "b", replace(LONG, allowed_token_ids=[3], logit_bias={3: -math.inf})
    )
    results = finish(engine)
    assert [results[healthy]] == llm.generate("a", LONG)
    output = results[hopeless].outputs
    assert (output.finish_reason, output.token_ids) == ("error", [])
    assert "no token can be drawn" in output.error


def test_nan_logits_end_only_their_request(folder_of):
    llm = LLM(folder_of("llama"))
    expected = llm.generate([5, 6], replace(LONG, allowed_token_ids=[5, 6]))
    llm.model.embedding.word_embeddings.weight[9] = math.nan
    engine = llm.engine()
    for params in LONG, replace(LONG, prompt_logprobs=0, max_tokens=0, n=2):
        engine.add_request([5, 9, 6], params)
    engine.add_request([5, 6], replace(LONG, allowed_token_ids=[5, 6]))
    results = finish(engine)
    assert [each.finish_reason for i in (0, 1) for each in results[i].completions] == ["error"] * 3
    assert [results[2]] == expected and blocks_held(engine) == 0


def test_abort_gives_the_text_so_far(llm):
    engine = llm.engine()
    request = engine.add_request("a", LONG)
    tokens = [token for _ in range(3) for item in engine.step() for token in item.token_ids]
    for target in request, request, 99:  # a second abort, or one of no request, does nothing
        engine.abort(target)
    (item,) = engine.step()
    assert (item.result.outputs.finish_reason, item.result.outputs.token_ids) == ("abort", tokens)
    assert len(tokens) == 3 and not engine.has_unfinished_requests()


def test_10000_aborts_leak_no_block(llm):
    llm.max_num_seqs, llm.max_num_batched_tokens, llm.num_cache_tokens = 20, 100, 512
    engine, stages = llm.engine(), set()
    for batch in range(250):
        requests = [engine.add_request([batch, i, *[7] * 9], LONG) for i in range(40)]
        engine.step()
        running = engine._loop.scheduler.running
        stages |= {sequence.is_decoding for sequence in running}
        assert 0 < len(running) < len(requests) and blocks_held(engine) > 0
        for request in requests:
            engine.abort(request)
        reasons = [result.outputs.finish_reason for result in finish(engine).values()]
        assert reasons == ["abort"] * 40 and blocks_held(engine) == 0
    assert stages == {True, False}


@pytest.mark.parametrize("kind", ["llama", "nemotron_h"])
def test_a_step_that_fails_half_way_loses_nothing(folder_of, kind):
    llm = LLM(folder_of(kind))
    engine = llm.engine()
    ids = [engine.add_request(*each) for each in zip(PROMPTS[:3], MIXED[:3], strict=True)]
    engine.step()
    with mock.patch.object(Staging, "fetch", side_effect=OSError), pytest.raises(OSError):
        engine.step()
    results = finish(engine)
    assert [results[each] for each in ids] == llm.generate(PROMPTS[:3], MIXED[:3])


def test_threads_add_while_others_step(llm):
    engine, ids, results = llm.engine(), {}, {}

    def serve(index):
        ids[index] = engine.add_request(PROMPTS[index], MIXED[index])
        results.update(finish(engine))

    threads = [threading.Thread(target=serve, args=[index]) for index in range(len(PROMPTS))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[ids[index]] for index in sorted(ids)] == llm.generate(PROMPTS, MIXED)


def random_request(rng):
    stem = rng.choice([[], [3, 4] * 9, [3, 4] * 9 + [9] * 13])
    prompt = stem + [rng.randrange(3, 7) for _ in range(rng.randint(1, 9))]
    extras = [
        {"temperature": 0},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.1},
        {"allowed_token_ids": [0, 3, 4], "min_tokens": 1},
        {"regex": "(ab|c){3,9}"},
        {"no_repeat_ngram_size": 2, "allowed_token_ids": [3, 4, 5]},  # it runs out of tokens
        {"n": 3},
        {"prompt_logprobs": 1, "n": 2},
        {"stop": ["ab", "ba"], "regex": "[abc]+"},
    ]
    options = {"seed": rng.randrange(9), "max_tokens": rng.randint(1, 14), "logprobs": 1}
    return prompt, SamplingParams(**options, **rng.choice(extras))


@pytest.mark.parametrize(
    ("kind", "drafts", "draft_kind", "actions"),
    [
        ("llama", 0, None, 3000),
        ("gpt2", 3, None, 3000),
        ("llama", 2, "gpt2", 3000),
        ("nemotron_h", 0, None, 1000),
    ],
)
def test_a_storm(folder_of, kind, drafts, draft_kind, actions):
    """Random adds, aborts and steps, with shared prefixes and a tight cache."""
    rng, draft_model = random.Random(0), draft_kind and folder_of(draft_kind)
    llm = LLM(folder_of(kind), num_draft_tokens=drafts, draft_model=draft_model)
    plain = copy.copy(llm)
    plain.num_draft_tokens = 0
    pool, solo = [random_request(rng) for _ in range(60)], []
    for request in pool:
        engine = plain.engine()
        engine.add_request(*request)
        solo += finish(engine).values()

    llm.max_num_seqs, llm.max_num_batched_tokens, llm.num_cache_tokens = 5, 11, 96
    engine, expected, seen = llm.engine(), {}, defaultdict(int)
    texts, tokens = defaultdict(str), defaultdict(list)
    while actions > 0 or engine.has_unfinished_requests():
        actions, chance = actions - 1, rng.random()
        if actions > 0 and chance < 0.25 and len(expected) < 8:
            choice = rng.randrange(len(pool))
            expected[engine.add_request(*pool[choice])] = solo[choice]
        elif chance > 0.97 and expected:
            engine.abort(rng.choice(list(expected)))
        else:
            before = list(engine._loop.scheduler.running)
            for item in engine.step():
                texts[item.request_id, item.completion] += item.text
                tokens[item.request_id, item.completion] += item.token_ids
                seen["accepted drafts"] += len(item.token_ids) > 1
                if item.result:
                    check(item, expected.pop(item.request_id), texts, tokens, seen)
            running = engine._loop.scheduler.running
            seen["set aside"] += sum(not s.finish_reason and s not in running for s in before)

    assert not expected and blocks_held(engine) == 0
    assert all(seen[event] for event in ["stop", "length", "abort", "error", "set aside"]), seen
    assert seen["cached"]
    assert bool(seen["accepted drafts"]) == bool(drafts)


def check(item, solo, texts, tokens, seen):
    seen["cached"] += item.result.num_cached_tokens
    for number, (got, whole) in enumerate(
        zip(item.result.completions, solo.completions, strict=True)
    ):
        seen[got.finish_reason] += 1
        key = item.request_id, number
        assert (texts[key], tokens[key]) == (got.text, got.token_ids)
        if got.finish_reason == "abort":
            assert got.logprobs == whole.logprobs[: len(got.token_ids)]
        else:
            assert got == whole and item.result.prompt_logprobs == solo.prompt_logprobs


def test_stats(llm):
    llm.max_num_seqs, llm.num_cache_tokens = 2, 160
    engine = llm.engine()
    for _ in range(3):
        engine.add_request("a" * 5, replace(LONG, n=2, max_tokens=2))
    assert engine.stats() == EngineStats(0, 3, 0, 10, 0)
    engine.step()
    assert engine.stats() == EngineStats(2, 1, 2, 10, 1)
    finish(engine)
    engine.step()
    assert engine.stats() == EngineStats(0, 0, 0, 10, 6)


def test_news_has_the_scores_and_the_end_of_each_completion(llm):
    llm.num_draft_tokens = 3
    params = replace(LONG, n=3, logprobs=1, allowed_token_ids=[5, 6], stop="%%%%")
    news = list(llm.stream([5, 6] * 4, params))
    assert any(len(item.token_ids) > 1 for item in news)
    assert all(len(item.logprobs) == len(item.token_ids) for item in news)
    for number, whole in enumerate(news[-1].result.completions):
        *others, last = own = [item for item in news if item.completion == number]
        assert [score for item in own for score in item.logprobs] == whole.logprobs
        assert last.finish_reason == whole.finish_reason
        assert not any(item.finish_reason for item in others)
    assert next(llm.stream("a")).logprobs is None


def test_errors_can_be_results(llm):
    hopeless = replace(LONG, allowed_token_ids=[3], logit_bias={3: -math.inf})
    prompts, params = ["a", "b", "", None, "c"], [LONG, hopeless, replace(LONG, n=2), LONG, LONG]
    first, *failed, last = llm.generate(prompts, params, on_error="return")
    assert [first, last] == llm.generate(["a", "c"], LONG)
    causes = "no token can be drawn", "prompts[2] is empty", "prompts[3] must be text"
    for result, cause, count in zip(failed, causes, [1, 2, 1], strict=True):
        assert [each.finish_reason for each in result.completions] == ["error"] * count
        assert cause in result.outputs.error
    options = {"chat_template": "{{ messages[0].content }}", "on_error": "return"}
    good, bad = llm.chat([[{"role": "user", "content": "a"}], [3]], LONG, **options)
    assert good.outputs == first.outputs and "prompts[1]" in bad.outputs.error
    with pytest.raises(ValueError, match="on_error must be 'raise' or 'return', got 'skip'"):
        llm.stream("a", on_error="skip")


@pytest.mark.parametrize("copies", [1, 3])
def test_a_short_prompt_passes_long_ones_and_cannot_starve_them(llm, copies):
    llm.max_num_batched_tokens = 16
    engine, once = llm.engine(), replace(LONG, max_tokens=1)
    long = {engine.add_request([7] * 200 + [last], once) for last in range(copies)}
    for number in range(200 // 8 + 3):
        short = engine.add_request([number] * 5, once)
        done = {item.request_id for item in engine.step()}
        assert short in done
        long -= done
    assert not long
