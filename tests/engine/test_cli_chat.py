"""python -m fastdeploy chat."""

import sys
from unittest import mock

import pytest

from fastdeploy import SamplingParams
from fastdeploy.checkpoints import Checkpoint
from fastdeploy.cli import main
from fastdeploy.cli._output import Output
from tests.engine.cli_tools import TEMPLATE, Screen, pipe_in

PARAMS = SamplingParams(seed=1, max_tokens=4, regex="[a-z]{9}")
FLAGS = "--seed=1", "--max-tokens=4", "--regex=[a-z]{9}", "--system=S"


@pytest.fixture
def chat(folder_of):
    def run(*options):
        model = str(folder_of("llama"))
        return main(["chat", model, f"--chat-template={TEMPLATE}", *FLAGS, *options])

    return run


@pytest.fixture
def reply(llm):
    """To the turns so far, the user's and the assistant's by turns."""

    def run(*turns):
        messages = [{"role": "system", "content": "S"}]
        for index, text in enumerate(turns):
            messages.append({"role": ("user", "assistant")[index % 2], "content": text})
        return llm.chat(messages, PARAMS, chat_template=TEMPLATE)[0].outputs.text

    return run


def test_piped_and_given_messages_make_one_conversation(chat, reply, monkeypatch, capsys):
    first = reply("Hi")
    second = reply("Hi", first, "/clear")
    assert second != reply("/clear")
    pipe_in(monkeypatch, "Hi\r\n\n/clear")
    for messages in [], ["Hi", "/clear"]:
        assert chat(*messages) == 0
        out, err = capsys.readouterr()
        assert out == f"{first}\n\n{second}\n"
        assert err == "note: the reply was cut off by --max-tokens\n" * 2


def test_a_pipe_ends_at_a_refused_message(chat, reply, monkeypatch, capsys):
    pipe_in(monkeypatch, f"Hi\n{'x' * 999}\nHi")
    assert chat() == 1
    out, err = capsys.readouterr()
    assert out.split() == [reply("Hi")]
    assert "error: the conversation up to line 2 of standard input " in err
    pipe_in(monkeypatch, "\n")
    assert chat() == 1
    assert "holds no message" in capsys.readouterr().err


def test_at_a_terminal(chat, reply, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", Screen(f"Hi\n\n{'x' * 999}\nMore\n/clear\nMore\n"))
    assert chat() == 0
    out, err = capsys.readouterr()
    assert out.splitlines() == [reply("Hi"), reply("Hi", reply("Hi"), "More"), reply("More")]
    assert (err.count(">>> "), err.count("error: the conversation up to this message")) == (7, 1)


def test_ctrl_c_stops_a_reply_and_keeps_its_start(chat, reply, monkeypatch):
    written = []

    def write(self, text):
        written.append(text)
        if len(written) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stdin", Screen("Hi\nMore\n"))
    with mock.patch.object(Output, "write", write):
        assert chat() == 0
    start = reply("Hi")[:2]
    assert "".join(written).splitlines() == [start, reply("Hi", start, "More")]


def test_escape_codes_in_a_reply(chat, monkeypatch):
    monkeypatch.setattr(sys, "stdout", Screen())
    assert chat("Hi", r"--regex=\x1b\[2J") == 0
    assert sys.stdout.shown() == "\\x1b[2J\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "has no chat template"),
        (["--chat-template=typo.jinja"], "neither Jinja text nor the name"),
        (["--chat-template={{ raise_exception('\x1bc') }}"], r"refused the conversation: \x1bc"),
    ],
    ids=range(3),
)
def test_a_template_is_tried_before_the_weights(options, message, folder_of, capsys):
    with mock.patch.object(Checkpoint, "tensors", side_effect=AssertionError):
        assert main(["chat", str(folder_of("llama")), "Hi", *options]) == 1
    assert message in capsys.readouterr().err
