"""Private ops for what lies between a layer's matrix products. Each adds the last product's bias.

Made of Paddle's own ops, these steps would add a third to a small model's decode step.
"""

from __future__ import annotations

from ..._binding import Tensor, call
from ..._checks import check_choice

# In the order of Activation in csrc/ops/layers/activate.h.
ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "relu", "squared_relu")


def activate(x: Tensor, bias: Tensor | None, activation: str, *, gated: bool = False) -> Tensor:
    """f(y) for y = x + bias, [T, D]. If `gated`, y is [T, 2 * D], and gives f(left) * right."""
    check_choice("activate: activation", activation, ACTIVATIONS)
    return call("activate", x, bias, ACTIVATIONS.index(activation), gated)[0]


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    update_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    subtract_mean: bool,
) -> Tensor:
    """Adds `update + update_bias` to `residual` [T, D] in place, and returns the sum normalised.

    That is LayerNorm if `subtract_mean`, and else RMSNorm. Everything has the dtype of `weight`,
    but `residual` may be float32 instead.
    """
    return call("add_norm", residual, update, update_bias, weight, bias, eps, subtract_mean)[0]


def split_heads(
    qkv: Tensor,
    bias: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    num_heads: int,
    num_kv_heads: int,
) -> list[Tensor]:
    """Cuts `qkv + bias`, [T, (Hq + 2 * Hkv) * D], into q [T, Hq, D], and k and v [T, Hkv, D].

    Given `cos` and `sin`, float32 [T, D / 2], channels i and i + D / 2 of each query and key of
    token t turn by the angle at [t, i].
    """
    return call("split_heads", qkv, bias, cos, sin, num_heads, num_kv_heads)
