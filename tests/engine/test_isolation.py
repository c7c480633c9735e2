"""No request harms another: not by its size, its memory, a signal, a fork or a device."""

import contextlib
import gc
import itertools
import os
import pickle
import resource
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest

from fastdeploy import LLM
from fastdeploy.devices import Device
from fastdeploy.engine import RequestError
from fastdeploy.engine._runner import Runner
from tests.engine.test_engine import finish
from tests.engine.test_frameworks import SEEDERS
from tests.engine.test_generate import LONG, steps_of_runner, tokens
from tests.models import oracle, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_a_child(work):
    """Forks at once, and returns a function that gives the child's result or its error."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)  # against a hang
        try:
            os.write(writing, pickle.dumps(work()))
        except BaseException as error:
            os.write(writing, pickle.dumps(error))
        finally:
            os._exit(0)
    os.close(writing)

    def result():
        with open(reading, "rb") as pipe:
            data = pipe.read()
        assert os.waitpid(child, 0)[1] == 0
        return pickle.loads(data)

    return result


def pages(column):
    return int(Path("/proc/self/statm").read_text().split()[column]) * os.sysconf("SC_PAGE_SIZE")


def test_steps_leak_nothing(llm):
    """The leak that this is for was a list for each tensor, which the collector does not free."""
    params = replace(LONG, max_tokens=200, repetition_penalty=1.1, logprobs=1, seed=None)

    def blocks_after(calls):
        for _ in range(calls):
            llm.generate("a", params)
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(25)  # which fills the cache's index
    assert blocks_after(10) - before < 500  # of 2,000 steps


def test_a_handler_that_raises_at_any_line_harms_no_open_stream(llm):
    llm.max_num_seqs, params = 3, replace(LONG, max_tokens=6, stop="zz")
    expected, points = llm.generate("a", params), itertools.count(3, 7)

    def on_alarm(*_):
        raise TimeoutError

    def was_interrupted(point):
        lines = itertools.count()

        def trace(frame, event, argument):
            if next(lines) == point:
                signal.raise_signal(signal.SIGALRM)
            return trace

        try:
            sys.settrace(trace)
            llm.generate("bc", replace(LONG, max_tokens=2))
        except TimeoutError:
            pass
        finally:
            sys.settrace(None)
        return next(lines) > point

    before = signal.signal(signal.SIGALRM, on_alarm)
    try:
        while True:
            stream = llm.stream("a", params)
            news, reached = [next(stream)], was_interrupted(point := next(points))
            news += itertools.islice(stream, 20)
            assert [item.result for item in news if item.result] == expected, point
            assert "".join(item.text for item in news) == expected[0].outputs.text, point
            if not reached:
                break
    finally:
        signal.signal(signal.SIGALRM, before)
    assert point > 500


def test_ctrl_c_while_a_schema_compiles(llm):
    """llguidance lets Python's handlers run, and would turn what they raise into its own error."""
    schema = {"properties": {f"a{number}": {"type": "integer"} for number in range(30)}}
    llm.stream("a", replace(LONG, regex="a"))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for count in range(1, 300):
            params = replace(LONG, json_schema=schema | {"title": str(count)})
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, count * 2e-6)
                llm.stream("a", params)
                time.sleep(0.05)
                raise KeyboardInterrupt  # Python drops a signal that lands in a finalizer
    finally:
        signal.signal(signal.SIGALRM, before)


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    """A token takes 16 KB of cache, so the first cache takes 67 MB."""
    folder, sizes = tmp_path_factory.mktemp("wide"), {"head_dim": 256, "num_key_value_heads": 4}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 32768}
    oracle.random_model("llama", **sizes).save_pretrained(folder)
    return folder


def with_memory_left(llm, spare, work):
    def limited():
        llm.generate([1], replace(LONG, max_tokens=2))  # which starts the threads
        resource.setrlimit(resource.RLIMIT_AS, (pages(0) + spare, resource.RLIM_INFINITY))
        return work()

    return in_a_child(limited)()


def test_a_prompt_that_memory_cannot_hold_fails_alone(wide_heads):
    llm = LLM(wide_heads, framework="numpy")
    expected = llm.generate([5], LONG)

    def work():
        stream = llm.stream([5], LONG)
        next(stream)
        with pytest.raises(RequestError, match=r"prompts\[0\]: its 30,000 tokens do not") as caught:
            llm.generate([7] * 30_000)
        assert isinstance(caught.value, MemoryError)
        engine = llm.engine()
        ids = [engine.add_request(prompt, LONG) for prompt in ([7] * 30_000, [5])]
        results = finish(engine)
        assert results[ids[0]].outputs.finish_reason == "error"
        return [list(stream)[-1].result, results[ids[1]]]

    assert with_memory_left(llm, 400 << 20, work) == expected * 2


