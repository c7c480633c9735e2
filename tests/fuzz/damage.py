"""Ways to spoil a valid call. Each changes the dict of arguments."""

import numpy as np

from tests.parity import FLOATS

# These give an output's size, and a large one that is allowed would only exhaust the memory.
_SIZES = {"token_num", "out_token_num", "rows"}


def _pick(rng, choices):
    return choices[rng.integers(len(choices))] if choices else None


def _arrays(call, condition=lambda array: True):
    return [k for k, value in call.items() if isinstance(value, np.ndarray) and condition(value)]


def _wrong_integer(rng, name, old, bits):
    top = 2 ** (bits - 1)
    large = [top - 1, top - 2] + ([2**31, 2**32 + old % 9] if bits == 64 else [])
    if name in _SIZES:
        large = [top - 1] if bits == 64 else []
    near = [min(max(old + step, -top), top - 1) for step in (-1, 1, 7)]
    return _pick(rng, [*near, 0, -1, -7, -top, 1 - top, *large])


def wrong_integer(rng, call):
    if name := _pick(rng, _arrays(call, lambda array: array.dtype.kind == "i" and array.size)):
        array = call[name] = call[name].copy()
        index = rng.integers(array.size)
        array.flat[index] = _wrong_integer(rng, name, int(array.flat[index]), 8 * array.itemsize)


def wrong_float(rng, call):
    if name := _pick(rng, _arrays(call, lambda array: array.dtype in FLOATS and array.size)):
        array = call[name] = call[name].copy()
        places = rng.random(array.shape) < _pick(rng, [1 / array.size, 0.3, 1])
        array[places] = _pick(rng, [np.nan, np.inf, -np.inf, 0, -0.0])


def wrong_number(rng, call):
    if name := _pick(rng, [name for name, value in call.items() if type(value) in (int, float)]):
        if isinstance(call[name], float):
            call[name] = _pick(rng, [np.nan, np.inf, -np.inf, 0.0, -1.0])
        elif name in ("token_num", "token_num_output"):
            call[name] = _pick(rng, [call[name] - 1, call[name] + 7, 0, -1, 2**33])
        elif name != "seed":
            call[name] = _wrong_integer(rng, name, call[name], 64)


def unordered(rng, call):
    if name := _pick(rng, _arrays(call, lambda array: array.dtype.kind == "i" and array.ndim)):
        call[name] = rng.permutation(call[name])


def wrong_size(rng, call):
    if name := _pick(rng, _arrays(call, lambda array: array.ndim and array.size)):
        axis = rng.integers(call[name].ndim)
        size = call[name].shape[axis]
        call[name] = call[name].take(range(_pick(rng, [0, size - 1, size + 1])), axis, mode="wrap")


def wrong_kind(rng, call):
    name = _pick(rng, _arrays(call))
    array = call[name]
    other = _pick(rng, [np.float64, np.int32, np.int64, np.float16, bool])
    call[name] = _pick(rng, [array[None], array[..., None], np.zeros_like(array, other), "text"])


def aliased(rng, call):
    """Passes one tensor as two arguments."""
    name = _pick(rng, _arrays(call))
    alike = _arrays(
        call, lambda array: array.dtype == call[name].dtype and array.ndim == call[name].ndim
    )
    call[name] = call[_pick(rng, alike)]


DAMAGES = (
    [wrong_integer] * 4
    + [wrong_float] * 2
    + [wrong_number, unordered, wrong_size, wrong_kind, aliased]
)
