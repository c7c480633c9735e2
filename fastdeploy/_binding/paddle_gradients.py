"""Makes Paddle's backward pass raise when it reaches an op that has no gradient.

The call itself succeeds, so inference works without `paddle.no_grad()`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from .native import dlpack, parameters_of
from .paddle_graph import all_ops, origin, our_name, producer, written_by

# The lookup has a gradient, and `max_norm` acts outside autograd, as in PyTorch's embedding. The
# others give and write only integers and flags. One that is missing here is right, only slower.
_EXEMPT = (
    *("embedding_gather", "embedding_renorm"),
    *("embedding_checked_ids", "row_checksums", "banned_next_ids"),
    *("sample", "sample_from_buffer", "verify_drafts", "verify_drafts_from_buffer"),
    *("rejection_top_p_sampling", "verify_draft_tokens", "unified_update_model_status"),
    *("get_padding_offset", "speculate_get_padding_offset", "speculate_pre_process"),
    *("speculate_get_seq_lens_output", "speculate_get_output_padding_offset", "ngram_match"),
    *("set_value_by_flags_and_idx", "update_inputs", "update_inputs_v1"),
    *("set_stop_value_multi_ends", "speculate_set_stop_value_multi_seqs"),
)

# For each op, the places of the arguments whose gradient would be lacking.
PLACES = {
    op: ()
    if op.removesuffix("_2026") in _EXEMPT
    else tuple(at for at, parameter in enumerate(parameters_of(op)) if parameter.takes_tensor)
    for op in dlpack.op_names()
}


def needing_gradient(values: Sequence[Any]) -> list[Any]:
    # While Paddle 2 traces, it reports gradients as off, and `no_grad` has no effect.
    if not paddle.is_grad_enabled() and (paddle.version.major != "2" or paddle.in_dynamic_mode()):
        return []
    return [value for value in values if not getattr(value, "stop_gradient", True)]


def is_lacking(op: str, values: Sequence[Any]) -> bool:
    return bool(PLACES[op] and needing_gradient(values))


def mark(op: str, values: Sequence[Any], outputs: list[Any]) -> list[Any]:
    """After an eager call, for its outputs and for what it wrote."""
    sources = needing_gradient(values)
    outputs = [_mark_result(op, output, sources) for output in outputs]
    for parameter, value in zip(parameters_of(op), values, strict=True):
        if parameter.is_written:
            mark_overwritten(op, value)
    return outputs


def mark_outputs(result: Any, lacking: dict[int, str], sources: Sequence[Any]) -> Any:
    """After the call of a program. `lacking` has an op's name by a tensor's place in `result`."""
    if not (lacking and (sources := needing_gradient(sources))):
        return result
    flat = paddle.utils.flatten(result)
    outputs = [at for at, each in enumerate(flat) if isinstance(each, paddle.Tensor)]
    for place, op in lacking.items():
        flat[outputs[place]] = _mark_result(op, flat[outputs[place]].detach(), sources)
    return paddle.utils.pack_sequence_as(result, flat)


def _mark_result(op: str, result: Any, sources: Sequence[Any]) -> Any:
    if not paddle.is_floating_point(result):
        return result
    return _NoGradient.apply(op, lambda: result, *sources)


def mark_overwritten(op: str, tensor: Any) -> None:
    """Otherwise the gradient would pass through a written result as if it had not changed."""
    if is_lacking(op, [tensor]) and not tensor.is_leaf:
        # Paddle takes an input that is returned to have changed in place.
        _NoGradient.apply(op, lambda: tensor, tensor)


class _NoGradient(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, op: str, get_result: Any, *sources: Any) -> Any:
        ctx.op = op
        return get_result()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        raise NotImplementedError(f"{ctx.op} has no gradient. Detach its inputs, or its result")


def lacking_in(program: Any) -> dict[int, str]:
    """By hash, the values of a traced program whose gradient would have to pass an op of ours."""
    lacking: dict[int, str] = {}
    ops = list(all_ops(program.global_block()))
    loops = [op for op in ops if op.name() == "pd_op.while"]

    def spread(sources: Sequence[Any], results: Sequence[Any], cause: str = "") -> None:
        causes = [lacking.get(value.hash()) for value in sources if value.initialized()]
        if cause := next(filter(None, causes), cause):
            lacking.update((value.hash(), cause) for value in results if _may_be_real(value))

    def visit(op: Any) -> None:
        name, inputs = op.name(), op.operands_source()
        if ours := our_name(name):
            asked = any(value.initialized() and not value.stop_gradient for value in inputs)
            # `paddle_program` leaves this flag set on what was traced under `no_grad`.
            results = [r for r in op.results()[: dlpack.num_outputs(ours)] if not r.stop_gradient]
            spread(inputs, results, ours if asked and PLACES[ours] else "")
            for _, value in written_by(op):
                is_leaf = producer(origin(value)) in ("pd_op.data", "builtin.parameter")
                if PLACES[ours] and not (value.stop_gradient or is_leaf):
                    spread([], [value], ours)
        elif name == "pd_op.share_data_" and not our_name(producer(inputs[0])):
            pass  # `detach`
        elif name == "cf.yield":
            parent = op.get_parent_block().parent_op
            rounds = [parent.as_while_op().body().args()] if parent in loops else []
            for targets in [parent.results(), *rounds]:
                for value, target in zip(reversed(inputs), reversed(targets), strict=False):
                    spread([value], [target])
        elif name == "pd_op.while":
            for value, variable in zip(inputs[1:], op.as_while_op().body().args(), strict=True):
                spread([value], [variable])
        elif not name.endswith("_like"):
            spread(inputs, op.results())
            if name.startswith("pd_op.set_value"):
                spread(inputs, inputs[:1])

    count = -1
    while count < len(lacking):  # a loop hands values back to its earlier ops
        count = len(lacking)
        for op in ops:
            visit(op)
        if not loops:
            break
    return lacking


def lacking_by_name(program: Any) -> dict[str, str]:
    """`lacking_in`, for Paddle 2's format. Paddle itself refuses to train through its loops."""
    lacking: dict[str, str] = {}
    for op in program.global_block().ops:
        is_cut = op.type in ("share_data", "fill_any_like")
        inherited = "" if is_cut else next(filter(None, map(lacking.get, op.input_arg_names)), "")
        for variable in map(op.block.vars.get, op.output_arg_names):
            if (cause := getattr(variable, "lacks_gradient_of", inherited)) and _is_real(variable):
                lacking[variable.name] = cause
    return lacking


def _is_real(variable: Any) -> bool:
    kinds = paddle.base.core.VarDesc.VarType
    is_tensor = variable is not None and variable.type.name in ("LOD_TENSOR", "DENSE_TENSOR")
    return is_tensor and variable.dtype in (kinds.FP16, kinds.BF16, kinds.FP32, kinds.FP64)


def _may_be_real(value: Any) -> bool:
    return value.is_combine() or (value.is_dense_tensor_type() and "FLOAT" in value.dtype.name)
