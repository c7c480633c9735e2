"""Puts our ops in the place of an installed FastDeploy's."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from .ops import gpu
from .ops.gpu._drop_in import DROP_INS

_THEIR_OPS = "fastdeploy.model_executor.ops.gpu"
# FastDeploy's kernels read these variables, where ours take a keyword.
_SETTINGS = {
    "set_stop_value_multi_ends": ("PREFILL_NODE_ONE_STEP_STOP", "prefill_one_step_stop"),
    "update_inputs_v1": ("PREFILL_NODE_ONE_STEP_STOP_V1", "prefill_one_step_stop"),
    "ngram_match": ("INFER_WITH_REFERENCE_TOKENUM_THRESHOLD", "token_budget"),
}


def stand_in(names: str | Iterable[str] | None = None) -> list[str]:
    """Replaces FastDeploy's ops with ours in this process, also where they were already imported.

    Args:
        names: The ops to replace. None means all that both have. "top_p_sampling" is Paddle's.

    Returns:
        The names that were replaced, in alphabetical order.

    Raises:
        ValueError: If either side lacks an op that was named. Nothing is then replaced.
        RuntimeError: If FastDeploy is not installed.
    """
    if __package__ == "fastdeploy":
        raise RuntimeError("stand_in needs FastDeploy, but `fastdeploy` here is fastdeploy-ops")
    theirs = importlib.import_module(_THEIR_OPS)
    homes = {name: theirs for name in DROP_INS if hasattr(theirs, name)}
    if "paddle" in sys.modules:  # FastDeploy has imported it
        homes["top_p_sampling"] = sys.modules["paddle"].tensor
    chosen = sorted(homes if names is None else {names} if isinstance(names, str) else set(names))
    if unknown := [name for name in chosen if name not in homes]:
        raise ValueError(f"stand_in can replace {', '.join(sorted(homes))}; got {unknown}")

    originals = [getattr(homes[name], name) for name in chosen]
    ours = {id(op): _configured(name) for name, op in zip(chosen, originals, strict=True)}
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not _keeps_its_own(name):
            namespace = vars(module)
            namespace.update({k: ours[id(v)] for k, v in list(namespace.items()) if id(v) in ours})
    return chosen


def _keeps_its_own(module: str) -> bool:
    """The modules that define the originals keep them, for comparison, and so does this package."""
    package = module.partition(".")[0]
    is_paddles = package == "paddle" and module != "paddle.tensor"
    return is_paddles or package == __package__ or module.startswith(f"{_THEIR_OPS}.")


def _configured(name: str) -> Callable[..., Any]:
    op: Callable[..., Any] = getattr(gpu, name)
    variable, keyword = _SETTINGS.get(name, ("", ""))
    value = os.environ.get(variable, "")
    if value and not value.isdecimal():
        raise ValueError(f"{variable} must be a whole number, got {value!r}")
    return functools.partial(op, **{keyword: int(value)}) if value else op
