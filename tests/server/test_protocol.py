"""Chats and completions through OpenAI's client, against its types and the library's results."""

import asyncio
import itertools
import json
from typing import Literal
from unittest import mock

import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer, decoders, models

from benchmarks import http_client
from fastdeploy import SamplingParams
from fastdeploy.engine.prompts import Vocabulary
from fastdeploy.server._job import Job
from fastdeploy.server._logprobs import Speller
from tests.server.running import CHAT, COMPLETIONS, HELLO, error_in, events_of

OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "n": 3},
    {"frequency_penalty": 1.5, "presence_penalty": -0.5, "logit_bias": {70: 4, 71: -100}},
    {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.4},
    {"stop": ["ab", "ba"], "logit_bias": {65: 9, 66: 9}, "n": 2},
    {"min_tokens": 5, "logit_bias": {0: 50}},
    {"ignore_eos": True, "logit_bias": {0: 5}, "skip_special_tokens": False},
    {"stop_token_ids": [70], "logit_bias": {70: 5}, "include_stop_str_in_output": True},
]


def checked(kind, value):
    """The client builds its objects without a check."""
    return kind.model_validate(value.to_dict(), strict=True)


@pytest.mark.parametrize("options", OPTIONS)
def test_a_seeded_chat_is_the_librarys_whole_and_streamed(server, llm, options):
    (expected,) = llm.chat(HELLO, SamplingParams(seed=3, max_tokens=24, **options))
    wanted = [(each.text, each.finish_reason) for each in expected.completions]
    fields = {"seed": 3, "max_completion_tokens": 24, "extra_body": options}
    whole = checked(ChatCompletion, server.chat(**fields))
    assert [(c.message.content, c.finish_reason) for c in whole.choices] == wanted
    assert whole.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert whole.usage.completion_tokens == sum(len(c.token_ids) for c in expected.completions)

    with server.client.chat.completions.stream(
        model="tiny", messages=HELLO, stream_options={"include_usage": True}, **fields
    ) as stream:
        *chunks, last = [checked(ChatCompletionChunk, e.chunk) for e in stream if e.type == "chunk"]
        final = stream.current_completion_snapshot
    assert [(c.message.content, c.finish_reason) for c in final.choices] == wanted
    assert {c.message.role for c in final.choices} == {"assistant"}
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_chat_without_a_limit_goes_on_to_its_end(server, llm):
    (expected,) = llm.chat(HELLO, SamplingParams(seed=1, min_tokens=40))
    (choice,) = server.chat(seed=1, extra_body={"min_tokens": 40}).choices
    assert (choice.message.content, choice.finish_reason) == (expected.outputs.text, "stop")


def test_requests_without_a_seed_differ(server):
    texts = {server.complete("a", extra_body={"ignore_eos": True}).choices[0].text for _ in "123"}
    assert len(texts) == 3


def test_parts_the_developer_and_fields_that_change_nothing(server, llm):
    (expected,) = llm.chat(
        [{"role": "system", "content": "Be brief"}, *HELLO], SamplingParams(seed=2, max_tokens=8)
    )
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    ]
    harmless = {"user": "u", "store": False, "modalities": ["text"], "audio": None, "stop": []}
    answer = server.chat(messages, seed=2.0, max_tokens=8.0, top_p=None, **harmless)
    assert answer.choices[0].message.content == expected.outputs.text


def test_chat_logprobs_are_the_librarys_and_their_bytes_make_the_text(server, llm):
    text = "a 世界🙂"
    (expected,) = llm.chat(HELLO, SamplingParams(choices=[text], logprobs=3))
    server.control("write", text)
    fields = {"logprobs": True, "top_logprobs": 3}
    entries = checked(ChatCompletion, server.chat(**fields)).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes) == text.encode()
    assert [entry.token for entry in entries[:3]] == ["a", " ", "bytes:\\xe4"]
    for entry, score in zip(entries, expected.outputs.logprobs, strict=True):
        assert entry.logprob == score.logprob
        assert [each.logprob for each in entry.top_logprobs] == list(score.top.values())
    choices = [
        checked(ChatCompletionChunk, c).choices[0] for c in server.chat(stream=True, **fields)
    ]
    assert [entry for c in choices if c.logprobs for entry in c.logprobs.content] == entries


def test_tokens_of_a_sentencepiece_vocabulary_keep_their_space_and_bytes():
    names = ["a", "▁a", "<0xE4>", "\ufffd"]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    spelled = [Speller(Vocabulary(tokenizer, 5)).spell(token)[1] for token in range(5)]
    assert spelled == [b"a", b" a", b"\xe4", "\ufffd".encode(), b""]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_tame: bool


class Home(pydantic.BaseModel):
    pet: Pet


def test_response_formats(server):
    answer = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Home, n=2
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Home, Home]
    closers = {ord(each) - ord("!") + 1: 100 for each in "}"}
    answer = server.chat(response_format={"type": "json_object"}, logit_bias=closers, seed=0)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


