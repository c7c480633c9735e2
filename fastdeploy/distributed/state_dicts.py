"""Fits a state dict to the parts that a rank holds, and joins the ranks' state dicts into one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import paddle

from .._binding import Tensor
from .shares import RECORD, Share, as_array, holding_of

_LOCAL = ".local"  # a `ShardedTensor` adds it to the key of the table that it replaces


def join_state_dicts(state_dicts: Iterable[Mapping[str, Any]]) -> dict[str, Tensor]:
    """The dense state dict, from those that all ranks saved, in any order. It needs no launch.

    The result is on the CPU, and loads into a dense layer or into one that is split in any way.

    Raises:
        ValueError: If a part is missing, or the state dicts do not belong together.
    """
    state_dicts = list(state_dicts)
    if not state_dicts or not all(isinstance(each, Mapping) for each in state_dicts):
        raise TypeError("join_state_dicts: state_dicts must be a list of one or more state dicts")
    first, joined = state_dicts[0], {}
    for other in state_dicts:
        if keys := sorted(first.keys() ^ other.keys()):
            raise ValueError(f"join_state_dicts: only some of the state dicts have {keys}")
    for key in first:
        if key + RECORD in first:
            joined[key.removesuffix(_LOCAL)] = _join(key, state_dicts)
        elif not key.endswith(RECORD):
            joined[key] = as_array(first[key])
            if any(as_array(each[key]).tobytes() != joined[key].tobytes() for each in state_dicts):
                raise ValueError(
                    f"join_state_dicts: {key} differs between the state dicts, and they do not "
                    "say which part each holds. If they are of format version 1, load each on the "
                    "rank that saved it, and save it again"
                )
    return {key: paddle.to_tensor(value, place="cpu") for key, value in joined.items()}


def _join(key: str, state_dicts: list[Mapping[str, Any]]) -> Any:
    shares = [Share.from_record(key + RECORD, each[key + RECORD]) for each in state_dicts]
    shape, axis = shares[0].shape, shares[0].axis
    whole = np.empty(shape, as_array(state_dicts[0][key]).dtype)
    is_filled = np.zeros(shape[axis], bool)
    for share, state_dict in zip(shares, state_dicts, strict=True):
        value = as_array(state_dict[key])
        found = share.shape, share.axis, value.shape, value.dtype
        if found != (shape, axis, share.held_shape, whole.dtype):
            raise ValueError(f"join_state_dicts: the parts of {key} do not come from one split")
        whole.swapaxes(0, axis)[share.indices()] = value.swapaxes(0, axis)[: share.length]
        is_filled[share.indices()] = True
    if not is_filled.all():
        raise ValueError(
            f"join_state_dicts: {key} has only {' and '.join(map(str, shares))}. "
            "Pass the state dict of every rank"
        )
    return whole


def set_fitted(
    set_state_dict: Callable[..., Any],
    layer: paddle.nn.Layer,
    state_dict: Mapping[str, Any],
    use_structured_name: bool,
) -> Any:
    """Stands around `set_state_dict` of every layer, since any may have a split one inside."""
    own = paddle.nn.Layer.state_dict(layer, use_hook=False)
    if any(str(key).endswith(RECORD) for key in [*own, *state_dict.keys()]):
        if not use_structured_name:
            raise ValueError(
                "parameters' own names do not say which part of a split weight they hold. "
                "Leave use_structured_name=True"
            )
        state_dict = fitted(own, state_dict)
    return set_state_dict(layer, state_dict, use_structured_name)


def fitted(own: Mapping[str, Tensor], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with this rank's part of each split weight, under the key that `own` has for it.

    It writes nothing, and raises ValueError if `given` holds some other part.
    """
    result, used = {}, set()
    for key, parameter in own.items():
        if key.endswith(RECORD):
            result[key] = parameter
        elif (source := _source(key, parameter, given)) is not None:
            result[key] = _fit(source, parameter, given)
            used |= {source, source + RECORD}
    return {key: value for key, value in given.items() if key not in used} | result


def _source(key: str, parameter: Tensor, given: Mapping[str, Any]) -> str | None:
    """The key in `given` of a parameter's values. A table has one if dense and one if sharded."""
    keys = [key]
    if key.endswith(_LOCAL) and holding_of(parameter):
        keys.append(key.removesuffix(_LOCAL))
    elif key + _LOCAL + RECORD in given:
        keys.append(key + _LOCAL)
    keys = [each for each in keys if each in given]
    # A layer's own state dict that was updated from another has both.
    keys = [each for each in keys if given[each] is not parameter] or keys[:1]
    if len(keys) > 1:
        raise ValueError(f"state_dict has both {keys[0]} and {keys[1]}. Remove one of them")
    return keys[0] if keys else None


def _fit(key: str, parameter: Tensor, given: Mapping[str, Any]) -> Any:
    value, holding = given[key], holding_of(parameter)
    if key + RECORD in given:
        saved = Share.from_record(key + RECORD, given[key + RECORD])
    elif holding:
        saved = holding.share  # version 1 has no records, so it is taken for this rank's
    else:
        return value
    if not isinstance(value, paddle.Tensor):
        value = as_array(value)
    if _is_dense(value, saved):
        saved = Share.whole(saved.shape, saved.axis)
    elif tuple(value.shape) != saved.held_shape:
        raise ValueError(
            f"{key} must have shape {list(saved.shape)}, or {list(saved.held_shape)} if it is "
            f"{saved}, got {list(value.shape)}"
        )
    if holding and saved == holding.share:
        return value
    shape = holding.share.shape if holding else tuple(parameter.shape)
    if saved.shape != shape:
        raise ValueError(f"{key} must have shape {list(shape)} when whole, but is {saved}")
    wanted = holding.share if holding else Share.whole(shape, saved.axis)
    if (part := _cut(as_array(value), saved, wanted)) is None:
        raise ValueError(
            f"state_dict's {key} is {saved}, but this layer holds {wanted}. Have each rank save "
            "and load a file of its own. To split the weights in another way, first pass all "
            "ranks' state dicts to fastdeploy.distributed.join_state_dicts"
        )
    return part


def _is_dense(value: Any, share: Share) -> bool:
    if tuple(value.shape) != share.shape:
        return False
    if share.held_shape != share.shape:
        return True
    # A tiny table can have the shape of a part with its padding, but the padding is zeros.
    return bool(share.padding and as_array(value).swapaxes(0, share.axis)[share.length :].any())


def _cut(value: Any, saved: Share, wanted: Share) -> Any:
    """The `wanted` share from the `saved` one, or None if that lacks some of it."""
    if not wanted.length:
        return np.zeros(wanted.held_shape, value.dtype)
    if saved.axis != wanted.axis:
        if not saved.is_whole:
            return None
        value = value[tuple(map(slice, saved.shape))]
        saved = Share.whole(saved.shape, wanted.axis)
    places = np.full(saved.shape[saved.axis], -1)
    places[saved.indices()] = np.arange(saved.length)
    if ((places := places[wanted.indices()]) < 0).any():
        return None
    padding = [(0, wanted.padding * (axis == wanted.axis)) for axis in range(value.ndim)]
    return np.pad(value.take(places, wanted.axis), padding)
