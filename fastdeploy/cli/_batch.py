"""Run a file of requests in OpenAI's batch format. Run again, it does only those that are left."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Any

from ._launch import Launch
from ._lines import all_lines, name_of
from ._service import follow, load_service, service_parser
from ._terminal import tell


def run(argv: Sequence[str]) -> None:
    parser = service_parser("batch", __doc__)
    parser.add_argument("--input", metavar="FILE", required=True, help="- is standard input")
    parser.add_argument("--output", metavar="FILE", required=True, help="results are added to it")
    arguments = parser.parse_args(argv)
    from .. import server  # noqa: I001  # --help should not wait for it, and it names the extra
    from tqdm import tqdm

    launch = Launch(arguments.tensor_parallel_size)
    if not launch.is_first:
        return follow(arguments, launch)
    numbered = enumerate(all_lines(arguments.input, passes_faults=True), 1)
    lines = ((f"line {number}", line) for number, line in numbered if line.strip())
    if not (first := next(lines, None)):
        raise ValueError(f"{name_of(arguments.input)} holds no request")

    errors: list[str] = []

    def note(result: dict[str, Any]) -> None:
        bar.update()
        if result["error"] and not errors:
            errors.append(result["error"]["message"])

    interval = 1 if sys.stderr.isatty() else 30  # a log needs few lines
    with server.Results.open(arguments.output) as results:
        # Twice as many as run, so that the next are ready when those end.
        service = load_service(arguments, launch, 2 * arguments.max_num_seqs)
        with tqdm(unit=" requests", leave=False, delay=interval, mininterval=interval) as bar:
            counts = server.run_batch(service, itertools.chain([first], lines), results, note)
    tell(
        f"{counts['answered']} answered, {counts['failed']} failed, "
        f"{counts['skipped']} already in {arguments.output}"
    )
    if errors:
        tell(f"the first failure: {errors[0]}")
