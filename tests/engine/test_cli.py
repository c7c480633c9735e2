"""python -m fastdeploy."""

import io
import json
import os
import re
import resource
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from fastdeploy import LLM, SamplingParams
from fastdeploy._binding import dlpack
from fastdeploy.checkpoints import Checkpoint
from fastdeploy.cli import main
from tests.distributed.launch import launch_environment
from tests.engine.cli_tools import LINES, TEMPLATE, Screen, pipe_in

KEYS = ["prompt", "text", "token_ids", "finish_reason", "logprobs"]


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, encoding="utf-8", **options)


@pytest.fixture
def records(folder_of, monkeypatch, capsys):
    """Runs JSON lines through the model of `llm`, and gives the lines that come out."""

    def run(lines, *options):
        pipe_in(monkeypatch, "\n".join(map(json.dumps, lines)))
        pipes = "--prompts-file=-", "--input-format=jsonl", "--output=-"
        status = main(["generate", str(folder_of("llama")), *pipes, *options])
        out, err = capsys.readouterr()
        assert status == 0, err
        assert not re.search(r"[\0-\t\v-\x1f\x7f-\x9f]", out)
        return list(map(json.loads, out.splitlines()))

    return run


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
    run = python(
        "-m", "fastdeploy", "generate", folder_of("llama"), *options, input="\n".join(LINES)
    )
    for line, result in zip(run.stdout.splitlines(), results, strict=True):
        record = json.loads(line)
        assert list(record) == KEYS
        assert (record["prompt"], record["text"]) == (result.prompt, result.outputs.text)
        assert list(map(int, record["logprobs"][0]["top"])) == list(result.outputs.logprobs[0].top)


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
        ("a.jsonl", b'"a"\n{"prompt": "x", "top_p": 2}', "line 2 of .*: top_p must"),
        ("a.jsonl", b'{"prompt": "x", "seed": "1"}', "line 1 of .*: seed must"),
        ("a.jsonl", b'{"prompt": "x", "logit_bias": [1]}', "line 1 of .*: logit_bias must map"),
        ("a.jsonl", b'{"prompt": "x", "ignore_eos": "no"}', "line 1 of .*: ignore_eos must be"),
        ("a.jsonl", b'{"prompt": "x", "stop_token_ids": [999]}', "line 1 of .*stop_token_ids"),
        ("a.jsonl", b'{"prompt": "x", "regex": "("}', "line 1 of .*regex"),
        ("a.jsonl", b'{"messages": "x"}', "line 1 of .*a list of messages"),
        ("a.jsonl", b'{"messages": [], "chat_template_kwargs": 1}', "line 1 of .*an object"),
        ("a.jsonl", b'{"messages": [{"role": "a", "content": ""}]}', "line 1 .*no chat template"),
        ("a", b'{"prompt": "x"}', "line 1 of .* give --input-format jsonl"),
        ("a.jsonl", b'{"prompt": "x", "top_p": 1%s}' % (b"0" * 400), "line 1 of .*: top_p must"),
        ("a.jsonl", b'{"prompt": "x", "seed": 1%s}' % (b"0" * 9999), "line 1 of .*digits"),
        ("a.jsonl", b'{"prompt": "x", "seed": 3.5}', "line 1 of .*: seed must"),
        ("a.jsonl", b'{"json_schema": %s}' % (b"[" * 600 + b"]" * 600), "line 1 of .*nesting"),
        ("a.jsonl", b'{"prompt": "x", "stop": "\\ud800"}', "line 1 of .*not valid Unicode"),
        ("a.jsonl", b'{"prompt": "x", "tool_choice": "required"}', "line 1 of .*: tool_choice"),
        ("a.jsonl", b'{"prompt": "x", "response_format": "json"}', "line 1 of .*: response_format"),
        ("a.jsonl", b'{"prompt": "x", "max_tokens": 1, "max_new_tokens": 2}', "different values"),
    ],
    ids=range(25),
)
def test_bad_prompts_stop_it_before_weights_or_output(
    name, content, message, folder_of, tmp_path, capsys
):
    (tmp_path / name).write_bytes(content)
    (target := tmp_path / "out").write_text("precious")
    options = [f"--prompts-file={tmp_path / name}", f"--output={target}"]
    with mock.patch.object(Checkpoint, "tensors", side_effect=AssertionError):
        assert main(["generate", str(folder_of("gpt2")), *options]) == 1
    assert re.match(f"error: .*{message}", capsys.readouterr().err)
    assert target.read_text() == "precious"


