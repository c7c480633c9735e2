"""Autograd, compiled programs, and the tensors that are not plain memory."""

import gzip
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fastdeploy.ops import gpu as ops
from tests import released_step

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
IDS = torch.tensor([[0, 2], [2, 9]])


def eagerly(function):
    return function


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


def penalise(logits):
    """FastDeploy's current form, by position. It halves the logits in place."""
    ids, zero, one = torch.tensor([[-1]]), torch.tensor([0]), torch.ones(1)
    scores = one, 0 * one, 0 * one, 2 * one
    ops.get_token_penalty_multi_scores(ids, logits, *scores, ids, zero, zero, zero, zero, zero)


@pytest.mark.parametrize("mode", [eagerly, compiled])
def test_the_lookup_has_its_gradient(mode):
    weight = torch.nn.Parameter(torch.tensor([[1.0], [2.0], [3.0]]))
    mode(lambda: ops.embedding_gather(IDS, weight).square().sum())().backward()
    assert weight.grad.tolist() == [[2], [0], [12]]


def test_torch_func_gets_the_lookups_gradient():
    def loss(weight, ids):
        return ops.embedding_gather(ids, weight).square().sum()

    weight = torch.tensor([[1.0], [2.0], [3.0]])
    assert torch.func.grad(loss)(weight, IDS).tolist() == [[2], [0], [12]]
    assert torch.func.jacrev(loss)(weight, IDS).tolist() == [[2], [0], [12]]
    per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(weight, IDS)
    assert per_sample.tolist() == [[[2], [0], [6]], [[0], [0], [6]]]


def test_torch_func_asks_the_other_ops_for_a_gradient_only_when_it_needs_one():
    def best(logits):
        return logits.gather(1, ops.sample_with_logprobs(logits, 1, top_k=1).top_ids).sum()

    def penalised(logits):
        penalise(logits := logits + 1)
        return logits.sum()

    assert torch.func.grad(best)(torch.eye(2)).tolist() == [[1, 0], [0, 1]]
    for loss in penalised, lambda logits: ops.token_logprobs(logits, IDS[0, :1]).logprob.sum():
        with pytest.raises(NotImplementedError, match="has no gradient"):
            torch.func.grad(loss)(torch.ones(1, 4))


def test_a_gradient_of_that_gradient_is_refused():
    weight = torch.ones(3, 1, requires_grad=True)
    loss = ops.embedding_gather(IDS, weight).square().sum()
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    with pytest.raises(NotImplementedError, match="embedding_gather_backward has no gradient"):
        (loss + gradient.square().sum()).backward()


@pytest.mark.parametrize("mode", [eagerly, compiled])
def test_an_op_without_a_gradient_says_so_only_when_one_is_needed(mode):
    logits = torch.zeros(2, 4, requires_grad=True)
    logprob = mode(lambda x: ops.token_logprobs(x, IDS[:, 0]).logprob)(logits)
    assert logprob.exp().tolist() == pytest.approx([0.25, 0.25])
    with pytest.raises(NotImplementedError, match="token_logprobs has no gradient"):
        logprob.sum().backward()


def test_no_gradient_passes_through_a_write_or_forwards():
    logits = torch.ones(1, 4, requires_grad=True) + 1
    penalise(logits)
    assert logits.tolist() == [[1] * 4]
    with pytest.raises(NotImplementedError, match=r"get_token_penalty\w+ has no gradient"):
        logits.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.embedding_gather(IDS, forward_ad.make_dual(torch.ones(3, 1), torch.ones(3, 1)))


