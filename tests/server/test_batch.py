"""`python -m fastdeploy batch`."""

import fcntl
import json
import os
import random
import subprocess
import sys
import tracemalloc

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from fastdeploy import SamplingParams
from fastdeploy.cli import main
from fastdeploy.engine import Engine
from tests.server.running import CHAT, COMPLETIONS, HELLO, ROOT, error_in, eventually


def line(custom_id, url=COMPLETIONS, **body):
    body = {"model": "tiny", "seed": 1, "max_tokens": 4} | (body or {"prompt": "é"})
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


class Batch:
    def __init__(self, model, folder):
        self.input, self.output = folder / "requests.jsonl", folder / "results.jsonl"
        self.arguments = ["batch", str(model), f"--input={self.input}", f"--output={self.output}"]
        self.arguments += ["--served-model-name=tiny", "--framework=numpy"]

    def write(self, lines, encoding="utf-8", newline="\n"):
        self.input.write_bytes(newline.join(lines).encode(encoding, "surrogateescape"))

    def run(self):
        return main(self.arguments)

    def start(self, *before):
        command = [*before, sys.executable, "-m", "fastdeploy", *self.arguments]
        environment = os.environ | {"FASTDEPLOY_NUM_THREADS": "1"}
        return subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE)

    def results(self):
        return [json.loads(each) for each in self.output.read_bytes().splitlines()]

    def custom_ids(self):
        return sorted(result["custom_id"] for result in self.results())


@pytest.fixture
def batch(folder, tmp_path):
    interval = sys.getswitchinterval()
    yield Batch(folder, tmp_path)
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_are_the_librarys_in_openais_format(batch, llm, encoding):
    batch.write([line("a\u2028"), "", line("b", CHAT, messages=HELLO)], encoding, "\r\n")
    assert batch.run() == 0
    first, second = sorted(batch.results(), key=lambda result: result["custom_id"])
    for result in first, second:
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert (result["response"]["status_code"], result["error"]) == (200, None)
    params = SamplingParams(seed=1, max_tokens=4)
    (choice,) = Completion.model_validate(first["response"]["body"]).choices
    assert choice.text == llm.generate("é", params)[0].outputs.text
    (choice,) = ChatCompletion.model_validate(second["response"]["body"]).choices
    assert choice.message.content == llm.chat(HELLO, params)[0].outputs.text


def test_each_bad_line_gets_one_error_and_the_rest_go_on(batch, capsys):
    bad = [
        ("{", None, "not valid JSON"),
        ("{", None, "not valid JSON"),
        ("[]", None, "object"),
        ("a\0b", None, "not valid JSON"),
        ("[" * 100_000, None, "nested"),
        ('"' + "a" * 2**24, None, "bytes at most"),
        (line("latin-1", prompt="\udce9"), None, "UTF-8"),
        (line(7), None, "custom_id"),
        (line("good"), None, "earlier line"),
        (line("half", prompt="HALF").replace("HALF", "\\ud800"), "half", "not valid JSON"),
        (line("nan", prompt="a", top_p=float("nan")), "nan", "not finite"),
        (line("hot", prompt="a", temperature=10**400), "hot", "temperature"),
        (line("stream", prompt="a", stream=True), "stream", "stream"),
        (line("model", prompt="a", model="other"), "model", "not served"),
        (line("url", url=["/v1/embeddings"]), "url", "url"),
        (line("get").replace("POST", "GET"), "get", "method"),
        (f'{{"custom_id": "body", "url": "{CHAT}"}}', "body", "body"),
    ]
    batch.write([line("good"), *(text for text, _, _ in bad), line("last")])
    assert batch.run() == 0
    assert f"2 answered, {len(bad)} failed" in capsys.readouterr().err
    failed = {r["error"]["message"].split(":")[0]: r for r in batch.results() if r["error"]}
    for number, (_, custom_id, words) in enumerate(bad, 2):
        result = failed[f"line {number}"]
        assert (result["custom_id"], words in result["error"]["message"]) == (custom_id, True)
    response = failed["line 13"]["response"]
    assert (response["status_code"], error_in(response["body"]).param) == (400, "temperature")

    before = batch.output.read_bytes()
    assert (batch.run(), batch.output.read_bytes()) == (0, before)


