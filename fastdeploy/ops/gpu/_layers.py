"""Private ops for the models' layers. Composed of Paddle's ops, each takes several launches."""

from __future__ import annotations

from fastdeploy._checks import check_choice
from fastdeploy._dispatch import Tensor, call

# In the order of Activation in csrc/ops/layers/activate.h.
ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "relu", "squared_relu")


def activate(x: Tensor, activation: str, *, gated: bool = False) -> Tensor:
    """f(x) for x [T, D]. If `gated`, x is [T, 2 * D], and the result f(x[:, :D]) * x[:, D:]."""
    check_choice("activate: activation", activation, ACTIVATIONS)
    return call("activate", x, ACTIVATIONS.index(activation), gated)[0]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, num_heads: int) -> None:
    """Turns the first `num_heads` heads of x [T, H, D] in place.

    Channels i and i + D / 2 of token t turn by the angle whose cosine and sine are at [t, i] in
    `cos` and `sin`, float32 [T, D / 2].
    """
    call("rotate", x, cos, sin, num_heads)
