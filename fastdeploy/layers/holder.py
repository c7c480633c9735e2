"""Layers that know when someone may have changed them.

A user sees ordinary float32 parameters, and may keep or change them at any time. A model that knows
nobody can do so may pack its matrices, run without Python, and reuse what it has computed. So
reaching a parameter in any public way counts as borrowing it, until no reference to it is left.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import nn
from paddle.base.framework import EagerParamBase

from .._binding import Tensor
from .._binding.paddle_device import wrap
from .._binding.paddle_ops import is_unshared
from .panels import Panels

_ticks = itertools.count(1)
_lock = threading.RLock()


@dataclass(frozen=True)
class Share:
    """The runs of one axis that a rank holds of a parameter."""

    axis: int
    spans: Sequence[range]


def _lending(method: Callable[..., Any]) -> Callable[..., Any]:
    def lend_first(parameters: Parameters, *args: Any) -> Any:
        # Asking for a bias, or adding one, gives nobody the weight.
        is_named = args and isinstance(args[0], str)
        parameters.lend(unpacks=not is_named or args[0] == "weight")
        return method(parameters, *args)

    return lend_first


class Parameters(dict[str, Any]):
    """Stands for a layer's `_parameters`, through which Paddle makes every access to them."""

    latest_change: ClassVar[int] = 0  # of any layer
    last_change = 0
    is_lent = True
    # If not None, the axis of `weight` that runs over a product's outputs. It can then be packed.
    output_axis: int | None = None
    panels: Panels | None = None  # in place of the memory of `weight`

    __getitem__ = _lending(dict.__getitem__)
    __setitem__ = _lending(dict.__setitem__)
    __delitem__ = _lending(dict.__delitem__)
    __reduce_ex__ = _lending(dict.__reduce_ex__)
    get, pop = _lending(dict.get), _lending(dict.pop)
    items, values = _lending(dict.items), _lending(dict.values)

    # For the layer's own use, which must not outlast a call.
    peek: ClassVar[Callable[[Parameters, str], Tensor]] = dict.get

    def note_change(self) -> None:
        Parameters.latest_change = self.last_change = next(_ticks)

    def lend(self, unpacks: bool) -> None:
        with _lock:
            self.note_change()
            self.is_lent = True
            if unpacks and self.panels is not None:
                rows = self.panels.read()
                values = wrap(rows if self.output_axis == 0 else rows.T).clone()
                values._share_underline_tensor_to(self.peek("weight"))
                self.panels = None

    def reclaim(self) -> None:
        with _lock:
            if not self.is_lent or not self._is_unshared():
                return
            if self.panels is None and self._can_pack():
                values = np.asarray(self.peek("weight"))
                self.panels = Panels.of(values if self.output_axis == 0 else values.T)
                # A product in another thread may have taken the weight before it saw the panels.
                if not self._is_unshared():
                    self.panels = None
                    return
                self.peek("weight")._clear_data()
            self.is_lent = False

    def _is_unshared(self) -> bool:
        return all(self.peek(name) is None or is_unshared(self, name) for name in self)

    def _can_pack(self) -> bool:
        weight = self.peek("weight")
        return (
            self.output_axis is not None
            and weight.place.is_cpu_place()
            and (weight.dtype, weight.ndim) == (paddle.float32, 2)
        )


class Holder(nn.Layer):
    """Its forward pass reads parameters with `self.peek(name)`."""

    def __init__(self) -> None:
        super().__init__()
        object.__setattr__(self, "_parameters", Parameters())
        # By parameter: the shape that it has on one rank, and this rank's share of that.
        self.layouts: dict[str, tuple[list[int], Share | None]] = {}

    def peek(self, name: str) -> Tensor:
        return self._parameters.peek(name)

    def add_weight(
        self,
        name: str,
        shape: list[int],
        dtype: str,
        initializer: Any = None,
        share: Share | None = None,
    ) -> None:
        """Adds a frozen parameter, zero by default. Every rank draws the whole, to keep in step."""
        self.layouts[name] = shape, share
        if initializer is None:
            values = paddle.zeros(_shape_of(shape, share), dtype)
        else:
            # Paddle 2 draws no 16-bit numbers on the CPU.
            values = initializer if paddle.is_tensor(initializer) else _draw(shape, initializer)
            if _shape_of(shape, share) != shape and share:
                values = values.index_select(
                    paddle.to_tensor([*itertools.chain(*share.spans)]), share.axis
                )
        setattr(self, name, EagerParamBase.from_tensor(values.astype(dtype), trainable=False))

    def add_matrix(
        self, shape: list[int], output_axis: int, dtype: str, initializer: Any, share: Share | None
    ) -> None:
        """Adds `weight`, which can be packed. Zeros on the CPU then take no memory."""
        parameters = self._parameters
        parameters.output_axis = output_axis
        if initializer is not None or dtype != "float32" or paddle.get_device() != "cpu":
            self.add_weight("weight", shape, dtype, initializer, share)
            return
        self.layouts["weight"] = shape, share
        own = _shape_of(shape, share)
        self.weight = EagerParamBase(own, dtype, trainable=False)
        parameters.panels = Panels(own[output_axis], own[1 - output_axis], np.float16)

    @property
    def panels(self) -> Panels | None:
        return self._parameters.panels

    @property
    def output_axis(self) -> int | None:
        return self._parameters.output_axis

    def renew_panels(self, dtype: Any) -> None:
        """Replaces the panels with zeros of `dtype`, for a checkpoint to write."""
        old = self._parameters.panels
        self._parameters.note_change()
        self._parameters.panels = Panels(old.outputs, old.inputs, dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._note_change()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._note_change()

    def add_sublayer(self, *args: Any, **kwargs: Any) -> Any:
        self._note_change()
        return super().add_sublayer(*args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._note_change()
        return super().register_forward_pre_hook(*args, **kwargs)

    def register_forward_post_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._note_change()
        return super().register_forward_post_hook(*args, **kwargs)

    def _note_change(self) -> None:
        if isinstance(parameters := vars(self).get("_parameters"), Parameters):
            parameters.note_change()


def _shape_of(shape: list[int], share: Share | None) -> list[int]:
    return [
        sum(map(len, share.spans)) if share and axis == share.axis else size
        for axis, size in enumerate(shape)
    ]


def _draw(shape: list[int], initializer: Any) -> Tensor:
    attributes = paddle.ParamAttr(initializer=initializer, trainable=False)
    return nn.Layer().create_parameter(shape, attributes, "float32")


def settle(layer: nn.Layer) -> tuple[object, ...] | None:
    """Takes back every parameter that nobody holds any more.

    Returns a value that stays the same for as long as the layer's results do. That is None if they
    can change unseen: through a borrowed parameter, a hook, or a layer of another kind.
    """
    state: list[object] = []
    is_sealed = True
    for each in layer.sublayers(include_self=True):
        is_sealed &= not (
            each._forward_pre_hooks or each._forward_post_hooks or "forward" in vars(each)
        )
        if isinstance(each, Holder):
            each._parameters.reclaim()
            is_sealed &= not each._parameters.is_lent
            state.append(each._parameters.last_change)
        else:
            is_sealed &= type(each) is nn.LayerList
    return tuple(state) if is_sealed else None
