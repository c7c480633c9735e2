"""Between a quantized matrix's plain integers and our layout: see csrc/ops/quantized/weight.h."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ops.gpu import QuantizedWeight
from ._panels import WIDTH, from_panels

BLOCK = 32


@dataclass(frozen=True)
class Levels:
    """Weight [n, k] is `(levels[n, k] - zeros[n, g]) * scales[n, g]`, for `g = groups[k]`.

    In a stack of matrices, each array has one more axis in front.
    """

    bits: int
    levels: NDArray[np.uint8]
    scales: NDArray[Any]
    zeros: NDArray[Any] | None  # None is 2^(bits - 1)
    groups: NDArray[Any]

    def values(self) -> NDArray[np.float32]:
        def spread(per_group: NDArray[Any]) -> NDArray[np.float32]:
            return _take(per_group.astype(np.float32), self.groups)

        zeros = np.float32(2 ** (self.bits - 1)) if self.zeros is None else spread(self.zeros)
        return (self.levels - zeros) * spread(self.scales)

    def pack(self) -> QuantizedWeight:
        """Of NumPy's arrays. It has `order` and `zeros` only if it needs them."""
        *stack, outputs, inputs = self.levels.shape
        order, block_groups = _places_of(self.groups)
        # Each of our groups lies within one of these, and has a copy of its scale.
        starts = np.nonzero(np.diff(block_groups))[-1] + 1
        group_blocks = int(np.gcd.reduce(starts)) or block_groups.shape[-1]

        def per_group(values: NDArray[Any]) -> NDArray[Any]:
            chosen = _take(values, block_groups[..., ::group_blocks])
            return _as_panels(chosen.astype(self.scales.dtype))

        is_plain = (order[..., :inputs] == np.arange(inputs)).all()
        shape = -(-outputs // WIDTH), block_groups.shape[-1], self.bits, WIDTH
        words = np.empty((*stack, *shape), np.int32)
        for at in np.ndindex(*stack):  # so that the copies are of one expert
            if is_plain:
                levels = np.zeros((outputs, order.shape[-1]), np.uint8)
                levels[:, :inputs] = self.levels[at]
            else:
                levels = _take(self.levels[at], order[at])
            fours = levels.view(np.int32)
            by_output = fours if self.bits == 8 else fours[:, ::2] | fours[:, 1::2] << 4
            words[at] = _as_panels(by_output).reshape(shape)
        zeros = self.zeros
        return QuantizedWeight(
            words,
            per_group(self.scales),
            None if zeros is None or (zeros == 2 ** (self.bits - 1)).all() else per_group(zeros),
            None if is_plain else order,
            inputs,
            outputs,
            group_blocks * BLOCK,
        )

    @classmethod
    def unpack(cls, weight: QuantizedWeight) -> Levels:
        """`weight` is of NumPy's arrays."""
        words, inputs, outputs = weight.words, weight.in_features, weight.out_features
        by_word = from_panels(words.reshape(*words.shape[:-3], -1, WIDTH), outputs)
        fields = np.ascontiguousarray(by_word)[..., None].view(np.uint8)
        if weight.bits == 4:
            fields = np.concatenate([fields & 15, fields >> 4], -1)
        levels = fields.reshape(*by_word.shape[:-1], -1)
        if weight.order is None:
            places = np.broadcast_to(np.arange(inputs), (*words.shape[:-4], inputs))
            levels = levels[..., :inputs]
        else:
            places = np.argsort(weight.order)[..., -inputs:]  # the spare places are -1
            levels = _take(levels, places)
        zeros = None if weight.zeros is None else from_panels(weight.zeros, outputs)
        scales = from_panels(weight.scales, outputs)
        return cls(weight.bits, levels, scales, zeros, places // weight.group_size)


def restored(held: NDArray[Any] | QuantizedWeight, output_axis: int | None) -> NDArray[Any]:
    """A weight as a state dict has it, whether or not it is quantized."""
    if not isinstance(held, QuantizedWeight):
        return held
    values = Levels.unpack(held).values()
    return values.T if output_axis == 1 else values


def _places_of(groups: NDArray[Any]) -> tuple[NDArray[np.int32], NDArray[Any]]:
    """The input at each place, and the group of each block, when every group starts a block."""
    stack, each_matrix = groups.shape[:-1], groups.reshape(-1, groups.shape[-1])
    counts = [np.bincount(each) for each in each_matrix]
    most = max(int(np.sum(-(-each // BLOCK))) for each in counts)
    order = np.full((len(counts), most * BLOCK), -1, np.int32)
    block_groups = np.empty((len(counts), most), np.intp)
    for index, sizes in enumerate(counts):
        spare = -sizes % BLOCK
        places = np.arange(sizes.sum()) + np.repeat(np.cumsum(spare) - spare, sizes)
        order[index, places] = np.argsort(each_matrix[index], kind="stable")
        own = np.repeat(np.arange(len(sizes)), (sizes + spare) // BLOCK)
        block_groups[index] = np.pad(own, (0, most - len(own)), "edge")
    return order.reshape(*stack, -1), block_groups.reshape(*stack, -1)


def _take(values: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """Each matrix's own columns. It is several times as fast as `np.take_along_axis`."""
    taken = np.empty((*values.shape[:-1], columns.shape[-1]), values.dtype)
    for at in np.ndindex(columns.shape[:-1]):
        np.take(values[at], columns[at], axis=1, out=taken[at], mode="wrap")
    return taken


def _as_panels(by_output: NDArray[Any]) -> NDArray[Any]:
    *stack, outputs, count = by_output.shape
    padded = np.pad(by_output, [*[(0, 0)] * len(stack), (0, -outputs % WIDTH), (0, 0)])
    return np.ascontiguousarray(padded.reshape(*stack, -1, WIDTH, count).swapaxes(-1, -2))
