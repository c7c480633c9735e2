"""The steps between the projections of a Mamba-2 mixer, or of a Gated DeltaNet.

T tokens of B sequences are packed end to end, and each sequence keeps its state in one of S slots,
so prefill, chunked prefill and decode are the same call. Three int32 or int64 tensors say how:

- `cu_seqlens` [B + 1]: sequence b is rows `cu_seqlens[b]` to `cu_seqlens[b + 1]`.
- `slots` [B]: its slot. A negative one marks padding.
- `past_lens` [B]: the tokens that it had before. At 0 the slot's old contents are ignored.

Padding, and rows outside every sequence, give zeros. Padding and empty sequences touch no state.
Offsets that decrease or pass T, a slot past S and a negative past length raise ValueError, on a GPU
at a later call. So do two sequences in one slot, but on a GPU only under FASTDEPLOY_CHECK_INPUTS=1.

Floats are float32, float16 or bfloat16, with any strides, and arithmetic is in float32. On one
device, a sequence's results are the same bit for bit however it is chunked or batched.
"""

from __future__ import annotations

from ..._binding import Tensor, call


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor,
    past_lens: Tensor,
    *,
    silu: bool = True,
) -> Tensor:
    """Convolves each channel with its own W taps over the current and earlier tokens.

    Args:
        x: [T, C].
        weight: [C, W], with W from 1 to 16. The last tap meets the current token.
        bias: [C].
        state: [S, C, W - 1] in the dtype of `x`, updated in place: the latest inputs, oldest first.
        cu_seqlens: [B + 1], where each sequence starts. Rows outside every sequence give zeros.
        slots: [B], each sequence's slot in `state`. A negative one gives zeros.
        past_lens: [B], each sequence's earlier tokens. At 0 its earlier inputs count as zeros.
        silu: Whether to apply SiLU to the result.

    Returns:
        [T, C] in the dtype of `x`.

    Example:
        >>> import numpy as np
        >>> x, weight = np.float32([[2], [3]]), np.ones((1, 4), np.float32)
        >>> state = np.full((1, 1, 3), 9, np.float32)
        >>> fresh = np.int32([0, 2]), np.int32([0]), np.int32([0])
        >>> causal_conv1d(x, weight, None, state, *fresh, silu=False).tolist(), state.tolist()
        ([[2.0], [5.0]], [[[0.0, 2.0, 3.0]]])
    """
    return call("causal_conv1d", x, weight, bias, state, cu_seqlens, slots, past_lens, silu)[0]


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor,
    past_lens: Tensor,
    *,
    dt_min: float = 0.0,
    dt_max: float = float("inf"),  # to_static evaluates defaults without this module's imports
    chunk_size: int | None = None,
) -> Tensor:
    """Runs the Mamba-2 recurrence. For each head, token by token:

        step = clip(softplus(dt + dt_bias), dt_min, dt_max)
        state = exp(step * A) * state + step * outer(x, B)
        y = state @ C + D * x

    Args:
        x: [T, H, P], for H heads of size P.
        dt: [T, H].
        A: [H], negative for a state that decays. Checkpoints store `log(-A)`.
        B: [T, G, N] in the dtype of `x`, with N from 1 to 256. Each run of H / G heads shares one
            of the G groups.
        C: Like `B`.
        D: [H].
        dt_bias: [H].
        state: float32 [S, H, P, N], updated in place.
        cu_seqlens: Where each sequence starts, then the end. Rows outside them all give zeros.
        slots: Each sequence's slot in `state`. A negative one gives zeros.
        past_lens: Each sequence's earlier tokens. At 0 its state starts from zeros.
        dt_min: The least step.
        dt_max: The greatest step.
        chunk_size: Lets a GPU scan a long sequence in chunks of so many tokens, side by side. 256
            suits most models. The last bits then depend on how a sequence is cut into calls. The
            CPU gives the same result with it as without.

    Returns:
        y, [T, H, P] in the dtype of `x`.

    Example:
        With a step of 1 and A = log(1/2), the state follows h = h / 2 + x.

        >>> import numpy as np
        >>> x, state = np.ones((2, 1, 1), np.float32), np.full((1, 1, 1, 1), 4, np.float32)
        >>> A, zero = np.log(np.float32([0.5])), np.float32([0])
        >>> resumed = np.int32([0, 2]), np.int32([0]), np.int32([7])
        >>> y = selective_scan(x, x[:, 0], A, x, x, zero, zero, state, *resumed, dt_max=1)
        >>> y.ravel().round(3).tolist()
        [3.0, 2.5]
    """
    sequences = cu_seqlens, slots, past_lens
    options = dt_min, dt_max, chunk_size
    return call("selective_scan", x, dt, A, B, C, D, dt_bias, state, *sequences, *options)[0]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor,
    A: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor,
    past_lens: Tensor,
) -> Tensor:
    """Runs the recurrence of Gated DeltaNet. For each head, token by token:

        q, k = q / sqrt(q @ q + 1e-6), k / sqrt(k @ k + 1e-6)
        state = exp(softplus(dt + dt_bias) * A) * state
        state = state + sigmoid(beta) * outer(k, v - k @ state)
        y = q @ state / sqrt(K)

    Args:
        q: [T, G, K], with K from 1 to 256. Each run of H / G heads shares one of the G key heads.
        k: Like `q`.
        v: [T, H, V] in the dtype of `q`, for H heads of size V.
        dt: [T, H]. Qwen calls it `a`.
        beta: [T, H], before its sigmoid. Qwen calls it `b`.
        A: [H], negative for a state that decays. Checkpoints store `log(-A)`.
        dt_bias: [H].
        state: float32 [S, H, K, V], updated in place.
        cu_seqlens: Where each sequence starts, then the end. Rows outside them all give zeros.
        slots: Each sequence's slot in `state`. A negative one gives zeros.
        past_lens: Each sequence's earlier tokens. At 0 its state starts from zeros.

    Returns:
        y, [T, H, V] in the dtype of `v`.

    Example:
        With no decay and a beta of 0, each token moves what its key holds halfway to its value.

        >>> import numpy as np
        >>> k, v = np.ones((2, 1, 1), np.float32), np.full((2, 1, 1), 8, np.float32)
        >>> zeros, state = np.zeros((2, 1), np.float32), np.empty((1, 1, 1, 1), np.float32)
        >>> fresh = np.int32([0, 2]), np.int32([0]), np.int32([0])
        >>> y = gated_delta_rule(k, k, v, zeros, zeros, zeros[0], zeros[0], state, *fresh)
        >>> y.ravel().round(3).tolist()
        [4.0, 6.0]
    """
    sequences = cu_seqlens, slots, past_lens
    return call("gated_delta_rule", q, k, v, dt, beta, A, dt_bias, state, *sequences)[0]


def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    *,
    group_size: int | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Multiplies `x` by SiLU(gate), divides each group by its root mean square, and scales it.

    With no gate and no groups this is the plain RMSNorm.

    Args:
        x: [T, D].
        gate: [T, D] in the dtype of `x`.
        weight: [D].
        group_size: The neighbouring channels that are normalised together. It divides D, and is D
            by default.
        eps: Added to the mean square. It is 0 or more.

    Returns:
        [T, D] in the dtype of `x`.

    Example:
        >>> import numpy as np
        >>> x, weight = np.float32([[2, -2, 8, 8]]), np.float32([1, 1, 1, 3])
        >>> gated_rms_norm(x, None, weight, group_size=2, eps=0).tolist()
        [[1.0, -1.0, 1.0, 3.0]]
    """
    return call("gated_rms_norm", x, gate, weight, group_size, eps)[0]
