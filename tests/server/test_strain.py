"""Clients that leave, stall or crowd in, and a server that is stopped or broken."""

import contextlib
import json
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from fastdeploy import SamplingParams
from fastdeploy.server._job import MOST_UNREAD
from tests.distributed.launch import launch_command, launch_environment
from tests.server.running import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HELLO,
    PATIENCE,
    ROOT,
    Remote,
    Server,
    error_in,
    events_of,
    eventually,
    port_in,
)
from tests.server.test_protocol import Home


def text_of(events):
    return "".join(event["choices"][0]["text"] for event in events)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_request_within_two_steps(server, stream):
    server.control("allow", 3)
    connection = server.send(COMPLETIONS, ENDLESS | {"prompt": ["a", "b"], "stream": stream})
    eventually(lambda: server.control("is_held"))
    before = server.metrics()
    assert before["cache_blocks_used"] > 0
    connection.close()
    server.wait_for(requests_open=0)
    server.control("allow", 2)
    after = server.wait_until_idle()
    assert after["responses_total499"] == before.get("responses_total499", 0) + 1


def test_a_client_that_leaves_or_stalls_in_mid_body_loses_its_place(server):
    half = COMPLETIONS, b'{"prom', {"Content-Length": "100"}
    with contextlib.closing(server.send(*half)):
        server.wait_for(requests_open=1)
    server.wait_until_idle()
    server.control("wait_for_bodies", 0.01)
    assert server.refusal(*half)[0] == 408


def test_a_client_that_stops_reading_holds_up_nobody_and_is_cut_off(server):
    before = server.metrics()["generation_tokens_total"]
    large = {"logprobs": True, "top_logprobs": 20, "n": 32, "max_tokens": 4000, "ignore_eos": True}
    stalled = server.send(CHAT, large | {"messages": HELLO, "stream": True}, window=1024)
    server.wait_for(requests_running=1)
    assert server.complete("a", max_tokens=3).choices
    num_written = server.wait_until_idle()["generation_tokens_total"] - before
    with contextlib.closing(stalled):
        *chunks, last = events_of(stalled.getresponse())
    assert "behind" in error_in(last).message
    assert MOST_UNREAD <= num_written - len(chunks) + 32 < 2 * MOST_UNREAD


def test_a_full_queue_refuses_at_once(strict_server):
    strict_server.control("allow", 0)
    held = [strict_server.send(COMPLETIONS, {"prompt": "a", "max_tokens": 2}) for _ in range(3)]
    strict_server.wait_for(requests_open=3)
    with pytest.raises(openai.RateLimitError) as caught:
        strict_server.chat()
    assert caught.value.response.headers["Retry-After"] == "1"
    assert strict_server.call("/health").status == 200
    strict_server.control("allow", None)
    assert [connection.getresponse().status for connection in held] == [200] * 3
    assert strict_server.chat(max_tokens=1).choices


@pytest.mark.parametrize("part", ["schema", "template", "tokenization"])
def test_others_go_on_beside_a_slow_request(server, part):
    server.control("slow_down", part)
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": part}}}
    slow = server.send(CHAT, {"messages": HELLO, "response_format": wanted})
    eventually(lambda: server.control("is_slow"))
    assert list(server.chat(max_tokens=8, stream=True))[-1].choices[0].finish_reason
    assert server.call("/health").status == 200
    assert server.control("is_slow")
    server.control("slow_down", None)
    assert json.load(slow.getresponse())["choices"][0]["message"]["content"] == f'"{part}"'


def test_a_short_prompt_starts_soon_behind_a_long_one(server):
    server.control("allow", 1)
    long = server.send(COMPLETIONS, {"prompt": "long " * 600, "max_tokens": 1})  # 24 steps
    eventually(lambda: server.control("is_held"))
    short = server.send(COMPLETIONS, {"prompt": "a", "max_tokens": 1})
    for _ in range(4):
        server.refusal(COMPLETIONS, {})  # a round trip, in which the short one reaches the engine
        server.run_steps(1)
    assert short.getresponse().status == 200
    server.wait_for(requests_running=1)
    long.close()


