"""Split tables under Paddle's tools for training, and the hooks that this needs."""

import copy
import gc
import itertools
import math
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.nn.utils import clip_grad_norm_

from fastdeploy._binding import paddle_hooks
from fastdeploy.distributed import ChunkShardingSpec, shard_parameter, split_layer
from fastdeploy.layers import Embedding, TensorParallelEmbedding
from tests.distributed.launch import call_on_ranks
from tests.distributed.test_state_dicts import KINDS, Users, build, table, through_a_file, values
from tests.distributed.test_tensor_parallel import stand_in

IDS = [[0, 1, 1, 5], [4, 2, 1, 5]]  # for each rank


def with_scale(inner):
    layer = Users(inner)
    layer.scale.set_value(np.float32([1.5]))
    return layer


def whole_table(layer):
    with paddle.no_grad():
        return layer(paddle.arange(6)).numpy()


def data_parallel_keeps_the_parts_and_averages_their_gradients():
    rank = dist.get_rank()
    for kind in KINDS:
        layer = Users(build(kind, 1))
        for each in layer, copy.deepcopy(layer):
            each.scale.set_value(np.float32([1 + rank]))
            before = values(each)
            paddle.DataParallel(each)
            np.testing.assert_equal(values(each), before | {"scale": np.float32([1])})
    for kind in "rows", "columns":
        dense, layer = with_scale(build(kind, 1, split=False)), with_scale(build(kind, 1))
        dense(paddle.to_tensor(IDS)).square().sum().backward()
        wrapped = paddle.DataParallel(layer)  # Paddle needs it to live through the backward pass
        wrapped(paddle.to_tensor(IDS[rank])).square().sum().backward()
        expected = np.split(dense.inner[0].weight.grad.numpy(), 2, int(kind == "columns"))[rank]
        np.testing.assert_array_equal(layer.inner[0].weight.local.grad.numpy(), expected / 2)
        np.testing.assert_allclose(layer.scale.grad.numpy(), dense.scale.grad.numpy() / 2, 1e-6)


def a_shard_keeps_the_tables_param_attr():
    for options in [
        {"learning_rate": 0.0},
        {"learning_rate": 0.25},
        {"regularizer": paddle.regularizer.L2Decay(0.5)},
        {"need_clip": False},
    ]:
        dense, split = layers = [
            paddle.nn.Embedding(6, 4, weight_attr=paddle.ParamAttr(**options)) for _ in range(2)
        ]
        for layer in layers:
            layer.weight.set_value(table(1))
        shard_parameter(split, "weight", ChunkShardingSpec(0, [0, 1]))
        for layer, ids in (dense, IDS), (split, IDS[dist.get_rank()]):
            clip = paddle.nn.ClipGradByGlobalNorm(1.0)
            optimizer = paddle.optimizer.SGD(0.5, parameters=layer.parameters(), grad_clip=clip)
            layer(paddle.to_tensor(ids)).square().sum().backward()
            optimizer.step()
        np.testing.assert_allclose(whole_table(split), whole_table(dense), rtol=0, atol=1e-6)
        assert (whole_table(split) == table(1)).all() == (options == {"learning_rate": 0.0})


def step_with(clip, layer, ids):
    """`clip` is a `grad_clip`, or the p of `clip_grad_norm_`. Also returns that one's result."""
    is_p = isinstance(clip, float)
    parameters = layer.parameters()
    optimizer = paddle.optimizer.SGD(0.5, parameters=parameters, grad_clip=None if is_p else clip)
    # The scale's gradient is the same on every rank, as it would be under DataParallel.
    (layer.inner(paddle.to_tensor(ids)).square().sum() + 4 * layer.scale.sum()).backward()
    norm = clip_grad_norm_(iter(parameters), 1.0, clip).item() if is_p else 0
    optimizer.step()
    return np.append(whole_table(layer.inner), [layer.scale.item(), norm])


def clipping_takes_the_whole_tables_norm():
    by_global_norm = paddle.nn.ClipGradByGlobalNorm
    clips = [by_global_norm(1.0), by_global_norm(1e6), paddle.nn.ClipGradByNorm(1.0)]
    splits = [("rows", [0, 1]), ("columns", [1, 0]), ("rows", [1]), ("block", None)]
    for clip, (kind, order) in itertools.product([*clips, 0.0, 1.0, 2.0, math.inf], splits):
        expected = step_with(clip, with_scale(build(kind, 1, split=False)), IDS)
        layer = with_scale(build(kind, 1, order=order))
        actual = step_with(clip, layer, IDS if kind == "block" else IDS[dist.get_rank()])
        np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-6, err_msg=f"{clip} {kind}")
        dist.all_gather_object(scales := [], layer.scale.item())
        assert scales[0] == scales[1]


