"""One LLM through interruptions, failures, threads and many requests."""

import itertools
import math
import os
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from fastdeploy import LLM
from fastdeploy.engine._loop import Loop
from tests.engine.test_generate import LONG, MIXED, PROMPTS, steps_of_runner


def with_ctrl_c_at(count, work):
    """Sends SIGINT as `work` enters its function number `count`, and says what became of it."""
    calls, dropped = itertools.count(), []

    def interrupt(frame, event, argument):
        if event == "call" and next(calls) == count:
            signal.raise_signal(signal.SIGINT)

    # A shell starts background jobs with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(sys, "unraisablehook", lambda lost: dropped.append(lost.exc_type)):
            try:
                sys.setprofile(interrupt)
                work()
            finally:
                sys.setprofile(None)
    except KeyboardInterrupt:
        assert not dropped
        return "raised"
    finally:
        signal.signal(signal.SIGINT, handler)
    was_sent = next(calls) > count
    # Python drops what a finalizer raises, such as a generator's. Nothing else may lose the signal.
    assert dropped == [KeyboardInterrupt] * was_sent
    return "dropped" if was_sent else "not sent"


@pytest.mark.parametrize(("kind", "drafts"), [("nemotron_h", 0), ("llama", 2)])
def test_ctrl_c_at_any_point(kind, drafts, folder_of):
    llm = LLM(folder_of(kind), max_num_seqs=2, num_draft_tokens=drafts)
    params = replace(LONG, max_tokens=3)
    expected, fates = llm.generate(PROMPTS[:3], params), Counter()

    def generate():
        assert llm.generate(PROMPTS[:3], params) == expected

    while not fates["not sent"]:
        bystander = llm.stream(PROMPTS[1], params)
        next(bystander)
        fates[with_ctrl_c_at(5 + 97 * fates.total(), generate)] += 1
        generate()
        assert [item.result for item in bystander if item.result] == expected[1:2]
    assert fates["raised"] > max(10, 5 * fates["dropped"])


@pytest.mark.parametrize("drafts", [0, 2])
def test_after_a_failed_or_abandoned_request(llm, drafts):
    llm.num_draft_tokens = drafts
    expected = llm.generate(PROMPTS, MIXED)
    unfinished = llm.stream(PROMPTS, MIXED)
    next(unfinished)
    hopeless = replace(LONG, allowed_token_ids=[3], logit_bias={3: -math.inf})
    with pytest.raises(RuntimeError, match=r"prompts\[1\]: no token can be drawn"):
        llm.generate(["a", "b"], [LONG, hopeless])
    assert llm.generate(PROMPTS, MIXED) == expected
    results = sorted((item.index, item.result) for item in unfinished if item.result)
    assert [result for _, result in results] == expected


def test_threads_share_an_llm(folder_of):
    llm = LLM(folder_of("nemotron_h"))
    with ThreadPoolExecutor(4) as pool:
        results = [result for (result,) in pool.map(llm.generate, PROMPTS, MIXED)]
    assert results == llm.generate(PROMPTS, MIXED)


def test_threads_share_steps(llm):
    """No step runs until all four threads have queued their prompts."""
    barrier, advance = threading.Barrier(4), Loop.advance
    waited = threading.local()

    def advance_together(loop):
        if not vars(waited).setdefault("already", False):
            waited.already = True
            barrier.wait()
        advance(loop)

    with (
        mock.patch.object(Loop, "advance", advance_together),
        steps_of_runner() as steps,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(llm.generate, "abcd", [LONG] * 4))
    assert [step.rows for step in steps] == [4] * LONG.max_tokens


def test_an_iterator_that_is_dropped_or_left_unread_holds_up_nobody(llm):
    llm.max_num_seqs = 1
    llm.stream([]).close()
    llm.stream("a").close()
    unread, dropped = llm.stream(["a"] * 50, replace(LONG, max_tokens=2)), llm.stream("b", LONG)
    next(unread), next(dropped)
    del dropped
    with steps_of_runner() as steps:
        llm.generate("c", replace(LONG, max_tokens=3))
    assert len(steps) == 3
    assert sum(item.result is not None for item in unread) == 50


@pytest.mark.skipif(not os.environ.get("FASTDEPLOY_TEST_LONG"), reason="set FASTDEPLOY_TEST_LONG=1")
@pytest.mark.parametrize(("kind", "drafts"), [("nemotron_h", 0), ("llama", 3)])
def test_memory_is_flat_over_2000_requests(kind, drafts, folder_of):
    llm = LLM(folder_of(kind), max_num_seqs=3, num_draft_tokens=drafts)
    params = [*MIXED[:3], replace(LONG, logprobs=2, max_tokens=4, stop="zz", seed=None)]

    def resident_after(requests):
        for number in range(0, requests, len(params)):
            llm.generate([f"{number} {prompt}" for prompt in PROMPTS[:4]], params)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before, blocks = resident_after(400), sys.getallocatedblocks()
    assert resident_after(2000) - before < 2**20
    assert sys.getallocatedblocks() - blocks < 2000  # under one object a request