def test_bad_arguments(folder_of, tmp_path, capsys):
    model = str(folder_of("gpt2"))
    (path := tmp_path / "prompts").write_text("a")
    for arguments, message in [
        ([], "give a PROMPT"),
        (["a", "--logprobs=1"], "--logprobs needs --output"),
        (["a", "--prompt-logprobs=0"], "--prompt-logprobs needs --output"),
        (["a", "--input-format=text"], "--input-format needs --prompts-file"),
        (["a", "--stop-token-ids=1;2"], "expected ids such as"),
        (["a", r"--stop-escaped=\q"], r"\q is not one of"),
        (["a", "--json-schema=typo.json"], "neither JSON nor a file"),
        (["a", "--\x1b[2J"], r"--\x1b[2J"),
        (["a", f"--output={tmp_path}/no/out"], "a folder that exists"),
        ([f"--prompts-file={path}", f"--output={path}"], "would overwrite the prompts"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["generate", model, *arguments])
        assert message in capsys.readouterr().err
    for arguments, message in [
        (["a", ""], "prompt 2 is empty"),
        (["a", "--top-p=2"], "top_p must"),
        (["a", "--revision=v2"], "is a folder"),
        (["a", "--tensor-parallel-size=2"], "--nproc_per_node=2 python ..."),
        (["a", "b" * 80, "--num-cache-tokens=64", "--max-tokens=2"], "prompt 2 "),
        (["a", "--prompts-file=\x1b[2J"], r"\x1b[2J"),
    ]:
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


def test_a_lines_options_apply_and_its_other_fields_come_back(llm, records):
    lines = [
        {"id": 7, "prompt": "a", "max_tokens": 3, "temperature": 0, "note": {"b": ["\ud800\x9b"]}},
        {"prompt": "a", "seed": None, "text": "mine", "input_text": 1, "logprobs": [{}]},
        {"prompt": [5], "logit_bias": {"9": 1e9}, "messages": "kept"},
    ]
    first, second, third = records(lines, "--seed=1", "--max-tokens=6", "--ignore-eos")
    greedy = llm.generate("a", SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))[0]
    assert list(first) == [*KEYS, "id", "note"]
    assert (first["id"], first["note"]) == (7, lines[0]["note"])
    assert first["token_ids"] == greedy.outputs.token_ids

    seeded = llm.generate("a", SamplingParams(seed=1, max_tokens=6, ignore_eos=True))[0].outputs
    assert (second["text"], second["logprobs"]) == (seeded.text, None)
    renamed = {"input_input_text": "mine", "input_text": 1, "input_logprobs": [{}]}
    assert {key: second[key] for key in second if key not in KEYS} == renamed
    assert (third["token_ids"], third["messages"]) == ([9] * 6, "kept")


def test_conversations_in_json_lines(llm, records, tmp_path):
    messages, tools = [{"role": "user", "content": "Hi"}], [{"name": "f"}]
    (tmp_path / "template").write_text(TEMPLATE)
    options = f"--chat-template={tmp_path / 'template'}", '--chat-template-kwargs={"mood": "A"}'
    own = {"tools": tools, "chat_template_kwargs": {"mood": "B"}}
    found = records([{"messages": messages}, {"messages": messages} | own], *options, "--seed=1")
    params = SamplingParams(seed=1)
    for record, kwargs in zip(found, [{"mood": "A"}, {"mood": "B", "tools": tools}], strict=True):
        result = llm.chat(messages, params, chat_template=TEMPLATE, chat_template_kwargs=kwargs)[0]
        assert (record["messages"], record["token_ids"]) == (messages, result.outputs.token_ids)
    assert list(found[0]) == ["messages", *KEYS[1:]]


def test_several_completions(llm, records, folder_of, capsys):
    results = llm.generate(["a", "b"], SamplingParams(n=3, seed=1, max_tokens=9, stop="e"))
    options = "--n=3", "--seed=1", "--max-tokens=9", "--stop=e"
    for record, result in zip(records(["a", "b"], *options), results, strict=True):
        assert list(record) == [*KEYS, "completions"]
        assert [c["text"] for c in record["completions"]] == [c.text for c in result.completions]
    assert main(["generate", str(folder_of("llama")), "a", "b", *options]) == 0
    texts = [f"{r.prompt}{c.text}\n" for r in results for c in r.completions]
    assert capsys.readouterr().out == "\n".join(texts)


