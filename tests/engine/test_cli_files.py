"""How the command line reads prompts. No model is needed."""

import csv
import json
import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from fastdeploy._input_limits import LINE
from fastdeploy.cli._lines import read_lines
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
        with pytest.raises(ValueError, match=r"line 2 of standard input is past .* 16,777,216 "):
            prompts("-")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * LINE.most
    assert 2**14 - len(list(pieces)) == LINE.most // 2**16 + 1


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
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(ValueError, match=r"line 1 of .* is not valid JSON.* --input-format text"):
        prompts(tmp_path / "a.jsonl")


TABLE = [["id", " Prompt", "max_tokens"], ["1", 'a, "b";\n\nc', "3"], ["", "", ""], ["2", "世", ""]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t")
def test_tables_as_spreadsheets_save_them(encoding, separator, tmp_path):
    for start, quoting in ("", csv.QUOTE_MINIMAL), (f"sep={separator}\r\n\r\n", csv.QUOTE_ALL):
        with open(path := tmp_path / "a.CSV", "w", encoding=encoding, newline="") as file:
            file.write(start)
            csv.writer(file, delimiter=separator, quoting=quoting).writerows(TABLE)
        first, second = read_prompts(str(path))
        assert (first.prompt, first.fields) == (TABLE[1][1], {"id": "1", "max_tokens": 3})
        assert (second.prompt, second.fields) == ("世", {"id": "2", "max_tokens": None})
        assert second.name == f"line {8 if start else 6} of {path}"


def test_the_cells_of_a_table(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('prompt\n a, b; c\n"d\ne"\n12\n')
    assert prompts(path) == [" a, b; c", "d\ne", "12"]
    path.write_text('id, prompt\n1, "a, b"')
    assert prompts(path) == ["a, b"]
    path.write_text('prompt;top_p;ignore_eos;stop;choices;;\na;0,5;TRUE;1;"[""b""]";;')
    fields = {"top_p": 0.5, "ignore_eos": True, "stop": "1", "choices": ["b"]}
    assert read_prompts(str(path))[0].fields == fields
    path.write_text('prompt,messages\n,"[{""role"": ""user""}]"')
    assert prompts(path) == [[{"role": "user"}]]


CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_files(encoding, indent, tmp_path):
    for value, expected in [
        (["a", [1, 2], {"prompt": "b"}, {"messages": CHAT}, CHAT], ["a", [1, 2], "b", CHAT, CHAT]),
        ([1, 2], [[1, 2]]),
        (CHAT, [CHAT]),
        ({"messages": CHAT}, [CHAT]),
    ]:
        text = json.dumps(value, indent=indent) + "\n"
        (tmp_path / "a.json").write_text(text * 2, encoding, newline="\r\n")
        assert prompts(tmp_path / "a.json") == expected * 2


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"question\nWhy?", "must name a column prompt.*'question'"),
        ("a.csv", b"id,prompt\n1,a, b", "line 2 .* more cells than the header"),
        ("a.csv", b'prompt\na\n"b\nc', "line 3 .* a quote is not closed"),
        ("a.csv", b'prompt\n"Hi," he said', "line 2 .* a quote is misplaced"),
        ("a.csv", b"prompt,Prompt\na,b", "have one name"),
        ("a.csv", b"prompt\ncaf\xe9", "line 2 .* not utf-8"),
        ("a.csv", b"prompt\r\n", "holds no prompt"),
        ("a.txt", "id\tprompt\n1\ta".encode("utf-16"), "give --input-format csv"),
        ("a", b'[\n"a"\n]', "give --input-format json to"),
        ("a.xlsx", b"PK\x03\x04\x14\0", "is a workbook"),
        ("a.json", b'[\n"a",\n"b"\n"c"]', "line 4 .* not valid JSON"),
        ("a.json", b'["a", 5]', "item 2 .* must be text"),
        ("a.json", b'{"prompts": ["a"]}', "got {'prompts'"),
        ("a.json", b"[]", "holds no prompt"),
    ],
    ids=range(14),
)
def test_a_file_that_cannot_be_read_names_the_cause(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        prompts(tmp_path / name)
