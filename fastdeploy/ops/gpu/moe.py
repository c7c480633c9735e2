"""A mixture of experts: choosing each token's experts, and running them."""

from __future__ import annotations

from ..._binding import Tensor, call
from ..._quantized_weight import QuantizedWeight
from .for_layers import activation_number


def moe_route(
    scores: Tensor,
    top_k: int,
    *,
    bias: Tensor | None = None,
    sigmoid: bool = False,
    renormalize: bool = True,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` best experts, and their weights. A tie goes to the lower expert.

    Args:
        scores: [T, E] floats, for 1 to 1,024 experts. A NaN ranks as -inf does.
        bias: [E] floats. It is added to the weights to choose the experts, and then dropped.
        sigmoid: An expert's weight is the sigmoid of its score, and not its share of a softmax.
        renormalize: Divide a token's weights by their sum, or by 1e-12 if that is more.

    Returns:
        The experts, int32 [T, top_k], with the best first, and their weights in float32.

    Example:
        >>> import numpy as np
        >>> experts, weights = moe_route(np.float32([[0, 3, 1, 3]]), 2)
        >>> experts.tolist(), weights.tolist()
        ([[1, 3]], [[0.5, 0.5]])
    """
    experts, weights = call("moe_route", scores, top_k, bias, sigmoid, renormalize)
    return experts, weights


def moe_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    *,
    activation: str = "silu",
    addend: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of `down[e] @ (activation(gate) * up)` over its experts e.

    Only the chosen experts' weights are read, and a token's bits do not depend on the other
    tokens. The arithmetic is in float32. A GPU never waits for the host, so a graph can hold it.

    Args:
        x: [T, D], in float32 or the dtype of `gate_up`.
        experts: int32 or int64 [T, k], with at most 2^24 entries. An expert of -1 adds nothing.
        weights: [T, k] floats.
        gate_up: [E, 2 * F, D]. The halves of `gate_up[e] @ x` are `gate` and `up`.
        down: [E, D, F]. Either may be a stack of quantized matrices, which is multiplied as in
            `quantized_linear`.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "squared_relu".
        addend: [T, D] in the dtype of `x`, such as a shared expert's output. It is added.

    Returns:
        [T, D] in the dtype of `x`.

    Example:
        >>> import numpy as np
        >>> gate_up, down = np.ones((4, 2, 3), np.float32), np.ones((4, 3, 1), np.float32)
        >>> x, choices = np.float32([[1, 0, 1]]), (np.int32([[1, 3]]), np.float32([[0.5, 0.25]]))
        >>> moe_experts(x, *choices, gate_up, down, activation="relu").tolist()
        [[3.0, 3.0, 3.0]]
    """
    kind = activation_number("moe_experts", activation)
    matrices = *_fields(gate_up), *_fields(down)
    return call("moe_experts", x, experts, weights, kind, addend, *matrices)[0]


def _fields(weight: Tensor | QuantizedWeight) -> tuple[object, ...]:
    absent = (None,) * (len(QuantizedWeight._fields) - 1)
    return weight if isinstance(weight, QuantizedWeight) else (weight, *absent)
