"""Talk with a chat model: type a message a line, or pipe them in."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from . import _options
from ._launch import Launch
from ._lines import read_lines
from ._output import open_output
from ._prompt_files import Entry
from ._terminal import standard_input, standard_output, tell

if TYPE_CHECKING:
    from ._conversation import Conversation

_PROMPT = ">>> "
_FOR_FILES = "n", "logprobs", "prompt_logprobs", "prompt_logprobs_from"


def run(argv: Sequence[str]) -> None:
    parser = _options.model_parser("chat", __doc__, left_out=_FOR_FILES)
    parser.usage = "%(prog)s MODEL [MESSAGE ...] [options]"
    parser.add_argument(
        "messages", metavar="MESSAGE", nargs="*", help="your turns, in place of standard input"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    arguments = parser.parse_intermixed_args(argv)
    standard_output()
    options = _options.sampling_options(arguments)
    launch = Launch(arguments.tensor_parallel_size)
    is_typed = not arguments.messages and standard_input().isatty() and not launch.is_split

    # --help should not wait for the tokenizers.
    from ._conversation import Conversation
    from ._requests import RequestMaker

    maker = RequestMaker(arguments, options)
    start = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    # A missing template, or one that takes no system prompt, shows before the weights are read.
    maker.make(Entry("the conversation", [*start, {"role": "user", "content": "Hi"}], is_chat=True))
    llm = maker.load()

    with open_output(None, launch) as output:
        conversation = Conversation(llm, maker, start, output)
        if is_typed:
            _converse(conversation)
            return
        given = [(f"message {number}", text) for number, text in enumerate(arguments.messages, 1)]
        for index, (name, text) in enumerate(given or _piped(launch)):
            output.write("\n" * (index > 0))
            conversation.reply(text, name)


def _piped(launch: Launch) -> Iterator[tuple[str, str]]:
    """A line is answered before the next is awaited, so another program can hold the talk."""
    lines = read_lines("-")
    if (line := launch.read(lambda: next(lines, None))) is None:
        raise ValueError("standard input holds no message")
    while line:
        yield line
        line = launch.read(lambda: next(lines, None))


def _converse(conversation: Conversation) -> None:
    """Someone at a terminal keeps the conversation after a refused message or Ctrl-C."""
    with contextlib.suppress(ImportError):  # some builds of Python lack it
        import readline  # noqa: F401  # gives input() editing and a history

    tell("Ctrl-C stops a reply, /clear starts over, and Ctrl-D leaves.")
    while (text := _ask()) is not None:
        if text.strip() == "/clear":
            conversation.clear()
        elif text.strip():
            try:
                conversation.reply(text, "this message")
            except KeyboardInterrupt:
                pass
            except (RuntimeError, ValueError) as error:
                tell(f"error: {error}\nSend another message, or /clear to start over.")


def _ask() -> str | None:
    try:
        if sys.stdout.isatty():
            return input(_PROMPT)
        print(
            _PROMPT, end="", file=sys.stderr, flush=True
        )  # input() would put it among the replies
        return input()
    except EOFError:
        tell("")
        return None