@pytest.mark.parametrize("prompt", ["to be", [5, 6], ["to be", "or 不"], [[5, 6], [7]]])
def test_completions_of_text_or_ids_whole_and_streamed(server, llm, prompt):
    results = llm.generate(prompt, SamplingParams(seed=4, n=2))
    wanted = [(c.text, c.finish_reason) for result in results for c in result.completions]
    whole = checked(Completion, server.complete(prompt, seed=4, n=2))
    assert [(c.text, c.finish_reason) for c in whole.choices] == wanted
    assert [c.index for c in whole.choices] == list(range(len(wanted)))

    usage = {"include_usage": True}
    *chunks, last = server.complete(prompt, seed=4, n=2, stream=True, stream_options=usage)
    streamed = [["", None] for _ in wanted]
    for (choice,) in (chunk.choices for chunk in chunks):
        assert streamed[choice.index][1] is None
        streamed[choice.index] = streamed[choice.index][0] + choice.text, choice.finish_reason
    assert (streamed, last.usage.total_tokens) == (wanted, whole.usage.total_tokens)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_every_token_and_the_end_token_too(server, llm, max_tokens, stream):
    prompts = [llm.tokenizer.encode(text).ids for text in ("<end>to be", "é or")]
    options = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 2, "logit_bias": {0: 100}}
    results = llm.generate(prompts, SamplingParams(prompt_logprobs=2, **options))
    answer = server.complete(prompts, echo=True, stream=stream, **options)
    choices = sorted(
        (choice for part in (answer if stream else [answer]) for choice in part.choices),
        key=lambda choice: choice.index,
    )
    assert [choice.text for choice in choices] == ["<end>to be", "é or"]
    assert choices[0].logprobs.tokens == ["<end>", *"to be", *["<end>"] * max_tokens]
    assert choices[0].logprobs.text_offset == [0, *range(5, 10 + max_tokens)]
    assert choices[1].logprobs.text_offset == [0, 1, *range(1, 4 + max_tokens)]
    for choice, result in zip(choices, results, strict=True):
        scores, got = result.prompt_logprobs[1:] + result.outputs.logprobs, choice.logprobs
        assert got.token_logprobs == [None, *(score.logprob for score in scores)]
        assert got.top_logprobs[0] is None
        for top, token, score in zip(got.top_logprobs[1:], got.tokens[1:], scores, strict=True):
            assert (top[token], max(top.values())) == (score.logprob, max(score.top.values()))


def test_echo_and_offsets_in_a_stream(server):
    server.control("write", "bé c")
    assert "".join(c.choices[0].text for c in server.complete("a", echo=True, stream=True)) == (
        "abé c"
    )
    parts = (c.choices[0].logprobs for c in server.complete("a", logprobs=0, stream=True))
    assert [*itertools.chain(*(part.text_offset for part in parts))] == [1, 2, 3, 3, 4]
    assert server.complete("a", echo=True, max_tokens=0).choices[0].text == "a"


def test_usage_reports_cached_tokens_within_one_salt(server):
    def cached(salt):
        answer = server.complete("salted " * 10, max_tokens=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) >= 64 for salt in ["a", "a", "b", None, "b"]] == [0, 1, 0, 0, 1]


def test_models(server):
    assert [checked(Model, each).id for each in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 4096
    with pytest.raises(openai.NotFoundError) as caught:
        server.client.completions.create(model="gpt-4", prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    for path, status in ("/v1/models/a/b", 404), ("/v1/embeddings", 404), (CHAT, 405):
        assert server.refusal(path)[0] == status


def test_metrics_count_what_was_served(server):
    before = server.metrics()
    for _ in range(2):
        server.complete("count " * 6, max_tokens=5, extra_body={"ignore_eos": True})
    server.call(COMPLETIONS, {})
    after = server.wait_until_idle()
    expected = {
        "prompt_tokens_total": 72,
        "cached_prompt_tokens_total": 32,
        "generation_tokens_total": 10,
        "steps_total": 10,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "responses_total200": 2,
        "responses_total400": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert after["cache_blocks"] > 0


def test_a_request_that_fails_in_mid_stream_gets_an_error_event(server):
    server.control("write", "abc", [67])  # which is "c"
    body = {"prompt": "a", "stream": True}
    *chunks, last = events_of(server.call(COMPLETIONS, body).data.splitlines())
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "ab"
    assert error_in(last).type == "server_error"
    with pytest.raises(openai.APIError, match="could not go on"):
        list(server.complete("a", stream=True))
    assert server.refusal(COMPLETIONS, body | {"stream": False})[0] == 500


def test_text_that_arrives_together_with_its_error_is_written_first(llm):
    engine, driver, written = llm.engine(), mock.Mock(), []
    engine.add_request("a", SamplingParams(choices=["abc"], suppress_tokens=[67]))
    job = Job(0, driver, mock.Mock(), lambda: None)

    def run_to_the_end(*_):
        while engine.has_unfinished_requests():
            for item in engine.step():
                job.receive(0, item)

    def chunks(place, item):
        if item.result:
            raise RuntimeError(item.result.outputs.error)
        return [item.text]

    async def read():
        async for some in job.chunks(mock.Mock(prompts=[[1]], chunks=chunks)):
            written.extend(some)

    driver.add = run_to_the_end
    with pytest.raises(RuntimeError):
        asyncio.run(read())
    assert "".join(written) == "ab"


def test_the_benchmarks_client_reads_answers_and_refusals(server, llm):
    answer = asyncio.run(http_client.stream(server.port, prompt="a", seed=0))
    expected = llm.generate("a", SamplingParams(seed=0))[0].outputs
    assert (answer.text, answer.num_tokens) == (expected.text, len(expected.token_ids))
    refusal = asyncio.run(http_client.stream(server.port, prompt=""))
    assert (refusal.status, error_in(*refusal.events).param) == (400, "prompt")
