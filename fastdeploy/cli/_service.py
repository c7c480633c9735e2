"""What `serve` and `batch` share: their flags, and a loaded model on each rank."""

from __future__ import annotations

import argparse
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _options
from ._launch import Launch
from ._terminal import Parser

if TYPE_CHECKING:
    from ..engine import LLM
    from ..server import Service


def service_parser(command: str, description: str | None) -> Parser:
    parser = _options.engine_parser(command, description)
    parser.add_argument(
        "--served-model-name", metavar="NAME", help="what requests call it (default MODEL)"
    )
    parser.set_defaults(max_num_seqs=32)
    return parser


def at_least(low: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"expected {low} or more, got {text}")
        return int(text)

    return number


def load_service(arguments: argparse.Namespace, launch: Launch, max_requests: int) -> Service:
    from ..server import Driver, ServedModel, Service

    llm, name = _load(arguments), arguments.served_model_name or arguments.model
    model = ServedModel(llm, name, arguments.chat_template, arguments.chat_template_kwargs)
    return Service(model, Driver(llm.engine(), launch.ranks), max_requests)


def follow(arguments: argparse.Namespace, launch: Launch) -> None:
    """Runs the first rank's steps with it, until it says to stop."""
    from ..server import Driver

    driver = Driver(_load(arguments).engine(), launch.ranks)
    # A launcher signals every rank, but the first needs the others to finish its requests.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    driver.run()


def _load(arguments: argparse.Namespace) -> LLM:
    from ..engine import LLM

    return LLM(arguments.model, **_options.engine_options(arguments))