def test_a_write_bumps_the_version():
    saved = torch.ones(1, 4)
    loss = (saved * torch.ones(4, requires_grad=True)).sum()
    penalise(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    weight = torch.nn.Parameter(torch.full((3, 1), 2.0))
    ops.embedding_renorm(IDS, weight, 1.0)
    assert weight._version > 0 and weight.flatten().tolist() == pytest.approx([1, 2, 1])
    with torch.inference_mode():
        penalise(torch.ones(1, 4))


def test_inductor_runs_a_step_that_writes_and_draws():
    def step(logits, ids):
        penalise(logits)
        # Inductor drops this clone, and gives the op one tensor twice.
        one, no = torch.ones(1, dtype=torch.int32), torch.tensor([False])
        ops.set_value_by_flags_and_idx(ids, ids.clone(), one, 0 * one, one, one.long(), no)
        return ops.sample_with_logprobs(logits, 2, top_k=50)

    results = []
    for function in step, compiled(step, backend="inductor"):
        logits, ids = torch.arange(1000.0)[None] / 500, torch.tensor([[5, 6]])
        torch.manual_seed(0)
        results.append([function(logits, ids)._asdict() for _ in range(3)] + [logits])
        assert ids.tolist() == [[5, 5]]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_two_equal_draws_are_not_merged():
    def step(logits):
        return (ops.sample(logits) == ops.sample(logits)).sum(), logits.square().sum()

    assert compiled(step)(torch.zeros(16, 1000, requires_grad=True))[0] < 16


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript_neither_merges_nor_freezes_a_draw():
    def step(logits):
        return torch.stack([ops.sample(logits), ops.sample(logits), ops.sample(constant)])

    constant = torch.zeros(16, 1000)
    traced = torch.jit.trace(step, constant.clone(), check_trace=False)
    results = []
    for function in step, traced:
        torch.manual_seed(0)
        # It optimises a function after its first calls.
        results.append(torch.stack([function(constant) for _ in range(4)]))
    assert results[0].equal(results[1])


def test_an_op_that_writes_a_cache_has_no_gradient_either():
    q, (keys, values) = torch.ones(2, 1, 1, requires_grad=True), torch.zeros(2, 1, 1, 8, 1)
    zero = torch.tensor([0], dtype=torch.int32)
    out = ops.cached_attention(q, q, q, keys, values, torch.tensor([0, 2]).int(), zero, zero)
    with pytest.raises(RuntimeError, match="cached_attention"):
        (out + q).sum().backward()


def test_new_sizes_and_positions_compile_nothing_new():
    def step(logits, drafts, lengths, position):
        return ops.verify_drafts(logits, drafts, lengths, seed=1, position=position).ids + 1

    counter = CompileCounter()
    fast = compiled(step, backend=counter, dynamic=True)
    for batch, drafts in (3, 4), (5, 2), (6, 7):
        lengths = torch.full((batch,), drafts + 1)
        args = torch.randn(int(lengths.sum()), 9), torch.ones(batch, drafts).long(), lengths
        assert fast(*args, 10 * batch).equal(step(*args, 10 * batch))
    assert counter.frame_count == 1


@pytest.mark.parametrize("imports", ["torch, fastdeploy.ops.gpu", "fastdeploy.ops.gpu, torch"])
def test_an_exported_program_finds_its_ops(tmp_path, imports):
    class Head(torch.nn.Module):
        def forward(self, logits):
            return ops.sample(logits, temperature=0)

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(Head(), (torch.eye(4),), dynamic_shapes=[batch])
    torch.export.save(program, tmp_path / "head.pt2")
    code = f"import {imports}; print(torch.export.load('head.pt2').module()(torch.eye(4)[1:]))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output == "tensor([1, 2, 3])\n"


def test_a_released_program_still_runs():
    stored = gzip.decompress(Path(__file__).with_name("released.pt2.gz").read_bytes())
    program = torch.export.load(io.BytesIO(stored))
    for op in released_step.OPS:
        assert f"fastdeploy.{op}.default" in str(program.graph)
    released_step.check(program.module(), torch.tensor)


def test_tracing_before_dispatch_sees_the_op():
    traced = make_fx(lambda x: ops.sample(x, temperature=0), pre_dispatch=True)(torch.eye(3))
    assert traced(torch.eye(3).flip(0)).tolist() == [2, 1, 0]


def test_fake_tensors_give_fake_results():
    with FakeTensorMode():
        logits = torch.empty(5, 9)
    assert ops.sample_with_logprobs(logits, 3).top_ids.shape == (5, 3)


def test_a_negative_view_is_read_as_its_values_and_never_written():
    view = torch._neg_view(torch.tensor([[2.0, -4.0]]))
    assert ops.sample(view, temperature=0).tolist() == [1]
    with pytest.raises(TypeError, match="logits is written in place, but is a negated view"):
        penalise(view)


def test_vmap_and_subclasses():
    class Tagged(torch.Tensor):
        pass

    def greedy(logits):
        return ops.sample(logits, temperature=0)

    assert greedy(torch.eye(3).as_subclass(Tagged)).tolist() == [0, 1, 2]
    assert torch.vmap(greedy)(torch.eye(3)[:, None]).tolist() == [[0], [1], [2]]


def test_tensors_without_their_memory_are_refused():
    freed, cut = torch.ones(3, 4)[1:], torch.ones(3, 4)[1:]
    freed.untyped_storage().resize_(0)
    cut.untyped_storage().resize_(40)
    others = torch.eye(2).to_sparse(), torch.ones(2, 2, device="meta")
    for tensor in freed, cut, *others, torch._efficientzerotensor(2, 2):
        with pytest.raises(TypeError, match="sample: logits "):
            ops.sample(tensor)
    with pytest.raises(TypeError, match=r"weight needs 48 bytes, .* freed"):
        ops.embedding_gather(IDS, freed.requires_grad_())


def test_a_dtensor_is_refused():
    from torch.distributed.tensor import DeviceMesh, DTensor

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        table = DTensor.from_local(torch.eye(3), DeviceMesh("cpu", [0]))
        with pytest.raises(TypeError, match="embedding_gather: weight is a DTensor"):
            ops.embedding_gather(IDS, table)
    finally:
        torch.distributed.destroy_process_group()
