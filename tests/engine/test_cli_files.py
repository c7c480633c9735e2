"""How the command line reads prompts. No model is needed."""

import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from fastdeploy.cli._lines import MOST_LINE_CHARS, read_lines
from fastdeploy.cli._prompt_files import read_prompts
from tests.engine.cli_tools import LINES, pipe_in


def deliver(monkeypatch, pieces):
    stream = SimpleNamespace(read1=lambda size: next(pieces, b""))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=stream))


def prompts(path, format=None):
    return [entry.prompt for entry in read_prompts(str(path), format)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_editors_save_them(encoding, newline, tmp_path, monkeypatch):
    path = tmp_path / "my prompts.txt"
    path.write_bytes(newline.join([LINES[0], "", " \t", *LINES[1:], "", ""]).encode(encoding))
    deliver(monkeypatch, (bytes([byte]) for byte in path.read_bytes()))
    for source, name in (str(path), path), ("-", "standard input"):
        names = [f"line {number} of {name}" for number in (1, 4, 5, 6)]
        found = [(entry.name, entry.prompt) for entry in read_prompts(source)]
        assert found == list(zip(names, LINES, strict=True))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\r\n" * 50_000 + b"\xe9a\nb", "line 50001 of .* is not utf-8"),
        (b"a\rb\xe4\xb8", "line 2 of .* is not utf-8"),
        ("a\nb".encode("utf-16")[:-1], "line 2 of .* is not utf-16"),
    ],
    ids=range(3),
)
def test_the_line_of_a_bad_byte(data, message, tmp_path):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        prompts(tmp_path / "a")


def test_a_line_is_given_before_the_next_is_awaited(monkeypatch):
    deliver(monkeypatch, pieces := iter([b"a\n", b"b\n"]))
    assert next(read_lines("-")) == ("line 1 of standard input", "a")
    assert list(pieces) == [b"b\n"]


def test_a_huge_line_is_refused_at_the_limit(monkeypatch):
    deliver(monkeypatch, pieces := iter([b"a\n", *[b"x" * 2**16] * 2**14]))  # a gigabyte
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"line 2 of standard input is too long.* 16,777,216 "):
            prompts("-")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * MOST_LINE_CHARS
    assert 2**14 - len(list(pieces)) == MOST_LINE_CHARS // 2**16 + 1


def test_the_format(tmp_path, monkeypatch, capsys):
    line = '{"prompt": "x"}'
    for name in "a.jsonl", "a.NDJSON", "a.json", "a.txt":
        (path := tmp_path / name).write_text(line)
        assert prompts(path) == [line if name == "a.txt" else "x"]
        assert (prompts(path, "text"), prompts(path, "jsonl")) == ([line], ["x"])
    for text in line, '{"messages": []}':
        pipe_in(monkeypatch, text)
        with pytest.raises(ValueError, match=r"line 1 of standard input .* --input-format jsonl"):
            prompts("-")
    for text, is_doubtful in ('"Hi"', True), ("[1]", True), ('"Hi," he', False), ("12", False):
        pipe_in(monkeypatch, text)
        assert prompts("-") == [text]
        assert ("--input-format jsonl" in capsys.readouterr().err) == is_doubtful


@pytest.mark.parametrize("text", ['[\n  "a"\n]', "[" * 100_000], ids=range(2))
def test_json_that_is_not_a_value_a_line(text, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=r"line 1 of .* is not valid JSON.* --input-format text"):
        prompts(tmp_path / "a.json")
