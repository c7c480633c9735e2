"""References for `fastdeploy.ops.gpu.mamba`. Results are float64."""

import math

import numpy as np

from ._sequences import packed_tokens
from ._types import Array


def _silu(x: Array) -> Array:
    return x * np.exp(-np.logaddexp(0, -x))


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    cu_seqlens: Array,
    slots: Array,
    past_lens: Array,
    *,
    silu: bool = True,
) -> Array:
    out = np.zeros(x.shape)
    for row, slot, position in packed_tokens(cu_seqlens, slots, past_lens):
        if position == 0:
            state[slot] = 0
        window = np.column_stack([state[slot], x[row]])
        state[slot] = window[:, 1:]
        out[row] = (window.astype(np.float64) * weight.astype(np.float64)).sum(axis=1)
        if bias is not None:
            out[row] += bias.ravel().astype(np.float64)
    return _silu(out) if silu else out


def selective_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array,
    dt_bias: Array,
    state: Array,
    cu_seqlens: Array,
    slots: Array,
    past_lens: Array,
    *,
    dt_min: float = 0.0,
    dt_max: float = math.inf,
    chunk_size: int | None = None,  # which changes only the rounding
) -> Array:
    x, dt = x.astype(np.float64), dt.astype(np.float64)
    A, D, dt_bias = (array.astype(np.float64).reshape(-1, 1) for array in (A, D, dt_bias))
    B, C = (array.astype(np.float64).repeat(x.shape[1] // B.shape[1], axis=1) for array in (B, C))
    steps = np.clip(np.logaddexp(0, dt[..., None] + dt_bias), dt_min, dt_max)

    out, hidden = np.zeros(x.shape), state.astype(np.float64)
    for row, slot, position in packed_tokens(cu_seqlens, slots, past_lens):
        if position == 0:
            hidden[slot] = 0
        hidden[slot] *= np.exp(steps[row] * A)[..., None]
        hidden[slot] += np.einsum("hp,hn->hpn", steps[row] * x[row], B[row])
        out[row] = np.einsum("hpn,hn->hp", hidden[slot], C[row]) + D * x[row]
    state[...] = hidden
    return out


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    dt: Array,
    beta: Array,
    A: Array,
    dt_bias: Array,
    state: Array,
    cu_seqlens: Array,
    slots: Array,
    past_lens: Array,
) -> Array:
    q, k, v, dt, beta, A, dt_bias = (
        array.astype(np.float64) for array in (q, k, v, dt, beta, A, dt_bias)
    )
    q, k = (array.repeat(v.shape[1] // array.shape[1], axis=1) for array in (q, k))
    q, k = (array / np.sqrt((array**2).sum(axis=2, keepdims=True) + 1e-6) for array in (q, k))
    decays = np.exp(np.logaddexp(0, dt + dt_bias.ravel()) * A.ravel())
    strengths = np.exp(-np.logaddexp(0, -beta))

    out, hidden = np.zeros(v.shape), state.astype(np.float64)
    for row, slot, position in packed_tokens(cu_seqlens, slots, past_lens):
        if position == 0:
            hidden[slot] = 0
        hidden[slot] *= decays[row, :, None, None]
        error = v[row] - np.einsum("hk,hkv->hv", k[row], hidden[slot])
        hidden[slot] += np.einsum("h,hk,hv->hkv", strengths[row], k[row], error)
        out[row] = np.einsum("hk,hkv->hv", q[row], hidden[slot]) / math.sqrt(q.shape[2])
    state[...] = hidden
    return out


def gated_rms_norm(
    x: Array, gate: Array | None, weight: Array, *, group_size: int | None = None, eps: float = 1e-5
) -> Array:
    gated = x.astype(np.float64) * (1 if gate is None else _silu(gate.astype(np.float64)))
    groups = gated.reshape(-1, group_size or x.shape[1] or 1)
    normalised = groups / np.sqrt((groups**2).mean(axis=1, keepdims=True) + eps)
    return normalised.reshape(x.shape) * weight.ravel().astype(np.float64)
