"""`python -m fastdeploy`. The commands are public; the code here is not."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from . import _generate, _info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fastdeploy")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in ("info", _info), ("generate", _generate):
        commands.add_parser(name, add_help=False, help=command.__doc__).set_defaults(
            run=command.run
        )
    arguments, rest = parser.parse_known_args(argv)
    try:
        arguments.run(rest)
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does. Python's last flush must not complain too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
