"""Makes Paddle's tools for training treat a split table as the one table that it is.

To clip, Paddle's own code gets one number in place of a shard's gradient: the norm of the whole
table's. Whatever it does to that number is then done to the shard's gradient.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paddle

from .._binding import Tensor
from . import collectives
from .agreement import Agreement
from .holders import tensors_of
from .pieces import copy, is_empty, zeros_like
from .shares import RECORD, Share, holding_of, is_split

Pairs = list[tuple[Tensor, Tensor]]  # of a parameter and its gradient


def clip_pairs(clip: Callable[..., Pairs], clipper: Any, params_grads: Pairs) -> Pairs:
    """Stands around an optimiser's `grad_clip`."""
    shards = {id(p): (p, grad) for p, grad in params_grads if grad is not None and is_split(p)}
    if not shards:
        return clip(clipper, params_grads)
    with paddle.no_grad():
        norms = {key: _whole_norm(*pair, 2.0) for key, pair in shards.items()}
        pairs = [(p, copy(norms[id(p)]) if id(p) in norms else grad) for p, grad in params_grads]
        return [
            (p, _scaled(shards[id(p)][1], norms[id(p)], grad) if id(p) in norms else grad)
            for p, grad in clip(clipper, pairs)
        ]


def clip_in_place(
    clip: Callable[..., Tensor], parameters: Any, max_norm: float, norm_type: float, strict: bool
) -> Tensor:
    """Stands around `clip_grad_norm_`."""
    parameters = [parameters] if isinstance(parameters, paddle.Tensor) else list(parameters)
    shards = []
    for index, parameter in enumerate(parameters):
        if is_split(parameter) and (grad := parameter.grad) is not None:
            norm = _whole_norm(parameter, grad, float(norm_type)).astype(grad.dtype)
            parameters[index] = stand_in = copy(norm)
            stand_in.stop_gradient = False
            stand_in.grad = copy(norm)
            shards.append((grad, norm, stand_in))
    total = clip(parameters, max_norm, norm_type, strict)
    for grad, norm, stand_in in shards:
        if not is_empty(grad):
            paddle.assign(_scaled(grad, norm, stand_in.grad), grad)
    return total


def _whole_norm(parameter: Tensor, grad: Tensor, p: float) -> Tensor:
    """float32 [1], with the same bits on every rank, so that copies of other layers stay equal."""
    holding = holding_of(parameter)
    assert holding
    if collectives.size(group := holding.group) != holding.ranks:
        raise ValueError(
            f"clipping needs the norm of a table that is split over {holding.ranks} ranks, but "
            f"paddle.distributed has {collectives.size(group)}. Launch that many and call "
            "init_parallel_env"
        )
    with Agreement("clipping gradients", group) as agreement:
        agreement.require_same(table=holding.share.shape, norm_type=p)
        own = zeros_like(grad, [1]) if is_empty(grad) else grad.detach().flatten()
        own = paddle.linalg.norm(own.astype("float32"), p, axis=0, keepdim=True)
    parts = collectives.all_gather(own, group)
    # The norm of the parts' norms, but for p = 0, which counts and so adds.
    return parts.max(0) if p == math.inf else paddle.linalg.norm(parts, p or 1, axis=0)


def _scaled(grad: Tensor, norm: Tensor, clipped: Tensor) -> Tensor:
    if is_empty(grad):
        return grad
    factor = paddle.where(clipped == norm, paddle.ones_like(norm), clipped / norm)
    return (grad.astype("float32") * factor.astype("float32")).astype(grad.dtype)


@contextlib.contextmanager
def making_data_parallel(layers: paddle.nn.Layer, group: collectives.Group) -> Iterator[None]:
    """It leaves split parameters alone, so copies of one in several groups would drift apart.

    It averages the other gradients over its ranks, and `sharded_lookup` then does the same.
    """
    shards = []
    for name, parameter in layers.named_parameters():
        holding = holding_of(parameter)
        if holding and holding.ranks > 1 and not parameter.stop_gradient:
            own, everyone = collectives.members(holding.group), collectives.members(group)
            if not set(everyone) <= set(own):
                raise ValueError(
                    f"DataParallel over ranks {everyone} cannot train {name}, which is split over "
                    f"ranks {own} and gets only their gradients. Split it over all of them"
                )
            shards.append(parameter)
    # Paddle 2 miscounts its parameters, and raises, if a trainable one has `no_sync`.
    for shard in shards:
        shard.stop_gradient = True
    try:
        yield
    finally:
        for shard in shards:
            shard.stop_gradient = False
    for shard in filter(is_split, layers.parameters()):
        shard._averaged_over = len(collectives.members(group))


def averaged(gradient: Tensor, shard: Tensor) -> Tensor:
    """A term of the shard's gradient, as a `DataParallel` that holds the shard would weigh it."""
    ranks = getattr(shard, "_averaged_over", 1)
    if ranks == 1 or is_empty(gradient):
        return gradient
    return (gradient.astype("float32") / ranks).astype(gradient.dtype)


def share_overflow(unscale: Callable[..., None], scaler: Any, optimizer: Any) -> None:
    """Stands around a `GradScaler`'s search for overflow, so that all ranks skip the same steps."""
    unscale(scaler, optimizer)
    holdings = [holding_of(each) for each in tensors_of(optimizer) if not each.stop_gradient]
    groups = {each.group_id: each.group for each in holdings if each and each.ranks > 1}
    for group in groups.values() if scaler.is_enable() else ():
        scaler._found_inf = (
            collectives.all_gather(scaler._found_inf.astype("int32"), group).sum(0) > 0
        )


def save_state(state_dict: Callable[..., dict[str, Any]], optimizer: Any) -> dict[str, Any]:
    """Adds the record of each split parameter for which the optimiser remembers something."""
    state = state_dict(optimizer)
    keys = [*state, *(f"{name}_" for name in state.get("master_weights", ()))]
    for name, share in _shares_of(optimizer).items():
        if any(key.startswith(f"{name}_") for key in keys):
            state = state | {name + RECORD: paddle.to_tensor(share.record(), place="cpu")}
    return state


def load_state(set_state_dict: Callable[..., Any], optimizer: Any, state: Mapping[str, Any]) -> Any:
    if not (records := [key for key in state if key.endswith(RECORD)]):
        return set_state_dict(optimizer, state)
    for name, share in _shares_of(optimizer).items():
        key = name + RECORD
        if key in records and (saved := Share.from_record(key, state[key])) != share:
            raise ValueError(
                f"the optimiser's state for {name} is for {saved}, but this rank holds {share}. "
                "Have each rank save and load a file of its own"
            )
    return set_state_dict(optimizer, {key: state[key] for key in state if key not in records})


def _shares_of(optimizer: Any) -> dict[str, Share]:
    holdings = {each.name: holding_of(each) for each in tensors_of(optimizer) if is_split(each)}
    return {name: holding.share for name, holding in holdings.items() if holding}


def check_optimizer(optimizer: Any) -> None:
    if any(is_split(each) and not each.stop_gradient for each in tensors_of(optimizer)):
        raise ValueError(
            f"{type(optimizer).__name__} takes norms of whole parameters, and a rank has only its "
            "part of a split table. Train the table with another optimiser, such as AdamW"
        )