def test_sigkill_at_random_moments_leaves_one_result_each(batch, llm):
    names, rng = [f"{number:03}" for number in range(300)], random.Random(0)
    batch.write([line(name, prompt=name, max_tokens=12) for name in names] + ["{"])
    batch.arguments.append("--max-num-seqs=1")
    batch.output.touch()
    for _ in range(3):
        size = batch.output.stat().st_size + rng.randrange(1, 8000)
        with batch.start() as process:
            eventually(lambda: batch.output.stat().st_size >= size)  # noqa: B023
            process.kill()
        data = batch.output.read_bytes()
        batch.output.write_bytes(data[: -rng.randrange(1, 300)])  # as if it was in mid-write
    assert data.count(b"\n") < len(names)
    batch.arguments.pop()
    assert batch.run() == 0
    assert batch.output.read_bytes().startswith(data[:-800])
    texts = [
        (result["custom_id"], result["response"]["body"]["choices"][0]["text"])
        for result in batch.results()
        if result["custom_id"]
    ]
    expected = llm.generate(names, SamplingParams(seed=1, max_tokens=12))
    assert sorted(texts) == [(result.prompt, result.outputs.text) for result in expected]
    assert len(batch.results()) == len(names) + 1


@pytest.mark.parametrize(("cut", "more"), [(1, b""), (2, b""), (0, b'{"i'), (0, b"\0" * 99)])
def test_a_torn_last_line_is_mended(batch, cut, more):
    batch.write([line("a")])
    batch.run()
    batch.output.write_bytes(batch.output.read_bytes()[: -cut or None] + more)
    batch.write([line("b"), line("a")])
    assert (batch.run(), batch.custom_ids()) == (0, ["a", "b"])


def test_a_full_disk_leaves_whole_lines(batch):
    names = [f"{number:02}" for number in range(20)]
    batch.write(map(line, names))
    process = batch.start("prlimit", "--fsize=3000", "env", "PYTHONDONTWRITEBYTECODE=1")
    assert (b"cannot write" in process.communicate()[1], process.returncode) == (True, 1)
    assert 0 < len(batch.results()) < len(names)
    assert (batch.run(), batch.custom_ids()) == (0, names)


def test_requests_that_a_failed_engine_lost_are_left_for_the_next_run(batch, monkeypatch, capsys):
    batch.write([line("a"), line("b")])
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda engine: 1 / 0)
        assert (batch.run(), batch.results()) == (1, [])
    assert "the engine has failed" in capsys.readouterr().err
    assert (batch.run(), batch.custom_ids()) == (0, ["a", "b"])


def test_other_files_are_left_as_they_are(batch, capsys):
    assert (batch.run(), batch.output.exists()) == (1, False)
    batch.write([line("a")])
    for contents in b"notes", b"notes\n", b'{"text": "a"}\n', batch.input.read_bytes():
        batch.output.write_bytes(contents)
        assert (batch.run(), batch.output.read_bytes()) == (1, contents)
        assert "is not the result of a batch" in capsys.readouterr().err
    with open(batch.output, "w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert (batch.run(), batch.results()) == (1, [])
    assert "another batch" in capsys.readouterr().err
    batch.write([line("a")], "utf-16-le")
    assert (batch.run(), batch.results()) == (1, [])


def test_memory_does_not_grow_with_the_file(batch):
    def peak(count):
        names = (f"{number:01000}" for number in range(count))
        batch.write(line(name, prompt="a", max_tokens=1, user=name) for name in names)
        tracemalloc.start()
        try:
            assert batch.run() == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    batch.arguments.append("--max-num-seqs=4")
    small = peak(100)
    assert peak(600) < small + 300_000  # the new custom_ids alone have 500,000 bytes