def test_a_storm_of_clients(server, llm):
    def client(seed):
        rng = random.Random(seed)
        prompt = "".join(rng.choices(["to be ", "or not ", "世界"], k=rng.randint(1, 30)))
        options = {"seed": seed, "max_tokens": rng.randint(1, 30), "top_p": rng.choice([0.8, 1])}
        body = {"prompt": prompt, **options}
        kind = rng.choice(["whole", "stream", "stall", "leave", "nonsense"])
        if kind == "nonsense":
            data = bytearray(json.dumps(body).encode())
            for _ in range(3):
                data[rng.randrange(len(data))] = rng.randrange(256)
            assert server.call(COMPLETIONS, bytes(data)).status in (200, 400)
            return None
        if kind == "leave":
            stream = rng.random() < 0.7
            with contextlib.closing(server.send(COMPLETIONS, ENDLESS | {"stream": stream})) as sent:
                if stream:
                    sent.getresponse().read(rng.randrange(2000))
            return None
        if kind == "whole":
            return prompt, options, server.complete(prompt, **options).choices[0].text
        connection = server.send(COMPLETIONS, body | {"stream": True}, window=1024)
        events = events_of(connection.getresponse())
        return prompt, options, events if kind == "stall" else text_of(events)

    with ThreadPoolExecutor(48) as pool:
        finished = list(filter(None, pool.map(client, range(200))))
    server.wait_until_idle()  # though those that stall have read nothing yet
    prompts, options, answers = zip(*finished, strict=True)
    for prompt, each, answer in zip(prompts, options, answers, strict=True):
        (alone,) = llm.generate(prompt, SamplingParams(**each))
        assert (answer if isinstance(answer, str) else text_of(answer)) == alone.outputs.text


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_lets_requests_finish_up_to_a_deadline(folder, tmp_path):
    with contextlib.closing(Server(folder, tmp_path / "log", "--shutdown-timeout=3")) as server:
        server.control("allow", 1)
        endless = server.send(COMPLETIONS, ENDLESS | {"stream": True}).getresponse()
        short = server.send(COMPLETIONS, ENDLESS | {"max_tokens": 3})
        whole = server.send(COMPLETIONS, ENDLESS)
        server.wait_for(requests_open=3)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: is_refused(server.port))
        server.control("allow", 500)
        assert json.load(short.getresponse())["usage"]["completion_tokens"] == 3
        assert "shutting down" in error_in(list(events_of(endless))[-1]).message
        assert whole.getresponse().status == 503
        server.control("allow", None)
        assert server.process.wait(PATIENCE) == 0
        assert len(server.log.read_text().splitlines()) == 1


def test_a_failed_engine_ends_every_request_and_health_says_so(folder, tmp_path):
    with contextlib.closing(Server(folder, tmp_path / "log", "--max-num-seqs=1")) as server:
        server.control("allow", 2)
        stream = server.complete("a", stream=True, extra_body=ENDLESS)
        waiting = server.send(COMPLETIONS, ENDLESS)
        server.wait_for(requests_open=2)
        server.control("fail", f"the device fell off in {tmp_path}")
        server.control("allow", None)
        with pytest.raises(openai.APIError, match="the engine has failed"):
            list(stream)
        response = waiting.getresponse()
        assert (response.status, error_in(json.load(response)).type) == (500, "server_error")
        for request in ["/health"], [COMPLETIONS, ENDLESS]:
            status, error = server.refusal(*request)
            assert (status, "the engine has failed" in error.message) == (503, True)
        assert "the device fell off" in server.log.read_text()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 1


def test_two_ranks_serve_as_one(folder, llm, tmp_path):
    command = [sys.executable, "-m", "fastdeploy", "serve", folder, "--port=0"]
    flags = "--served-model-name=tiny", "--tensor-parallel-size=2", "--num-cache-tokens=4096"
    launcher = subprocess.Popen(
        launch_command(tmp_path, *command, *flags, size=2),
        cwd=ROOT,
        env=launch_environment(),
        stdout=subprocess.DEVNULL,
    )
    try:
        server = Remote(port_in(tmp_path / "workerlog.0", launcher))
        with server.complete("a", stream=True, extra_body=ENDLESS):
            (expected,) = llm.chat(HELLO, SamplingParams(seed=1, max_tokens=8, n=2))
            choices = server.chat(seed=1, max_tokens=8, n=2).choices
            assert [c.message.content for c in choices] == [c.text for c in expected.completions]
            assert server.refusal(COMPLETIONS, {"prompt": ""})[0] == 400
        assert server.wait_until_idle()["generation_tokens_total"] < ENDLESS["max_tokens"]
        chats = server.client.chat.completions
        assert chats.parse(model="tiny", messages=HELLO, response_format=Home).choices[0].message

        stream = server.complete("a", stream=True, extra_body=ENDLESS | {"max_tokens": 60})
        launcher.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
    finally:
        launcher.send_signal(signal.SIGTERM)
        launcher.wait()
    for rank in range(2):
        assert "error" not in (tmp_path / f"workerlog.{rank}").read_text().lower()
