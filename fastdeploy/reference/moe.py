"""The references for `fastdeploy.ops.gpu.moe`. Their real results are float64."""

import numpy as np

from .._quantized_weight import QuantizedWeight
from ._layers import activate
from ._types import Array
from .quantized import quantized_linear


def moe_route(
    scores: Array,
    top_k: int,
    *,
    bias: Array | None = None,
    sigmoid: bool = False,
    renormalize: bool = True,
) -> tuple[Array, Array]:
    scores = scores.astype(np.float64)
    shares = 1 / (1 + np.exp(-scores)) if sigmoid else np.exp(scores - scores.max(1, keepdims=True))
    if not sigmoid:
        shares /= shares.sum(1, keepdims=True)
    keys = scores if bias is None else (shares + bias.astype(np.float64).ravel()).astype(np.float32)
    experts = np.argsort(np.where(np.isnan(keys), np.inf, -keys), 1, kind="stable")[:, :top_k]
    weights = np.take_along_axis(shares, experts, 1)
    if renormalize:
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-12)
    return experts.astype(np.int32), weights


def moe_experts(
    x: Array,
    experts: Array,
    weights: Array,
    gate_up: Array | QuantizedWeight,
    down: Array | QuantizedWeight,
    *,
    activation: str = "silu",
    addend: Array | None = None,
    round_x: bool = True,
) -> Array:
    """`round_x` is for quantized weights, as in `quantized_linear`."""

    def product(row: Array, stack: Array | QuantizedWeight, expert: int) -> Array:
        if not isinstance(stack, QuantizedWeight):
            return row.astype(np.float64) @ stack[expert].astype(np.float64).T
        return quantized_linear(row, stack.map(lambda each: each[expert]), round_x=round_x)

    out = np.zeros(x.shape) if addend is None else addend.astype(np.float64)
    for (token, choice), expert in np.ndenumerate(experts):
        if expert >= 0:
            hidden = activate(
                product(x[token, None], gate_up, expert), None, activation, gated=True
            )
            out[token] += float(weights[token, choice]) * product(hidden, down, expert)[0]
    return out
