"""Saving and loading every kind of split layer, alone and inside a user's own, on two ranks."""

import copy
import io
import itertools
import json
import warnings
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from fastdeploy.distributed import ChunkShardingSpec, join_state_dicts, shard_parameter
from fastdeploy.layers import Embedding, TensorParallelEmbedding
from fastdeploy.models import GPTModel, MambaModel, TransformerConfig, mamba_stack_spec
from fastdeploy.models.mirror import Mirror
from tests.distributed.launch import call_on_ranks
from tests.distributed.test_tensor_parallel import stand_in

KINDS = ["rows", "columns", "block", "gpt", "mamba"]
IDS = [[1, 5, 2, 0, 4, 3]]


def table(seed, rows=6):
    return np.random.default_rng(seed).standard_normal((rows, 4)).astype(np.float32)


def build(kind, seed, split=True, order=(0, 1)):
    """The two ranks' parts have equal shapes, so that shapes alone can't tell them apart."""
    if kind in ("gpt", "mamba"):
        paddle.seed(seed)
        sizes = {"mamba_head_dim": 4, "mamba_num_groups": 2, "mamba_state_dim": 3}
        sizes |= {"num_query_groups": 1, "gated_linear_unit": True, "init_method_std": 0.3}
        config = TransformerConfig(3, 8, 2, tensor_model_parallel_size=1 + split, **sizes)
        if kind == "gpt":
            return GPTModel(config, 6, 6)
        return MambaModel(config, mamba_stack_spec, 6, 6, hybrid_override_pattern="M*-")
    if kind == "block" and split:
        return TensorParallelEmbedding("", stand_in(table(seed), dist.get_rank(), 2))
    layer = Embedding(6, 4)
    layer.weight.set_value(table(seed))
    if split:
        shard_parameter(layer, "weight", ChunkShardingSpec(int(kind == "columns"), order))
    return layer


class Users(paddle.nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.scale = self.create_parameter([1])
        self.inner = paddle.nn.Sequential(inner)

    def forward(self, ids):
        return self.inner(ids) * self.scale


def cases():
    for kind, nested in itertools.product(KINDS, [False, True]):

        def make(seed, split=True, kind=kind, nested=nested):
            layer = build(kind, seed, split)
            if nested:
                layer = Users(layer)
                layer.scale.set_value(np.float32([1 + seed / 10]))
            return layer

        yield make


def loaders(layer):
    names = "set_state_dict", "set_dict", "load_state_dict"  # Paddle 2 lacks the last
    return [getattr(layer, name) for name in names if hasattr(layer, name)]


def through_a_file(state, **options):
    paddle.save(state, file := io.BytesIO())
    file.seek(0)
    return paddle.load(file, **options)


def of_every_rank(layer):
    save = getattr(layer, "state_dict_for_save_checkpoint", layer.state_dict)
    dist.all_gather_object(states := [], through_a_file(save(), return_numpy=True))
    return states


def values(layer):
    return {key: value.numpy().copy() for key, value in layer.state_dict().items()}


def assert_same_results(layer, other):
    ours, theirs = (each(paddle.to_tensor(IDS)).numpy() for each in (layer, other))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)


def assert_loads(load, state):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert tuple(load(state)) == ([], [])


def assert_refused(layer, state, message):
    before = values(layer)
    for load in loaders(layer):
        with pytest.raises(ValueError, match=message):
            load(state)
    np.testing.assert_equal(values(layer), before)


def a_rank_loads_its_own_part_and_refuses_anothers():
    rank = dist.get_rank()
    for make in cases():
        saved, layer = make(1), make(2)
        states = of_every_rank(saved)
        other, own = states[1 - rank], layer.state_dict()
        fitting = {k: v for k, v in other.items() if k in own and list(v.shape) == own[k].shape}
        for state in other, through_a_file(other), fitting:
            assert_refused(layer, state, "but this layer holds .* a file of its own")
        assert_refused(make(2, split=False), other, "but this layer holds all")
        for load in loaders(layer):
            assert_loads(load, through_a_file(saved.state_dict()))
        assert_same_results(layer, saved)
        with pytest.raises(ValueError, match="but this layer holds"):
            for key, value in own.items():
                value.set_value(other[key])


def other_placements_load_only_what_was_saved():
    state = build("rows", 1).state_dict()
    assert_refused(build("rows", 2, order=[1, 0]), state, r"is rows \d:\d of \[6, 4\], but")
    assert_refused(build("columns", 2), state, r"holds columns \d:\d of \[6, 4\]")
    whole = of_every_rank(build("rows", 1, order=[0]))[0]
    for saved, layer in [
        (state, build("block", 2)),
        (build("block", 1).state_dict(), build("rows", 2)),
        (whole, build("columns", 2)),
        (whole, build("rows", 2, order=[1])),
        (whole, build("rows", 2, split=False)),
    ]:
        assert_loads(layer.set_state_dict, saved)
        assert_same_results(layer, build("rows", 1, split=False))


def a_dense_state_dict_gives_each_rank_its_part():
    for make in cases():
        dense, expected = make(1, split=False), values(make(1))
        assert list(dense.state_dict()) == [name for name, _ in dense.named_parameters()]
        for index, as_numpy in enumerate([False, True, False]):
            layer, state = make(2), through_a_file(dense.state_dict(), return_numpy=as_numpy)
            if index == 2:
                state = layer.state_dict() | state
            assert_loads(loaders(layer)[-index], state)
            np.testing.assert_equal(values(layer), expected)
        assert_same_results(layer, dense)


