"""Continue prompts, from the arguments or from a file."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable, Sequence

from . import _options
from ._launch import Launch
from ._output import as_json, as_text, in_order, open_output
from ._prompt_files import FORMATS, Entry, read_prompts
from ._terminal import standard_output, tell


def run(argv: Sequence[str]) -> None:
    arguments = _parse(argv)
    if arguments.output in (None, "-"):
        standard_output()
    options = _options.sampling_options(arguments)
    launch = Launch(arguments.tensor_parallel_size)
    entries = [Entry(f"prompt {number}", text) for number, text in enumerate(arguments.prompts, 1)]
    if arguments.prompts_file:
        entries += launch.read(lambda: read_prompts(arguments.prompts_file, arguments.input_format))

    from ._requests import RequestMaker, stream  # --help should not wait for the tokenizers

    maker = RequestMaker(arguments, options)
    requests = list(map(maker.make, entries))
    llm = maker.load()

    start, num_new, is_first, cut = time.perf_counter(), 0, True, []
    failures = []
    with (
        contextlib.closing(_Progress(is_shown=launch.is_first)) as bar,
        stream(llm, requests, on_progress=bar.update) as news,
        open_output(arguments.output, launch, arguments.overwrite) as output,
    ):
        for item in in_order(news):
            if output.is_terminal:
                bar.close()  # the text itself now shows the progress
            if not arguments.output:
                output.write(as_text(item, requests[item.index], is_first))
            elif item.result:
                output.write_record(as_json(item.result, requests[item.index]))
            num_new, is_first = num_new + len(item.token_ids), item.result is not None
            if item.result and (why := requests[item.index].unasked_cut(item.result)):
                cut.append(f"{requests[item.index].entry.name} was cut off by {why}")
            if item.result and (why := requests[item.index].failure(item.result)):
                failures.append(why)
    seconds, num_read = time.perf_counter() - start, sum(len(request.ids) for request in requests)
    if launch.is_first:
        if cut:
            tell(
                f"note: {cut[0]}" + f", and {len(cut) - 1} more texts were cut off" * (len(cut) > 1)
            )
        tell(
            f"{num_new} new tokens after {num_read} of prompt in {seconds:.2f} s: "
            f"{num_new / seconds:.1f} tokens/s"
        )
    if failures:
        more = f". {len(failures) - 1} more of the {len(requests)} prompts failed"
        raise RuntimeError(failures[0] + more * (len(failures) > 1))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _options.model_parser("generate", __doc__)
    parser.usage = "%(prog)s MODEL [PROMPT ...] [options]"
    parser.add_argument("prompts", metavar="PROMPT", nargs="*", help="raw text")
    parser.add_argument(
        "--prompts-file", metavar="FILE", help="text, JSON or CSV; - is standard input"
    )
    parser.add_argument(
        "--input-format",
        choices=list(FORMATS),
        help="of --prompts-file (by default its name decides, or else it is text)",
    )
    parser.add_argument("--output", metavar="FILE", help="write JSON Lines; - is standard output")
    parser.add_argument(
        "--overwrite", action="store_true", help="keep no copy of what --output holds"
    )
    arguments = parser.parse_intermixed_args(argv)

    source, target = arguments.prompts_file, arguments.output
    if not arguments.prompts and not source:
        parser.error("give a PROMPT or --prompts-file")
    if arguments.input_format and not source:
        parser.error("--input-format needs --prompts-file")
    for name in _options.given(arguments, ["logprobs", "prompt_logprobs", "prompt_logprobs_from"]):
        if not target:
            parser.error(f"--{name.replace('_', '-')} needs --output")
    if target and target != "-":
        if not os.path.isdir(os.path.dirname(target) or ".") or os.path.isdir(target):
            parser.error(f"--output must name a file in a folder that exists, got {target}")
        # Through this name a file is found that the shell has opened, as in `< prompts.txt`.
        read = "/dev/stdin" if source == "-" else source
        if read and all(map(os.path.isfile, [read, target])) and os.path.samefile(read, target):
            parser.error(f"--output would overwrite the prompts in {target}")
    return arguments


class _Progress:
    """A bar on standard error, once the work has taken a while."""

    def __init__(self, is_shown: bool) -> None:
        from tqdm import tqdm

        interval = 0.1 if sys.stderr.isatty() else 30  # a log needs few lines
        timing = {"delay": max(interval, 1), "mininterval": interval}
        self._bar = tqdm(unit=" tokens", leave=False, disable=not is_shown, **timing)
        self.close: Callable[[], None] = self._bar.close

    def update(self, done: int, total: int) -> None:
        self._bar.total = total
        self._bar.update(done - self._bar.n)
