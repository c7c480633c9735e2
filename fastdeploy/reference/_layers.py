"""References for `fastdeploy.ops.gpu.for_layers`."""

import math

import numpy as np

from .._quantized_weight import QuantizedWeight
from ._types import Array
from .embedding import embedding_gather
from .matrices import linear
from .quantized import dequantize_weight


def _plus(x: Array, bias: Array | None) -> Array:
    return x.astype(np.float64) + (0 if bias is None else bias.astype(np.float64).ravel())


def embedding_checked_ids(ids: Array, rows: int) -> Array:
    if not all(0 <= each < rows for each in ids.ravel().tolist()):
        raise ValueError(f"embedding_checked_ids: ids must be 0 to {rows - 1}")
    return ids.astype(np.int64)


def activate(x: Array, bias: Array | None, activation: str, *, gated: bool = False) -> Array:
    y = _plus(x, bias)
    a, factor = np.split(y, 2, axis=1) if gated else (y, np.ones_like(y))
    with np.errstate(all="ignore"):
        activated = {
            "gelu": a / 2 * np.vectorize(math.erfc, [np.float64])(-a / math.sqrt(2)),
            "gelu_tanh": a / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))),
            "silu": a / (1 + np.exp(-a)),
            "relu": np.maximum(a, 0),
            "squared_relu": np.maximum(a, 0) ** 2,
        }
        return (activated[activation] * factor).astype(x.dtype)


def add_norm(
    residual: Array,
    update: Array | None,
    update_bias: Array | None,
    weight: Array,
    bias: Array | None,
    eps: float,
    subtract_mean: bool,
    weight_offset: float | None = None,
) -> Array:
    if update is not None:
        residual[...] = residual.astype(np.float64) + _plus(update, update_bias)
    x = residual.astype(np.float64)
    if x.size:
        x -= x.mean(axis=1, keepdims=True) if subtract_mean else 0
        x /= np.sqrt((x**2).mean(axis=1, keepdims=True) + eps)
    return _plus(x * (weight.astype(np.float64).ravel() + (weight_offset or 0)), bias).astype(
        weight.dtype
    )


def split_heads(
    qkv: Array,
    bias: Array | None,
    cos: Array | None,
    sin: Array | None,
    num_heads: int,
    num_kv_heads: int,
    pairs_neighbours: bool = False,
) -> list[Array]:
    heads = np.stack(np.split(_plus(qkv, bias), num_heads + 2 * num_kv_heads, axis=1), axis=1)
    if cos is not None and sin is not None:
        part = heads[:, :-num_kv_heads, : 2 * cos.shape[1]]
        halves = (
            (part[..., ::2], part[..., 1::2]) if pairs_neighbours else np.split(part, 2, axis=2)
        )
        turned = (halves[0] + 1j * halves[1]) * (cos + 1j * sin)[:, None]
        part[...] = np.concatenate([turned.real, turned.imag], axis=2)
    return np.split(heads.astype(qkv.dtype), [num_heads, num_heads + num_kv_heads], axis=1)


def rotary_angles(positions: Array, frequencies: Array) -> list[Array]:
    angles = np.outer(positions.astype(np.float32), frequencies).astype(np.float64)
    return [np.cos(angles), np.sin(angles)]


def _table_of(panels: Array, rows: int) -> Array:
    count, depth, width = panels.shape
    return panels.transpose(0, 2, 1).reshape(count * width, depth)[:rows]


def panel_linear(x: Array, weight: Array, out_features: int) -> Array:
    return linear(x, _table_of(weight, out_features).T if weight.ndim == 3 else weight)


def panel_rows(ids: Array, panels: Array, rows: int, vocab_start: int) -> Array:
    return embedding_gather(ids.ravel(), _table_of(panels, rows).astype(np.float32), vocab_start)


def quantized_rows(ids: Array, table: QuantizedWeight, vocab_start: int, like: Array) -> Array:
    rows = dequantize_weight(table).T.astype(np.float32).astype(like.dtype)
    return embedding_gather(ids.ravel(), rows, vocab_start)


def norm_heads(
    x: Array, weight: Array, first_head: int, num_heads: int, eps: float, weight_offset: float
) -> None:
    for start in (first_head + np.arange(num_heads)) * weight.size:
        head = x[:, start : start + weight.size]
        wide = head.astype(np.float64)
        wide /= np.sqrt((wide**2).mean(axis=1, keepdims=True) + eps)
        head[...] = wide * (weight.astype(np.float64).ravel() + weight_offset)


def rescale(
    x: Array,
    bias: Array | None,
    scale: float = 1.0,
    softcap: float = 0.0,
    *,
    widen: bool = False,
    addend: Array | None = None,
) -> Array:
    y = (x.astype(np.float64) if bias is None else _plus(x, bias)) * scale
    y = softcap * np.tanh(y / softcap) if softcap else y
    return (y if addend is None else y + addend.astype(np.float64)).astype(
        np.float32 if widen else x.dtype
    )


def gate(x: Array, by: Array, function: str) -> Array:
    by = by.astype(np.float64)
    with np.errstate(all="ignore"):
        sigmoid = 1 / (1 + np.exp(-by))
    factor = {"linear": by, "sigmoid": sigmoid, "silu": by * sigmoid}[function]
    return (x.astype(np.float64) * factor).astype(x.dtype)


def decay_rates(logs: Array) -> Array:
    return (-np.exp(logs.astype(np.float64).ravel())).astype(np.float32)


def row_checksums(x: Array) -> Array:
    def term(col: int, bits: int) -> int:
        spread = (col + 1) * 0x9E3779B1 % 2**32
        key = (spread ^ spread >> 15) * 0x9E3779B1 % 2**32 | 1
        return ((bits ^ bits >> 16) + spread) % 2**32 * key

    rows = x.view(f"u{x.itemsize}").tolist()
    sums = [sum(term(*each) for each in enumerate(row)) % 2**64 for row in rows]
    return np.array(sums, np.uint64).view(np.int64)
