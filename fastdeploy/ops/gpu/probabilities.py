"""FastDeploy's samplers, which start from probabilities. Tokens that tie at a cut all stay."""

from __future__ import annotations

from ..._binding import Tensor, call
from ._drop_in import drop_in


@drop_in
def rejection_top_p_sampling(
    probs: Tensor, top_p: Tensor, top_k: Tensor | None = None, seed: int | Tensor = -1
) -> Tensor:
    """Draws a token from each row, in proportion to probability among the eligible ones.

    A token is eligible if those strictly more probable hold less than `top_p` of the row's mass and
    number less than `top_k`. The most probable always is.

    Args:
        probs: float32 [B, V]. Rows need not sum to 1, and a value of 0 or less is never drawn.
        top_p: An entry for each row.
        top_k: An entry for each row; 0 or less is no limit.
        seed: -1 draws from the framework's generator. Any other gives each row its own stream.

    Returns:
        int64 [B, 1]. A row gets -1 if it has a NaN, an infinity or no mass, or a negative `top_p`.

    Example:
        >>> import numpy as np
        >>> probs = np.array([[0.2, 0.5, 0.3]], np.float32)
        >>> rejection_top_p_sampling(probs, np.zeros(1, np.float32)).tolist()
        [[1]]
    """
    return call("rejection_top_p_sampling", probs, top_p, top_k, seed)[0]


@drop_in
def top_k_renorm_probs(probs: Tensor, top_k: Tensor) -> Tensor:
    """Zeroes the values below each row's k-th largest, and scales the rest to sum to 1.

    Args:
        probs: float32 [B, V].
        top_k: An entry for each row.

    Returns:
        A new float32 [B, V]. A row is copied unchanged if k is not between 1 and V - 1, or if it
        has fewer than k positive values, a NaN or an infinity.

    Example:
        >>> import numpy as np
        >>> top_k_renorm_probs(np.array([[3, 0.5, 1]], np.float32), np.array([2])).tolist()
        [[0.75, 0.0, 0.25]]
    """
    return call("top_k_renorm_probs", probs, top_k)[0]


@drop_in
def min_p_sampling(probs: Tensor, min_p: Tensor) -> Tensor:
    """Zeroes the values below `min_p` times each row's largest. It neither samples nor rescales.

    Args:
        probs: float32 [B, V].
        min_p: An entry for each row.

    Returns:
        A new float32 [B, V]. A row with a NaN, an infinity or no mass is copied unchanged.

    Example:
        >>> import numpy as np
        >>> min_p_sampling(np.array([[4, 2, 1]], np.float32), np.array([0.5], np.float32)).tolist()
        [[4.0, 2.0, 0.0]]
    """
    return call("min_p_sampling", probs, min_p)[0]


@drop_in
def top_p_sampling(
    x: Tensor,
    ps: Tensor,
    threshold: None = None,
    topp_seed: Tensor | None = None,
    seed: int = -1,
    k: int = 0,
    mode: str = "truncated",
    return_top: bool = False,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Draws as `paddle.tensor.top_p_sampling` does, but a seed gives other tokens than there.

    Tokens line up from the likeliest, and the draw falls evenly in the first `ps` of their mass. So
    the token at the cut has only a part of its own. What a row lacks of `ps` goes to its likeliest
    token.

    Args:
        x: Probabilities [B, V] in float32, float16 or bfloat16.
        ps: Each row's top-p.
        topp_seed: Each row's seed, with which its token is the same in any slot.
        seed: Without `topp_seed`, one for all rows. -1 draws from the framework's generator.
        threshold, k, mode, return_top: Only their defaults are taken. `name` is not used.

    Returns:
        The token's probability and its id, each [B, 1]. They are 0 and -1 for a row with a NaN, an
        infinity or no mass, or a negative `ps`.

    Example:
        >>> import numpy as np
        >>> top_p_sampling(np.float32([[0.2, 0.5, 0.3]]), np.float32([0.4]))[1].tolist()
        [[1]]
    """
    if threshold is not None or k or mode != "truncated" or return_top:
        raise ValueError(
            "top_p_sampling: threshold, k, mode and return_top must have their defaults"
        )
    scores, ids = call("top_p_sampling", x, ps, topp_seed, seed)
    return scores, ids
