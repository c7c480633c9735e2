"""Importing this imports Paddle for a user who has not, and undoes its changes to logging."""

import logging
import warnings


def _import_paddle() -> None:
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    # It is about compiling through Paddle, which we never do.
    warnings.filterwarnings("ignore", "No ccache found", module="paddle")
    import paddle  # noqa: F401

    root.setLevel(level)
    for handler in set(root.handlers).difference(handlers):
        root.removeHandler(handler)


_import_paddle()