def a_gradient_of_zeros_is_clipped_to_zeros():
    layer = build("rows", 1)
    (0 * layer(paddle.to_tensor([1]))).sum().backward()
    assert clip_grad_norm_(layer.weight.local, 1.0).item() == 0
    assert not layer.weight.local.grad.numpy().any()


def an_overflow_in_one_shard_skips_the_step_on_every_rank():
    with mock.patch.object(paddle.amp.grad_scaler, "_dygraph_tracer"):  # it is off on a CPU
        scaler = paddle.amp.GradScaler(use_dynamic_loss_scaling=False)
    layer = build("rows", 1)
    optimizer = paddle.optimizer.SGD(0.5, parameters=layer.parameters())
    for weight_of_first_row, is_skipped in (math.inf, True), (1.0, False):
        rows = layer(paddle.to_tensor([0, 5]))
        scaler.scale((rows * paddle.to_tensor([[weight_of_first_row], [1.0]])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        assert (whole_table(layer) == table(1)).all() == is_skipped


def optimisers_that_take_norms_are_refused():
    parameters = build("rows", 1).parameters()
    for kind in paddle.optimizer.Lamb, paddle.optimizer.LBFGS:
        with pytest.raises(ValueError, match=f"{kind.__name__} takes norms"):
            kind(parameters=parameters)
        kind(parameters=Embedding(2, 2).parameters())


def an_optimisers_state_loads_only_on_its_own_rank():
    rank, layer = dist.get_rank(), build("rows", 1)
    adam = paddle.optimizer.AdamW(0.1, parameters=layer.parameters())
    sgd = paddle.optimizer.SGD(0.1, parameters=layer.parameters())
    layer(paddle.to_tensor(IDS[rank])).square().sum().backward()
    adam.step()
    sgd.step()
    assert sgd.state_dict() == {}
    dist.all_gather_object(states := [], through_a_file(adam.state_dict(), return_numpy=True))
    with pytest.raises(ValueError, match=r"is for rows \d:\d of \[6, 4\], but this rank holds"):
        adam.set_state_dict(states[1 - rank])
    without_record = {key: value for key, value in states[rank].items() if "@" not in key}
    for state in states[rank], without_record:
        adam.step()
        adam.set_state_dict(state)
        np.testing.assert_equal(values(adam), states[rank])


def tracing_is_refused_where_it_would_go_wrong():
    ids = paddle.to_tensor([1, 4])
    traced = paddle.jit.to_static(Users(build("rows", 1, split=False)), full_graph=True)
    traced(ids)
    with pytest.raises(ValueError, match="a traced program holds weight"):
        shard_parameter(traced.inner[0], "weight", ChunkShardingSpec(0, [0, 1]))
    for kind in "rows", "block":
        with pytest.raises(RuntimeError, match="cannot be part of a traced program"):
            paddle.jit.to_static(build(kind, 1), full_graph=True)(ids)
    own = TensorParallelEmbedding("", stand_in(table(1), dist.get_rank(), 2), reduce=False)
    expected = own(ids).numpy()
    np.testing.assert_equal(paddle.jit.to_static(own, full_graph=True)(ids).numpy(), expected)


def a_table_that_others_hold_is_refused_on_every_rank():
    def layer_with(value):
        layer = paddle.nn.Layer()
        layer.tied = value
        return layer

    def optimizer_of(parameters):
        return paddle.optimizer.AdamW(parameters=parameters)

    spec = ChunkShardingSpec(0, [0, 1])
    for hold, message in [
        (layer_with, "is tied to a tensor of a layer Layer"),
        (lambda weight: layer_with([weight]), "is tied"),
        (lambda weight: layer_with(weight.detach()), "is tied"),
        (lambda weight: optimizer_of([weight]), "an optimiser AdamW holds weight"),
        (lambda weight: optimizer_of([{"params": [weight]}]), "Make the optimiser after"),
    ]:
        layer = Embedding(6, 4)
        weight = layer.weight
        holder = [hold(weight)] if dist.get_rank() == 1 else []
        with pytest.raises(ValueError, match=message):
            shard_parameter(layer, "weight", spec)
        assert layer.weight is weight
        holder.append(holder)  # garbage that is not yet collected holds nothing
        gc.disable()
        del holder
        shard_parameter(layer, "weight", spec)
        gc.enable()

    layer, copied = Embedding(6, 4), Embedding(6, 4)
    layer.head = layer.weight
    with pytest.raises(ValueError, match="is tied"):
        shard_parameter(layer, "weight", spec)
    del layer.head
    wrapped = paddle.DataParallel(layer)
    with pytest.raises(ValueError, match="inside a DataParallel already"):
        shard_parameter(wrapped._layers, "weight", spec)
    del wrapped
    copied.weight.set_value(layer.weight)
    shard_parameter(layer, "weight", spec)
    with pytest.raises(ValueError, match="sharded already"):
        shard_parameter(build("block", 1), "weight", spec)


def a_paddle_that_cannot_be_hooked_is_refused():
    for name in split_layer._IS_HOOKED:
        with mock.patch.dict(split_layer._IS_HOOKED, {name: False}):
            layer = Embedding(6, 4)
            with pytest.raises(RuntimeError, match=f"{name} has changed in Paddle"):
                shard_parameter(layer, "weight", ChunkShardingSpec(0, [0, 1]))
            assert isinstance(layer.weight, paddle.Tensor)
    with mock.patch.dict(split_layer._IS_HOOKED, {"Layer.set_state_dict": False}):
        for kind in KINDS:
            with pytest.raises(RuntimeError, match="cannot split a weight"):
                build(kind, 1)
            build(kind, 1, split=False)


@pytest.mark.parametrize(
    "case",
    [
        data_parallel_keeps_the_parts_and_averages_their_gradients,
        a_shard_keeps_the_tables_param_attr,
        clipping_takes_the_whole_tables_norm,
        a_gradient_of_zeros_is_clipped_to_zeros,
        an_overflow_in_one_shard_skips_the_step_on_every_rank,
        optimisers_that_take_norms_are_refused,
        an_optimisers_state_loads_only_on_its_own_rank,
        tracing_is_refused_where_it_would_go_wrong,
        a_table_that_others_hold_is_refused_on_every_rank,
        a_paddle_that_cannot_be_hooked_is_refused,
    ],
)
def test_on_two_ranks(case):
    call_on_ranks(case, size=2)


def test_clipping_needs_the_ranks():
    layer = TensorParallelEmbedding("", stand_in(table(1), 0, 2), reduce=False)
    layer(paddle.to_tensor([1])).sum().backward()
    with pytest.raises(ValueError, match=r"split over 2 ranks, but paddle\.distributed has 1"):
        clip_grad_norm_(layer.parameters(), 1.0)


def test_every_hook_fits_this_paddle():
    assert [name for name, is_hooked in split_layer._IS_HOOKED.items() if not is_hooked] == []


def test_a_hook_sees_that_paddle_has_moved():
    def moved(self, renamed): ...

    for hook, owner, name in [
        (paddle_hooks.hook_set_state_dict, paddle.nn.Layer, "set_state_dict"),
        (
            lambda f: paddle_hooks.hook_optimizer_state(f, f),
            paddle.optimizer.Optimizer,
            "state_dict",
        ),
        (
            lambda _: paddle_hooks.hook_synced_buffers(paddle.nn.Layer, "@"),
            paddle.nn.Layer,
            "_obtain_parameters_buffers",
        ),
        (paddle_hooks.hook_data_parallel, paddle.DataParallel, "__init__"),
        (paddle_hooks.hook_gradient_clips, paddle.nn.ClipGradByGlobalNorm, "__call__"),
        (paddle_hooks.hook_clip_grad_norm, paddle.nn.utils, "clip_grad_norm_"),
        (paddle_hooks.hook_unscaling, paddle.amp.AmpScaler, "_unscale"),
        (paddle_hooks.hook_optimizers_with_norms, paddle.optimizer.Lamb, "__init__"),
    ]:
        for replacement in moved, None:
            with mock.patch.object(owner, name, replacement):
                assert not hook(mock.Mock())
                assert getattr(owner, name) is replacement
