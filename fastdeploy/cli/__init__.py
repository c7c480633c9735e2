"""`python -m fastdeploy`. The commands are public; the code here is not."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from . import _batch, _chat, _generate, _info, _serve, _terminal

_COMMANDS = {"info": _info, "generate": _generate, "chat": _chat, "serve": _serve, "batch": _batch}


def main(argv: Sequence[str] | None = None) -> int:
    _terminal.plug_closed_streams()
    parser = _terminal.Parser(prog="python -m fastdeploy")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, add_help=False, help=command.__doc__).set_defaults(
            run=command.run
        )
    try:
        try:
            arguments, rest = parser.parse_known_args(argv)
            arguments.run(rest)
        finally:
            _terminal.flush_output()
    except KeyboardInterrupt:
        _terminal.tell("\ninterrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has left, as `head` does
        return 128 + signal.SIGPIPE
    except MemoryError as error:
        _terminal.tell(f"error: {str(error) or 'out of memory'}")
        return 1
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        _terminal.tell(f"error: {error}")
        return 1
    return 0
