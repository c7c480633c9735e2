"""References for `fastdeploy.ops.gpu.probabilities`."""

from __future__ import annotations

import numpy as np

from ._clocks import clocks, uniform
from ._types import Array


def _has_mass(row: Array) -> bool:
    return bool(0 < row.max() < np.inf)


def rejection_top_p_sampling(
    probs: Array, top_p: Array, top_k: Array | None = None, seed: int = 0
) -> Array:
    out = np.full((len(probs), 1), -1, np.int64)
    for index, row in enumerate(probs.astype(np.float64)):
        p = float(np.float32(top_p[index].item()))
        k = 0 if top_k is None else top_k[index].item()
        if not (_has_mass(row) and p >= 0):
            continue
        ids = np.argsort(-row, kind="stable")[: np.count_nonzero(row > 0)]
        weights = row[ids]
        num_above = np.searchsorted(-weights, -weights)
        mass_above = np.append(0, np.cumsum(weights))[num_above]
        eligible = (num_above == 0) | (p >= 1) | (mass_above < p * weights.sum())
        ids = ids[eligible & (num_above < k)] if k > 0 else ids[eligible]
        out[index] = ids[np.argmax(row[ids] / clocks(ids, int(seed) % 2**64, 0, index))]
    return out


def top_k_renorm_probs(probs: Array, top_k: Array) -> Array:
    out = probs.copy()
    for index, row in enumerate(probs.astype(np.float64)):
        k = top_k[index].item()
        if _has_mass(row) and 0 < k < len(row) and np.count_nonzero(row > 0) >= k:
            kept = np.where(row >= np.sort(row)[-k], row, 0)
            out[index] = kept / kept.sum()
    return out


@np.errstate(over="ignore")
def min_p_sampling(probs: Array, min_p: Array) -> Array:
    out = probs.copy()
    for index, row in enumerate(out):
        fraction = np.float32(min_p[index].item())
        if _has_mass(row) and fraction > 0:
            row[row < fraction * row.max()] = 0
    return out


def _truncated_draw(row: Array, p: float, seed: int, stream: int) -> int:
    ids = np.argsort(-row, kind="stable")[: np.count_nonzero(row > 0)]
    if row[ids[0]] >= p or row[ids].sum() < uniform(0, seed, 0, stream) * p:
        return int(ids[0])
    before = np.append(0, np.cumsum(row[ids]))[:-1]
    ids = ids[before < p]
    scores = row[ids] / clocks(ids, seed % 2**64, 0, stream)
    # The last token wins `won` of the races, and should have `due` of the draws.
    above, own = before[len(ids) - 1], row[ids[-1]]
    won, due = own / (above + own), (p - above) / p
    if above + own > p and uniform(1, seed, 0, stream) * won > due:
        scores[-1] = 0
    return int(ids[scores.argmax()])


def top_p_sampling(
    x: Array, ps: Array, threshold: None = None, topp_seed: Array | None = None, seed: int = 0
) -> tuple[Array, Array]:
    scores, ids = np.zeros((len(x), 1), x.dtype), np.full((len(x), 1), -1)
    for index, row in enumerate(x.astype(np.float64)):
        p = float(np.float32(ps.flat[index if ps.ndim else 0]))
        if _has_mass(row) and p >= 0:
            key, stream = (seed, index) if topp_seed is None else (int(topp_seed.flat[index]), 0)
            ids[index] = _truncated_draw(row, p, key, stream)
            scores[index] = x[index, ids[index]]
    return scores, ids