def test_prompts_queue_when_the_cache_cannot_grow(wide_heads):
    llm, params = LLM(wide_heads, framework="numpy", max_num_seqs=12), replace(LONG, max_tokens=14)
    prompts = np.random.default_rng(0).integers(1, 260, (12, 500)).tolist()

    def work():
        return llm.generate(prompts, params), llm._shared_loop().cache.num_blocks

    assert with_memory_left(llm, 50 << 20, work) == (llm.generate(prompts, params), 256)
    assert llm._shared_loop().cache.num_blocks > 256


def test_sequences_queue_when_their_states_cannot_grow(folder_of):
    llm, prompts = LLM(folder_of("nemotron_h"), max_num_seqs=12), list("abcdefghijkl")
    llm.generate("a")
    with mock.patch.object(Device, "empty", side_effect=MemoryError):
        results = llm.generate(prompts, LONG)
    assert results == llm.generate(prompts, LONG)


def test_a_step_that_runs_out_of_memory_ends_its_largest_request(llm):
    real, engine = Runner.run, llm.engine()

    def run(runner, chunks):
        if sum(map(len, chunks)) > 50:
            raise MemoryError
        return real(runner, chunks)

    ids = [engine.add_request(prompt, LONG) for prompt in ("a", "b" * 60)]
    with mock.patch.object(Runner, "run", run):
        results = finish(engine)
    assert [results[ids[0]]] == llm.generate("a", LONG)
    assert results[ids[1]].outputs.error == "its 60 tokens do not fit in memory"


@contextlib.contextmanager
def in_a_step(work):
    """Holds another thread in the middle of `work`'s first step."""
    entered, released, real = threading.Event(), threading.Event(), Runner.run

    def run(*arguments):
        if threading.current_thread() is thread:
            entered.set()
            released.wait()
        return real(*arguments)

    thread = threading.Thread(target=work)
    with mock.patch.object(Runner, "run", run):
        thread.start()
        entered.wait()
        try:
            yield
        finally:
            released.set()
            thread.join()


def test_only_a_step_waits_for_a_step(llm):
    engine = llm.engine()
    first = engine.add_request("a", LONG)
    with in_a_step(engine.step):
        second = engine.add_request("b", replace(LONG, regex="b+"))
        engine.abort(first)
        stats = engine.stats()
    assert (stats.running, stats.waiting, stats.steps) == (1, 1, 0)
    assert finish(engine).keys() == {first, second}


def test_a_fork_while_another_thread_generates(llm):
    expected, stream = llm.generate("a", LONG), llm.stream("c", LONG)
    with in_a_step(lambda: llm.generate("b", LONG)):
        assert in_a_child(lambda: llm.generate("a", LONG))() == expected
        assert "forked during a step" in str(in_a_child(lambda: list(stream))())


@pytest.mark.parametrize("framework", SEEDERS)
def test_children_draw_texts_of_their_own_unless_they_seed(framework, folder_of):
    llm, unseeded = LLM(folder_of("llama"), framework=framework), replace(LONG, seed=None)

    def draw():
        return tuple(tokens(llm.generate("a", unseeded))[0])

    def seed_and_draw():
        SEEDERS[framework](7)
        return draw()

    children = [in_a_child(draw)() for _ in range(3)]
    assert len({*children, draw()}) == 4
    expected = seed_and_draw()
    assert in_a_child(seed_and_draw)() == expected


@pytest.mark.parametrize("max_num_seqs", [8, 1])
@pytest.mark.parametrize("kind", ["llama", "nemotron_h"])
def test_an_unread_stream_of_many_completions_holds_up_nobody(kind, max_num_seqs, folder_of):
    llm = LLM(folder_of(kind), max_num_seqs=max_num_seqs)
    unread = llm.stream("a", replace(LONG, n=400, max_tokens=50))
    next(unread)
    with steps_of_runner() as steps:
        llm.generate("b", replace(LONG, max_tokens=1))
    assert len(steps) <= (1 if max_num_seqs > 1 else 4)
    first = next(item for item in unread if item.completion == 0 and item.token_ids)
    assert first.token_ids == tokens(llm.generate("a", LONG))[0][1:2]


def test_in_an_engine_too_requests_share_the_places(llm):
    llm.num_cache_tokens = 128
    engine, many = llm.engine(), replace(LONG, n=20, max_tokens=9)
    first = engine.add_request("a", many)
    engine.step()
    second = engine.add_request("b", replace(LONG, max_tokens=1))
    assert second in [item.request_id for item in engine.step() if item.result]
    assert [finish(engine)[first]] == llm.generate("a", many)


def test_the_process_keeps_its_device(folder_of):
    """Paddle's current device is the whole process's, and another thread may count on it."""
    with (
        mock.patch.object(paddle, "set_device", side_effect=AssertionError),
        mock.patch.object(paddle, "get_device", return_value="gpu:1"),
    ):
        llm = LLM(folder_of("nemotron_h"), device="cpu")
        llm.generate("a", replace(LONG, logprobs=1))
        mask = paddle.to_tensor([[[[True, False]]]])
        assert llm.model(tiny.random_ids(1, 2), None, mask).place.is_cpu_place()