def test_scoring_a_text_that_fills_the_context(llm, records):
    text = "ab" * (llm.model.max_sequence_length // 2)
    (result,) = llm.generate(text, SamplingParams(max_tokens=0, prompt_logprobs=1))
    (record,) = records([text], "--max-tokens=0", "--prompt-logprobs=1")
    assert list(record) == [*KEYS, "prompt_token_ids", "prompt_logprobs"]
    assert (record["token_ids"], record["prompt_token_ids"]) == ([], result.prompt_token_ids)
    scores = [token and token["logprob"] for token in record["prompt_logprobs"]]
    assert scores == [token and token.logprob for token in result.prompt_logprobs]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--stop-token-ids=1,2", "--stop-token-ids=3"], {"stop_token_ids": (1, 2, 3)}),
        (["--choices=yes", "--choices=no"], {"choices": ("yes", "no")}),
        (["--regex=[a-c]{4}"], {"regex": "[a-c]{4}"}),
        (['--json-schema={"type": "boolean"}'], {"json_schema": {"type": "boolean"}}),
        (
            ["--bad-words=a", "--no-repeat-ngram-size=2"],
            {"bad_words": ["a"], "no_repeat_ngram_size": 2},
        ),
        (
            ["--max-tokens=none", "--no-skip-special-tokens"],
            {"max_tokens": None, "skip_special_tokens": False},
        ),
        (
            ["--stop=a", r"--stop-escaped=\\n\n", "--include-stop-str-in-output"],
            {"stop": ["a", "\\n\n"], "include_stop_str_in_output": True},
        ),
    ],
    ids=range(7),
)
def test_flags_become_sampling_options(flags, options, records):
    with mock.patch.object(LLM, "stream", autospec=True, side_effect=LLM.stream) as stream:
        records(["a"], "--max-tokens=5", *flags)
    assert stream.call_args.args[2] == [SamplingParams(**{"max_tokens": 5} | options)]


def test_flags_become_options_of_the_engine(records, folder_of):
    draft = str(folder_of("gpt2"))
    flags = "--num-cache-tokens=256 --max-num-batched-tokens=3 --no-enable-prefix-caching"
    expected = records(["abcabc"], "--seed=1")
    with mock.patch("fastdeploy.cli._requests.LLM", side_effect=LLM) as made:
        drafts = f"--draft-model={draft}", "--num-draft-tokens=2"
        assert records(["abcabc"], "--seed=1", *flags.split(), *drafts) == expected
    assert made.call_args.kwargs == {
        "framework": "numpy",
        "max_num_seqs": 8,
        "num_cache_tokens": 256,
        "max_num_batched_tokens": 3,
        "enable_prefix_caching": False,
        "draft_model": draft,
        "num_draft_tokens": 2,
        "tensor_parallel_size": 1,
    }


def test_a_stop_string_typed_in_a_shell(llm, folder_of, monkeypatch, capsys):
    def text_with(flag, forced):
        (token,) = llm.tokenizer.encode(forced).ids
        pipe_in(monkeypatch, json.dumps({"prompt": "a", "allowed_token_ids": [token]}))
        source = "--prompts-file=-", "--input-format=jsonl", "--max-tokens=2"
        assert main(["generate", str(folder_of("llama")), *source, flag, r"\n"]) == 0
        return capsys.readouterr()

    out, err = text_with("--stop", "\n")
    assert out == "a\n\n\n"
    assert r"give --stop-escaped '\n'" in err
    out, err = text_with("--stop-escaped", "\n")
    assert (out, "note" in err) == ("a\n", False)


def test_escape_codes_do_not_reach_a_terminal(llm, folder_of, monkeypatch, capsys):
    (escape,) = llm.tokenizer.encode("\x1b").ids
    line = json.dumps({"prompt": "\x1b]0;a\x07\x9b\r\t\n", "allowed_token_ids": [escape]})
    command = ["generate", str(folder_of("llama")), "--prompts-file=-", "--input-format=jsonl"]
    pipe_in(monkeypatch, line)
    assert main([*command, "--max-tokens=1"]) == 0
    assert capsys.readouterr().out == "\x1b]0;a\x07\x9b\r\t\n\x1b\n"
    pipe_in(monkeypatch, line)
    monkeypatch.setattr(sys, "stdout", Screen())
    assert main([*command, "--max-tokens=1"]) == 0
    assert sys.stdout.shown() == "\\x1b]0;a\\x07\\x9b\\x0d\t\n\\x1b\n"


