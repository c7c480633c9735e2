"""The flags that the commands share. Most are named after an argument in Python."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from .._text_files import read_text
from ._terminal import Parser, tell

if TYPE_CHECKING:
    from ..engine.params import Option

Flags: TypeAlias = Mapping[str, Mapping[str, Any]]

_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t", "\\\\": "\\"}


_NO_LIMIT = "none"


def _count_or_none(text: str) -> int | str:
    try:
        return _NO_LIMIT if text.lower() == _NO_LIMIT else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or none, got {text!r}") from None


def _ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ids such as 2,198, got {text!r}") from None


def _unescaped(text: str) -> str:
    try:
        return re.sub(r"\\.?", lambda match: _ESCAPES[match[0]], text, flags=re.DOTALL)
    except KeyError as error:
        known = " ".join(_ESCAPES)
        raise argparse.ArgumentTypeError(f"{error.args[0]} is not one of {known}") from None


def _text_or_file(text: str) -> str:
    # Not isfile(), which would pass over the pipe of a shell's <(...).
    if not os.path.exists(text) or os.path.isdir(text):
        return text
    try:
        return read_text(text)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error}") from None


def _shown(text: str) -> str:
    return repr(text if len(text) <= 200 else f"{text[:200]}...")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(_text_or_file(text))
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(
            f"{_shown(text)} is neither JSON nor a file of JSON: {error}"
        ) from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, got {_shown(text)}")
    return value


_REPEATED = {"action": "append", "metavar": "TEXT"}
# How a flag takes each kind of option of SamplingParams.
_KINDS: Mapping[Any, Mapping[str, Any]] = {
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    bool: {"action": argparse.BooleanOptionalAction},
    "text": {"metavar": "TEXT"},
    "texts": _REPEATED,
    "ids": {"type": _ids, "action": "extend", "metavar": "ID,..."},
    "schema": {"type": _json_object, "metavar": "JSON|FILE"},
    "biases": {"type": lambda text: with_int_keys(_json_object(text)), "metavar": "JSON|FILE"},
}
_TEMPLATE: Flags = {
    "chat_template": {
        "type": _text_or_file,
        "metavar": "JINJA|FILE|NAME",
        "help": "in place of the checkpoint's default",
    },
    "chat_template_kwargs": {
        "type": _json_object,
        "metavar": "JSON|FILE",
        "help": "variables for the template",
    },
}
_ENGINE: Flags = {
    "revision": {"help": "a branch, tag or commit on the hub"},
    "use_generation_config": {
        "action": argparse.BooleanOptionalAction,
        "help": "take unset sampling options from the checkpoint (the default)",
    },
    "framework": {"choices": ["paddle", "torch", "numpy"], "help": "default: numpy on one CPU"},
    "device": {"help": "cpu, cuda or cuda:N"},
    "dtype": {"choices": ["auto", "float32", "float16", "bfloat16"]},
    "quantization": {"choices": ["wint8", "wint4"], "help": "round the weights to 8 or 4 bits"},
    "max_num_seqs": {
        "type": int,
        "default": 8,
        "help": "sequences that run at once (default %(default)s)",
    },
    "max_num_batched_tokens": {"type": int, "help": "the most tokens in a step"},
    "num_cache_tokens": {"type": int, "help": "the most tokens that the cache holds"},
    "enable_prefix_caching": {
        "action": argparse.BooleanOptionalAction,
        "help": "reuse the work on prompts that start alike (the default)",
    },
    "gpu_memory_utilization": {"type": float, "help": "the cache's part of the free memory"},
    "batch_invariant": {
        "action": "store_true",
        "default": None,
        "help": "on a GPU, let a seed fix the text in any batch",
    },
    "enforce_eager": {"action": "store_true", "default": None, "help": "use no CUDA graphs"},
    "num_draft_tokens": {"type": int, "help": "speculate on this many tokens a step"},
    "draft_model": {"metavar": "MODEL", "help": "a smaller model that proposes them"},
    "tensor_parallel_size": {
        "type": int,
        "default": 1,
        "metavar": "N",
        "help": "split the model over N processes, started by paddle.distributed.launch",
    },
}


def with_int_keys(biases: Mapping[str, Any]) -> dict[Any, Any]:
    """JSON's keys are text."""
    return {int(key) if key.isdecimal() else key: value for key, value in biases.items()}


def request_options() -> Mapping[str, Option]:
    from ..engine.params import OPTIONS  # `info` must work without the kernels

    return OPTIONS


def _sampling_flags(left_out: Collection[str]) -> Flags:
    flags = {
        name: {
            **_KINDS[option.kind],
            "help": option.help + "; may be repeated" * (option.kind == "texts"),
        }
        for name, option in request_options().items()
        if name not in left_out
    }
    flags["max_tokens"]["type"] = _count_or_none
    escapes = r"like --stop, where \n, \r, \t and \\ stand for their characters"
    return flags | {"stop_escaped": {**_REPEATED, "type": _unescaped, "help": escapes}}


def model_parser(command: str, description: str | None, left_out: Collection[str] = ()) -> Parser:
    sampling = _sampling_flags(left_out)
    parser = engine_parser(command, description, sampling=sampling)
    parser.set_defaults(sampling_names=list(sampling))
    return parser


def engine_parser(command: str, description: str | None, **more_groups: Flags) -> Parser:
    parser = Parser(f"python -m fastdeploy {command}", description=description)
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    for title, flags in (more_groups | {"conversations": _TEMPLATE, "model": _ENGINE}).items():
        group = parser.add_argument_group(title)
        for name, settings in flags.items():
            group.add_argument("--" + name.replace("_", "-"), **settings)
    return parser


def sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those for SamplingParams."""
    options = given(arguments, arguments.sampling_names)
    if options.get("max_tokens") == _NO_LIMIT:
        options["max_tokens"] = None
    for stop in options.get("stop", ()):
        # It is not read as an escape, since code and LaTeX do stop at a real backslash.
        if re.search(r"\\[nrt]", stop):
            tell(
                f"note: --stop '{stop}' looks for a backslash. "
                f"For a line break or a tab give --stop-escaped '{stop}'"
            )
    if escaped := options.pop("stop_escaped", None):
        options["stop"] = [*options.get("stop", ()), *escaped]
    return options


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those for LLM."""
    return {"framework": _quickest_framework(arguments)} | given(arguments, _ENGINE)


def _quickest_framework(arguments: argparse.Namespace) -> str:
    """All give the same bits on the CPU, where NumPy starts seconds sooner."""
    from .._binding import build

    has_gpu_paddle = build.PADDLE.startswith("paddlepaddle-gpu") and arguments.device != "cpu"
    if arguments.tensor_parallel_size > 1 or has_gpu_paddle:
        return "paddle"
    return "numpy" if arguments.device in (None, "cpu") else "torch"


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Flags that are left out keep the defaults that they have in Python."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}
