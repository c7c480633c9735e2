"""The ops that the models' layers are made of. They are not public.

Those that follow a matrix product add its bias as they read it.
"""

from __future__ import annotations

from ..._binding import Tensor, call
from ..._checks import check_choice
from ..._quantized_weight import QuantizedWeight

# In the order of Activation in csrc/ops/layers/activate.h.
ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "relu", "squared_relu")
# In the order of Gate in csrc/ops/layers/gate.h.
GATES = ("linear", "sigmoid", "silu")


def embedding_checked_ids(ids: Tensor, rows: int) -> Tensor:
    """`ids` as int64, or ValueError unless all are 0 to `rows` - 1. On a GPU it waits for them."""
    return call("embedding_checked_ids", ids, rows)[0]


def activate(x: Tensor, bias: Tensor | None, activation: str, *, gated: bool = False) -> Tensor:
    """f(y) for y = x + bias, [T, D]. If `gated`, y is [T, 2 * D], and gives f(left) * right."""
    return call("activate", x, bias, activation_number("activate", activation), gated)[0]


def activation_number(op: str, activation: str) -> int:
    check_choice(f"{op}: activation", activation, ACTIVATIONS)
    return ACTIVATIONS.index(activation)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    update_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    subtract_mean: bool,
    weight_offset: float | None = None,
) -> Tensor:
    """Adds `update + update_bias` to `residual` [T, D] in place, and returns the sum normalised.

    That is LayerNorm if `subtract_mean`, and else RMSNorm. Everything has the dtype of `weight`,
    but `residual` may be float32 instead. `weight_offset` is added to each weight.
    """
    values = residual, update, update_bias, weight, bias, eps, subtract_mean, weight_offset
    return call("add_norm", *values)[0]


def split_heads(
    qkv: Tensor,
    bias: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    num_heads: int,
    num_kv_heads: int,
    pairs_neighbours: bool = False,
) -> list[Tensor]:
    """Cuts `qkv + bias`, [T, (Hq + 2 * Hkv) * D], into q [T, Hq, D], and k and v [T, Hkv, D].

    Given `cos` and `sin`, float32 [T, R / 2], channels i and i + R / 2 of each query and key of
    token t turn by the angle at [t, i]. With `pairs_neighbours`, channels 2i and 2i + 1 first move
    to those places, which changes no product of a query and a key.
    """
    return call(
        "split_heads", qkv, bias, cos, sin, num_heads, num_kv_heads, pairs_neighbours or None
    )


def norm_heads(
    x: Tensor, weight: Tensor, first_head: int, num_heads: int, eps: float, weight_offset: float
) -> None:
    """RMSNorm in place, of some runs of D columns in `x` [T, N], by `weight` [D] + the offset."""
    call("norm_heads", x, weight, first_head, num_heads, eps, weight_offset)


def rotary_angles(positions: Tensor, frequencies: Tensor) -> list[Tensor]:
    """The cosines and sines, float32 [T, F], of each position times each frequency."""
    return call("rotary_angles", positions, frequencies)


def panel_linear(x: Tensor, weight: Tensor, out_features: int) -> Tensor:
    """`linear` for a weight that is stored as the CPU reads it best: [ceil(N / 32), K, 32]."""
    return call("linear", x, weight, out_features, False)[0]


def panel_rows(ids: Tensor, panels: Tensor, rows: int, vocab_start: int) -> Tensor:
    """`embedding_gather` in a table of `rows` that is stored as panels, in float32."""
    return call("panel_rows", ids, panels, rows, vocab_start)[0]


def quantized_rows(ids: Tensor, table: QuantizedWeight, vocab_start: int, like: Tensor) -> Tensor:
    """`embedding_gather` in a table whose rows are its outputs, in the dtype of `like`."""
    return call("quantized_rows", ids, *table, vocab_start, like)[0]


def rescale(
    x: Tensor,
    bias: Tensor | None,
    scale: float = 1.0,
    softcap: float = 0.0,
    *,
    widen: bool = False,
    addend: Tensor | None = None,
) -> Tensor:
    """y = (x + bias) * scale for `x` [T, D], then `softcap * tanh(y / softcap)` unless that is 0,
    plus `addend` [T, D]. The result is float32 if `widen`."""
    return call("rescale", x, bias, scale, softcap, widen, addend)[0]


def gate(x: Tensor, by: Tensor, function: str) -> Tensor:
    """x * f(by) for `x` [T, D]. `by` has that shape, or just one row, or just one column."""
    check_choice("gate: function", function, GATES)
    return call("gate", x, by, GATES.index(function))[0]


def decay_rates(logs: Tensor) -> Tensor:
    """`-exp(logs)` in float32, with the same bits on every device."""
    return call("decay_rates", logs)[0]


def row_checksums(x: Tensor) -> Tensor:
    """An int64 for each row of a float matrix, which changes if one of the row's bits does."""
    return call("row_checksums", x)[0]
