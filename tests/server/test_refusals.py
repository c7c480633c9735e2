"""Bad requests, and who may call."""

import socket
import sys

import openai
import pytest

from fastdeploy.cli import main
from fastdeploy.server._json import MOST_BYTES, MOST_DEPTH, MOST_MARKS
from tests.server.conftest import KEY
from tests.server.running import CHAT, COMPLETIONS, HELLO, Remote
from tests.server.test_tools import TOOLS, tool


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def saying(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


BAD_CHATS = [
    *({name: value} for name, values in {
        "temperature": [-1, "hot", True, float("nan"), float("inf"), 1e300, 10**400],
        "top_p": [2],
        "top_k": [-2, 1.5, 10**30],
        "min_p": [-0.1],
        "seed": [2**64, "1", 1e18],
        "n": [0, 129, 10**30],
        "repetition_penalty": [0],
        "max_tokens": [0],
        "max_completion_tokens": [-1],
        "min_tokens": [-1],
        "ignore_eos": ["false"],
        "stop": [5, [""], ["a"] * 33, "a" * 257],
        "stop_token_ids": [[264], [-1]],
        "logit_bias": [{"a": 1}, {"264": 1}, {"1": "x"}, [1], {"9" * 5000: 1}],
        "top_logprobs": [21, 2],
        "stream": ["yes"],
        "cache_salt": ["", 1],
        "messages": [None, [], "Hello", [1]],
        "chat_template": ["{{ 1 }}"],
        "chat_template_kwargs": [[], {"eos_token": "<|im_end|>"}, {"chat_template": "{{ 1 }}"}],
        "response_format": [
            {"type": "yaml"}, {"type": "json_schema"}, "json",
            {"type": "json_schema", "json_schema": {"type": "array"}},
            {"type": "json_object", "schema": {"required": ["a"]}},
        ],
        "tools": [[{"type": "custom"}], [tool("<|im_end|>")], [tool("f\n")], TOOLS * 2],
        "tool_choice": ["required", "any", tool("f"), {"type": "allowed_tools"}],
        "reasoning_effort": ["high"],
        "modalities": [["audio"]],
        "best_of": [2],
        "guided_regex": ["a"],
    }.items() for value in values),
    saying("a", role="<|im_end|>"),
    saying(None),
    saying([{"type": "image_url", "image_url": {"url": "cat.png"}}]),
    schema({"type": "unheard of"}),
    schema({"type": "string", "pattern": "(stop"}),
    schema({"type": "object"}) | {"tools": TOOLS},
    {"tools": [tool("f", a={"type": 1})], "tool_choice": "required"},
]  # fmt: skip
BAD_COMPLETIONS = [
    *({"prompt": each} for each in [None, "", [], [[]], [264], [-1], [1.5], [True], {}, ["a", 1]]),
    {"prompt": ["a"] * 65, "n": 2},
    {"echo": True, "prompt": "a" * 4000, "n": 100, "logprobs": 20},
    {"logprobs": 21},
    {"max_tokens": -1},
    {"suffix": "b"},
]


def test_a_bad_field_gets_a_400_that_names_it(server):
    for path, base, cases in [
        (CHAT, {"messages": HELLO}, BAD_CHATS),
        (COMPLETIONS, {"prompt": "a"}, BAD_COMPLETIONS),
    ]:
        for fields in cases:
            status, error = server.refusal(path, base | fields)
            name, case = next(iter(fields)), (str(fields)[:200], error)
            assert (status, error.type) == (400, "invalid_request_error"), case
            assert (error.param or "").startswith(name) and name in error.message, case


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat([*HELLO, {"role": "user", "content": [{"type": "file"}]}], stream=True)
    assert caught.value.param == "messages[1].content[0].type"
    for size in 5000, 500_000:
        with pytest.raises(openai.BadRequestError) as caught:
            server.complete("a" * size)
        assert caught.value.code == "context_length_exceeded"


def test_what_the_cache_could_never_hold_and_an_error_that_would_name_the_folder(strict_server):
    for fields, words in (
        ({"max_tokens": 2000}, "cache holds"),
        ({"prompt": "a" * 950}, "the model"),
    ):
        status, error = strict_server.refusal(COMPLETIONS, {"prompt": "a", "stream": True} | fields)
        assert (status, words in error.message) == (400, True)


def test_bodies_that_are_no_request(server):
    def nested(depth):
        return b'{"prompt": "a", "metadata": %s%s}' % (b"[" * (depth - 1), b"]" * (depth - 1))

    assert server.call(COMPLETIONS, b"\xef\xbb\xbf" + nested(MOST_DEPTH)).status == 200
    for body, words in [
        *((each, "not valid JSON") for each in [b"", b"{", b'{"prompt": "\xff"}', b"{} {}"]),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"\\udc00": 1}', "not valid JSON"),
        (b'{"prompt": "a", "seed": %s}' % (b"9" * 5000), "not valid JSON"),
        (b'{"prompt": "a", "metadata": {"a": [1e999]}}', "not finite"),
        (b"[]", "object"),
        (nested(MOST_DEPTH + 1), "nested"),
        (nested(100_000), "nested"),
        (b'{"prompt": [%s[]]}' % (b"[]," * (MOST_MARKS // 2)), "commas"),
    ]:
        status, error = server.refusal(COMPLETIONS, body)
        assert (status, words in error.message) == (400, True), (body[:80], error)


def test_a_large_body_is_refused_before_it_has_come(server):
    assert server.refusal(COMPLETIONS, b"", {"Content-Length": str(2**40)})[0] == 413
    unsized = (b" " * 2**16 for _ in range(MOST_BYTES // 2**16 + 1))
    assert server.refusal(COMPLETIONS, unsized)[0] == 413
    assert server.call(COMPLETIONS, b'{"prompt": "a"}'.ljust(MOST_BYTES)).status == 200


def test_a_schema_can_name_no_file_and_no_url(server, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in path.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json":
            assert server.call(CHAT, {"messages": HELLO} | schema({"$ref": name})).status == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_every_route_under_v1_needs_the_key(strict_server):
    stranger = Remote(strict_server.port)
    with pytest.raises(openai.AuthenticationError) as caught:
        stranger.chat()
    assert caught.value.code == "invalid_api_key"
    for path in "/v1/models", "/v1/models/tiny", "/v1/models/", "/%761/models", "/v1/other":
        assert stranger.refusal(f"{path}?key={KEY}")[0] == 401
    for given in "", KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", "Bearer é":
        assert stranger.refusal(COMPLETIONS, {"prompt": "a"}, {"Authorization": given})[0] == 401
    assert stranger.call("/v1/models", headers={"Authorization": f"bearer {KEY}"}).status == 200
    assert [stranger.call(path).status for path in ("/health", "/metrics")] == [200, 200]


def test_a_web_page_cannot_reach_it(server):
    before = server.metrics()["steps_total"]
    for origin in "https://chat.example", "null", f"http://127.0.0.1:{server.port}":
        headers = {"Origin": origin, "Content-Type": "text/plain"}  # a browser would not ask first
        assert server.refusal(COMPLETIONS, {"prompt": "a"}, headers)[0] == 403
    assert server.metrics()["steps_total"] == before
    for host in "llm.example", "localhost.llm.example:80", "127.0.0.1.llm.example":
        assert server.refusal("/metrics", headers={"Host": host})[0] == 403
    for host in "LOCALHOST:1", "[::1]:8000", "127.0.0.1":
        assert server.call("/v1/models", headers={"Host": host}).status == 200


def test_an_origin_and_a_host_that_were_named(strict_server):
    named = {"Origin": "https://chat.example", "Host": "llm.example:443"}
    question = named | {"Access-Control-Request-Method": "POST"}
    for response in [
        Remote(strict_server.port).call(CHAT, headers=question, method="OPTIONS"),
        strict_server.call(COMPLETIONS, {"prompt": "a", "max_tokens": 1}, named),
    ]:
        assert response.status == 200
        assert response.getheader("Access-Control-Allow-Origin") == named["Origin"]
    assert strict_server.refusal("/v1/models", headers={"Origin": "https://a.example"})[0] == 403


def test_bad_flags_end_the_command(folder, server, capsys):
    assert main(["serve", "./absent", f"--port={server.port}"]) == 1
    assert "cannot listen" in capsys.readouterr().err
    assert main(["serve", str(folder), "--port=0", "--chat-template={% if"]) == 1
    assert "not valid Jinja" in capsys.readouterr().err
    for flag in "--api-key=", "--max-requests=0":
        with pytest.raises(SystemExit):
            main(["serve", str(folder), flag])


@pytest.mark.parametrize(
    ("flags", "warns"),
    [([], False), (["--host=0.0.0.0"], True), (["--host=0.0.0.0", "--api-key=k"], False)],
)
def test_it_warns_when_it_is_open_to_a_network_without_a_key(flags, warns, capsys):
    assert main(["serve", "./absent", "--port=0", *flags]) == 1
    assert ("warning: anyone" in capsys.readouterr().err) == warns


def test_a_missing_extra_is_named(monkeypatch, capsys):
    for name in [name for name in sys.modules if name.startswith("fastdeploy.server")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("fastdeploy.server", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "./absent"]) == 1
    assert "pip install '.[serve]'" in capsys.readouterr().err