def test_a_failure_names_its_line_and_the_others_finish(folder_of, tmp_path, capsys):
    banned = {"prompt": "b", "allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}
    lines = ["a", banned, "c" * 99, "d"]
    (source := tmp_path / "in.jsonl").write_text("\n\n".join(map(json.dumps, lines)))
    options = f"--prompts-file={source}", "--output=-", "--max-tokens=2", "--num-cache-tokens=64"
    assert main(["generate", str(folder_of("llama")), *options, "--ignore-eos"]) == 1
    out, err = capsys.readouterr()
    found = list(map(json.loads, out.splitlines()))
    assert [record["finish_reason"] for record in found] == ["length", "error", "error", "length"]
    assert "ban every token" in found[1]["error"] and "the cache holds" in found[2]["error"]
    assert re.search(f"error: line 3 of {source}: .* 1 more of the 4 prompts failed", err)
    assert "prompts[" not in err + out


def test_a_full_disk_leaves_whole_lines(folder_of, tmp_path, capsys):
    command = ["generate", str(folder_of("llama")), *"abcdef", f"--output={tmp_path / 'out'}"]
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (250, usual[1]))
    try:
        assert main([*command, "--max-tokens=1"]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    lines = (tmp_path / "out").read_text("utf-8").splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == ["a", "b"]
    assert "File too large" in capsys.readouterr().err


def test_a_line_in_the_words_of_other_programs(records):
    schema = {"enum": ["abc", "def"]}
    ours = {"prompt": "a", "json_schema": schema, "max_tokens": 3, "seed": 3, "logprobs": 2}
    theirs = {"prompt": "a", "max_completion_tokens": 3.0, "seed": 3.0, "logprobs": True}
    theirs["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    first, second = records([ours, theirs | {"top_logprobs": 2}])
    assert first == second and first["text"] in ('"ab', '"de')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_file_as_windows_saves_it(encoding, folder_of, tmp_path, capsys):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    files = {
        "chat_template.jinja": TEMPLATE + "\n{{ 1 }}\n",
        "schema.json": '{\n"enum": ["é", "世"]}',
        "kwargs.json": '{"mood": "é"}',
        "chats.json": '[{"role": "user", "content": "é"}]',
    }
    files |= {path.name: path.read_text("utf-8") for path in folder.glob("*.json")}
    flags = {"json-schema": "schema", "chat-template-kwargs": "kwargs", "prompts-file": "chats"}
    options = [f"--{flag}={folder / name}.json" for flag, name in flags.items()]
    found = []
    for saving in ("utf-8", None, "\n"), (encoding, None, "\r\n"):
        for name, text in files.items():
            (folder / name).write_text(text, *saving)
        for template in [], [f"--chat-template={folder / 'chat_template.jinja'}"]:
            more = "--output=-", "--seed=1", "--prompt-logprobs=0"
            assert main(["generate", str(folder), *options, *template, *more]) == 0
            found.append(capsys.readouterr().out)
    assert found == found[:1] * 4 and json.loads(found[0])["text"] in ('"é"', '"世"')


@pytest.mark.parametrize(("text", "message"), [("no room", "no room"), ("", "out of memory")])
def test_memory_that_runs_out(text, message, folder_of, capsys):
    with mock.patch.object(LLM, "stream", side_effect=MemoryError(text)):
        assert main(["generate", str(folder_of("llama")), "a"]) == 1
    assert capsys.readouterr().err == f"error: {message}\n"


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("info >&-", "error: standard output is closed\n"),
        ("generate model a >&-", "error: standard output is closed\n"),
        ("chat model >&-", "error: standard output is closed\n"),
        ("chat model <&-", "error: standard input is closed\n"),
        ("generate model --prompts-file - <&-", "error: standard input is closed\n"),
        ("generate model --prompts-file missing 2>&-", ""),
        ("generate --help >/dev/full", "error: [Errno 28] No space left on device\n"),
    ],
    ids=range(7),
)
def test_closed_and_full_streams(command, error, tmp_path):
    for tool in "cat", "grep":  # what Paddle's import runs, but for ccache, whose lack it warns of
        (tmp_path / tool).symlink_to(shutil.which(tool))
    script = f'env -u PYTHONUNBUFFERED PATH="{tmp_path}" "$0" -m fastdeploy {command}'
    run = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (1, "", error)


def test_a_file_needs_no_standard_output(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["generate", str(folder_of("gpt2")), "a", f"--output={tmp_path / 'out'}"]) == 0
    assert json.loads((tmp_path / "out").read_text("utf-8"))["prompt"] == "a"


def test_a_reader_that_has_left(folder_of, monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["generate", str(folder_of("gpt2")), "a"]) == 141
    assert capsys.readouterr().err == ""


def test_two_ranks_share_a_pipe_and_write_once(llm, folder_of, tmp_path):
    launcher = "-m", "paddle.distributed.launch", "--host=127.0.0.1", "--nproc_per_node=2"
    command = sys.executable, "-m", "fastdeploy", "generate", folder_of("llama")
    options = "--tensor-parallel-size=2", "--prompts-file=-", "--output=-", "--temperature=0"
    given = {"input": "\n".join(LINES), "env": launch_environment(), "timeout": 300}
    python(*launcher, f"--log_dir={tmp_path}", *command, *options, "--max-tokens=4", **given)
    first, second = ((tmp_path / f"workerlog.{rank}").read_text("utf-8") for rank in (0, 1))
    found = [json.loads(line)["token_ids"] for line in re.findall('^{"prompt".*', first, re.M)]
    results = llm.generate(LINES, SamplingParams(temperature=0, max_tokens=4))
    assert found == [result.outputs.token_ids for result in results]
    assert "prompt" not in second