def a_tiny_dense_table_is_not_taken_for_a_block():
    for rows in 2, 3:
        layer = TensorParallelEmbedding("", stand_in(table(2, rows), dist.get_rank(), 2))
        assert_loads(layer.set_state_dict, {"weight": table(1, rows)})
        np.testing.assert_equal(layer(paddle.arange(rows)).numpy(), table(1, rows))


def joined_state_dicts_are_the_dense_one():
    for make in cases():
        states = of_every_rank(make(1))
        joined = {key: value.numpy() for key, value in join_state_dicts(states[::-1]).items()}
        np.testing.assert_equal(joined, values(make(1, split=False)))
        with pytest.raises(ValueError, match="Pass the state dict of every rank"):
            join_state_dicts(states[:1] * 2)
    with pytest.raises(ValueError, match="do not come from one split"):
        join_state_dicts([build(kind, 1).state_dict() for kind in ("rows", "columns")])


def bad_state_dicts_change_nothing():
    layer = build("rows", 2)
    state, key = values(layer), "weight.local@part"
    record = json.loads(state[key].tobytes())
    spans = [[3 * dist.get_rank(), 3 * dist.get_rank() + 3]]
    assert record == {"version": 2, "shape": [6, 4], "axis": 0, "spans": spans, "padding": 0}
    later = np.array(list(json.dumps(record | {"version": 3}).encode()), np.uint8)
    longer = Embedding(5, 4)
    shard_parameter(longer, "weight", ChunkShardingSpec(0, [0, 1]))
    for bad, message in [
        ({"weight": table(1, 7)}, r"must have shape \[6, 4\], or \[3, 4\] if"),
        (longer.state_dict(), r"must have shape \[6, 4\] when whole"),
        (state | {"weight": table(1)}, "has both weight.local and weight"),
        (state | {key: later}, "has format version 3"),
        ({k: v * 0.9 for k, v in state.items()}, "pass on the entries that end in @part"),
    ]:
        assert_refused(layer, bad, message)
    with pytest.raises(ValueError, match="Leave use_structured_name=True"):
        layer.set_state_dict({layer.weight.local.name: table(1, 3)}, use_structured_name=False)


def copies_and_casts_keep_the_record():
    for dtype in "float16", "bfloat16":
        saved, layer = build("rows", 1), copy.deepcopy(build("rows", 2))
        dense = build("rows", 3, split=False)
        for each in saved, layer, dense:
            each.to(dtype=dtype)
        states = of_every_rank(saved)
        assert_refused(layer, states[1 - dist.get_rank()], "but this layer holds")
        assert_loads(layer.set_state_dict, states[dist.get_rank()])
        np.testing.assert_equal(values(layer), values(saved))
        assert_loads(layer.set_state_dict, dense.state_dict())
        joined = join_state_dicts(of_every_rank(layer))["weight"]
        assert joined.dtype == dense.weight.dtype
        np.testing.assert_equal(joined.numpy(), dense.weight.numpy())


def records_leave_a_model_on_the_fast_path():
    mirror = Mirror(build("gpt", 1))
    assert mirror.runnable().is_fixed
    lent = Mirror(mirror.runnable()).lend()
    np.testing.assert_equal(
        *({k: v for k, v in values(m).items() if "@" not in k} for m in (lent, mirror.lend()))
    )


def version_1_loads_on_the_ranks_that_saved_it():
    """The release before records saved these files, from such layers and with these results."""
    rank, zeros = dist.get_rank(), np.zeros((6, 3), np.float32)
    layers = {"rows": Embedding(6, 3), "columns": Embedding(6, 3)}
    for dim, layer in enumerate(layers.values()):
        shard_parameter(layer, "weight", ChunkShardingSpec(dim, [1, 0]))
    layers["block"] = TensorParallelEmbedding("", stand_in(zeros, rank, 2))
    config = TransformerConfig(1, 4, 2, ffn_hidden_size=4, tensor_model_parallel_size=2)
    nested, alone = GPTModel(config, 6, 3), GPTModel(config, 6, 3)
    states = [
        paddle.load(f"{Path(__file__).parent}/stored/version1_rank{r}.pdparams") for r in (0, 1)
    ]

    assert_loads(paddle.nn.LayerDict(layers | {"model": nested}).set_state_dict, states[rank])
    own = {k.removeprefix("model."): v for k, v in states[rank].items() if k.startswith("model.")}
    assert_loads(alone.load_state_dict, own)
    for layer in layers.values():
        assert layer(paddle.arange(6)).flatten().tolist() == list(range(18))
    expected = [0.2293792, -1.0039645, 0.6705183, 0.9562160, 0.5548967, 0.4625021]
    for model in nested, alone:
        logits = model(paddle.to_tensor([[1, 5, 2]]))[0, -1].numpy()
        np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-5)
    with pytest.raises(ValueError, match="load each on the rank that saved it"):
        join_state_dicts(states)


@pytest.mark.parametrize(
    "case",
    [
        a_rank_loads_its_own_part_and_refuses_anothers,
        other_placements_load_only_what_was_saved,
        a_dense_state_dict_gives_each_rank_its_part,
        a_tiny_dense_table_is_not_taken_for_a_block,
        joined_state_dicts_are_the_dense_one,
        bad_state_dicts_change_nothing,
        copies_and_casts_keep_the_record,
        records_leave_a_model_on_the_fast_path,
        version_1_loads_on_the_ranks_that_saved_it,
    ],
)
def test_on_two_ranks(case):
    call_on_ranks(case, size=2)
