"""Finds the layers, optimisers and traced programs that hold a parameter. Paddle lists none."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import paddle

from .._binding import Tensor, paddle_hooks

# An optimiser's attributes, its groups, a group, and the group's parameters.
_DEPTH = 4


def tensors_of(holder: Any) -> Iterator[Tensor]:
    """The tensors in an object's attributes, and in its lists and dicts."""
    return _tensors_in(vars(holder), _DEPTH)


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, paddle.Tensor):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for each in list(value.values() if isinstance(value, dict) else value):
            yield from _tensors_in(each, depth - 1)


def other_holder(weight: Tensor, module: paddle.nn.Layer) -> Any:
    """One that would go on using `weight` if `module` replaced it, or None."""
    if _find(weight, module) is None:
        return None
    gc.collect()  # it may have been dropped already
    return _find(weight, module)


def _find(weight: Tensor, module: paddle.nn.Layer) -> Any:
    kinds = paddle.nn.Layer, paddle.optimizer.Optimizer, *paddle_hooks.traced_program_kinds()
    objects, address = gc.get_objects(), weight.data_ptr()
    # By type, since `isinstance` would run code of the objects' own.
    found = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    for each in [each for each in objects if type(each) in found]:
        held = each.parameters() if isinstance(each, paddle.DataParallel) else tensors_of(each)
        uses = sum(one is weight or bool(address and one.data_ptr() == address) for one in held)
        if uses > (each is module):
            return each
    return None
