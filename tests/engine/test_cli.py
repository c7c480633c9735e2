"""python -m fastdeploy."""

import io
import json
import re
import subprocess
import sys
from unittest import mock

import pytest

from fastdeploy import SamplingParams
from fastdeploy._binding import dlpack
from fastdeploy.cli import main
from fastdeploy.cli._prompt_files import read_prompts

LINES = ["  plain ", "世界 🙂", "مرحبا", "a\u2028b\x0cc\x85d"]


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, encoding="utf-8", **options)


def test_info(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert re.search(f"CPU kernels: +{dlpack.active_isa()} ", out)
    assert re.search("Paddle here: +paddlepaddle.*kernels run", out)


def test_info_and_the_ops_need_no_paddle():
    script = (
        "import runpy, sys; sys.modules['paddle'] = None; import fastdeploy.ops.gpu;"
        "runpy.run_module('fastdeploy', run_name='__main__')"
    )
    assert re.search("Paddle here: +not installed", python("-c", script, "info").stdout)


def test_text_comes_in_the_prompts_order(llm, folder_of, capsys):
    prompts = ["first", "the second", "third"]
    params = SamplingParams(max_tokens=20, seed=1, stop=["e", "F"], top_k=50)
    results = llm.generate(prompts, params)
    options = ["--max-tokens=20", "--seed=1", "--stop=e", "--stop=F", "--top-k=50"]
    assert main(["generate", str(folder_of("llama")), *options, *prompts]) == 0
    out, err = capsys.readouterr()
    assert out == "\n".join(f"{r.prompt}{r.outputs.text}\n" for r in results)
    count = sum(len(result.outputs.token_ids) for result in results)
    assert re.search(rf"{count} new tokens after 20 of prompt in .* tokens/s", err)


def test_a_pipe_in_and_json_lines_out(llm, folder_of):
    results = llm.generate(LINES, SamplingParams(max_tokens=5, temperature=0, logprobs=2))
    options = "--prompts-file - --output - --max-tokens 5 --temperature 0 --logprobs 2".split()  # noqa: SIM905
    out = python(
        "-m", "fastdeploy", "generate", folder_of("llama"), *options, input="\n".join(LINES)
    ).stdout
    for line, result in zip(out.splitlines(), results, strict=True):
        record = json.loads(line)
        assert list(record) == ["prompt", "text", "token_ids", "finish_reason", "logprobs"]
        assert (record["prompt"], record["text"]) == (result.prompt, result.outputs.text)
        assert list(map(int, record["logprobs"][0]["top"])) == list(result.outputs.logprobs[0].top)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_editors_save_them(encoding, newline, tmp_path):
    path = tmp_path / "my prompts.txt"
    path.write_bytes(newline.join([LINES[0], "", " \t", *LINES[1:], "", ""]).encode(encoding))
    names = [f"line {number} of {path}" for number in (1, 4, 5, 6)]
    assert read_prompts(str(path)) == dict(zip(names, LINES, strict=True))


def test_json_lines_in_and_out(folder_of, tmp_path):
    source, target = tmp_path / "in.JSONL", tmp_path / "out.jsonl"
    source.write_bytes(b'\xef\xbb\xbf"two\\nlines"\r\n\r\n[5, 6]\r\n{"prompt": "x", "id": 1}')
    options = [f"--prompts-file={source}", f"--output={target}", "--max-tokens=2"]
    assert main(["generate", str(folder_of("gpt2")), "first", *options]) == 0
    records = map(json.loads, target.read_text("utf-8").splitlines())
    assert [record["prompt"] for record in records] == ["first", "two\nlines", [5, 6], "x"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "a.txt holds no prompt"),
        ("a.txt", b"ok\ncaf\xe9", "line 2 of .*a.txt is not utf-8"),
        ("a.txt", "ok".encode("utf-16-le"), "a.txt holds a zero byte"),
        ("a.txt", b"ok\n\n" + b"x" * 96, "line 3 of .*a.txt .* has 96 tokens"),
        ("a.jsonl", b'"ok"\n""', "line 2 of .*a.jsonl is empty"),
        ("a.jsonl", b'{"prompt": "cut', "line 1 of .*a.jsonl is not valid JSON"),
        ("a.jsonl", b'{"text": "x"}', 'line 1 of .* "prompt"'),
    ],
    ids=range(7),
)
def test_bad_prompts_stop_it_before_weights_or_output(
    name, content, message, folder_of, tmp_path, capsys
):
    (tmp_path / name).write_bytes(content)
    (target := tmp_path / "out").write_text("precious")
    options = [f"--prompts-file={tmp_path / name}", f"--output={target}"]
    with mock.patch("fastdeploy.engine._llm.load_model", side_effect=AssertionError):
        assert main(["generate", str(folder_of("gpt2")), *options]) == 1
    assert re.match(f"error: .*{message}", capsys.readouterr().err)
    assert target.read_text() == "precious"


def test_bad_arguments(folder_of, tmp_path, capsys):
    model = str(folder_of("gpt2"))
    (path := tmp_path / "prompts").write_text("a")
    for arguments, message in [
        ([], "give a PROMPT"),
        (["a", "--logprobs=1"], "--logprobs needs --output"),
        (["a", f"--output={tmp_path}/no/out"], "a folder that exists"),
        ([f"--prompts-file={path}", f"--output={path}"], "would overwrite the prompts"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["generate", model, *arguments])
        assert message in capsys.readouterr().err
    for arguments, message in (["a", ""], "prompt 2 is empty"), (["a", "--top-p=2"], "top_p must"):
        assert main(["generate", model, *arguments]) == 1
        assert message in capsys.readouterr().err


def test_ctrl_c_keeps_the_finished_lines(folder_of, tmp_path, capsys):
    def interrupt(self, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    options = [f"--output={tmp_path / 'out'}", "--max-num-seqs=1", "--ignore-eos"]
    with mock.patch("fastdeploy.cli._generate._Progress.update", interrupt):
        assert main(["generate", str(folder_of("gpt2")), "a", "b", *options]) == 130
    assert json.loads((tmp_path / "out").read_text("utf-8"))["prompt"] == "a"
    assert "interrupted" in capsys.readouterr().err


def test_a_terminal_that_lacks_a_character(folder_of, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["generate", str(folder_of("gpt2")), "a世", "--max-tokens=1"]) == 0
    assert sys.stdout.buffer.getvalue().startswith(b"a?")
