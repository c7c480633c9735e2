"""The work that `benchmarks.cpu` times: whole Python calls on Paddle tensors."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import torch

from benchmarks import samplers
from benchmarks.harness import OURS, Cases, Run, Trial
from benchmarks.logits import flat_rows, real_rows
from benchmarks.samplers import TOP_K, TOP_P
from fastdeploy import reference
from fastdeploy.ops import gpu as ops
from fastdeploy.reference._types import Array

WIDTH = 151_936


@dataclass
class Inputs:
    logits: Path
    llama: Path | None
    has_peers: bool = True

    def rows(self, width: int = WIDTH) -> Array:
        return real_rows(width, self.logits)


def _tensors(values: dict[str, Any]) -> dict[str, Any]:
    return {name: paddle.to_tensor(v) if np.ndim(v) else v for name, v in values.items()}


def _our_sampler(logits: Any, **options: Any) -> Run:
    options = _tensors(options) | {"temperature": samplers.TEMPERATURE, "seed": 0}
    return lambda call: ops.sample(logits, position=call, **options)


def _sampling(inputs: Inputs, logits: Array, **options: Any) -> Trial:
    tensor = paddle.to_tensor(logits)
    contenders = {OURS: _our_sampler(tensor, **options)}
    if inputs.has_peers and inputs.llama:
        contenders["llama.cpp"] = samplers.llama_sampler(inputs.llama, logits, **options)
    if inputs.has_peers:
        contenders["PyTorch"] = samplers.torch_sampler(torch.from_numpy(logits), **options)
        contenders["Paddle"] = samplers.paddle_sampler(tensor, **options)
    return Trial(contenders, samplers.token_check(logits, **options), lambda _: logits.max())


def sampling(inputs: Inputs) -> Cases:
    rows = inputs.rows()
    for name, options in [("k = 50, p = 0.9", TOP_K), ("p = 0.9", TOP_P)]:
        yield f"{name}, B = 1", [_sampling(inputs, row[None], **options) for row in rows]
        yield f"{name}, B = 64", [_sampling(inputs, np.resize(rows, (64, WIDTH)), **options)]


def worst_cases(inputs: Inputs) -> Cases:
    row, flat = inputs.rows()[-1:], flat_rows(1, WIDTH)
    for kind, logits in [
        ("flat", flat),
        ("all equal", np.zeros_like(flat)),
        ("rising", np.sort(row)),
        ("falling", -np.sort(-row)),
    ]:
        yield f"{kind}, k = 50, p = 0.9", [_sampling(inputs, logits, **TOP_K)]
        yield f"{kind}, p = 0.9", [_sampling(inputs, logits, **TOP_P)]
    for k in [1000, 50_000]:
        yield f"k = {k:,}, p = 0.9", [_sampling(inputs, row, top_k=k, top_p=0.9)]
    uniform = np.random.default_rng(0).random(flat.shape, np.float32)
    for kind, logits in [("flat", flat), ("uniform", uniform), ("all equal", 0 * uniform)]:
        for p in [0.01, 1e-6]:
            yield f"{kind}, p = {p:f}".rstrip("0"), [_sampling(inputs, logits, top_p=p)]
    yield "uniform, k = 150,000, p = 0.001", [_sampling(inputs, uniform, top_k=150_000, top_p=1e-3)]


def penalties(inputs: Inputs) -> Cases:
    """The drop-in op, with 512 ids of history. Its floor is the same call in float32."""
    history = np.random.default_rng(0).integers(WIDTH, size=(1, 512))
    length, zero, none = (np.array([x]) for x in (512, 0, -1))
    scores = [np.array([x], np.float32) for x in (1.01, 0.1, 0.1, samplers.TEMPERATURE)]

    def penalise(op: Any, logits: Array) -> Any:
        rest = *scores, none, length, zero, zero
        return op(history, history, length, logits, *rest)

    def run_on(dtype: str) -> Run:
        logits = inputs.rows()[:1].astype(dtype)
        return lambda _: penalise(ops.get_token_penalty_multi_scores, logits.copy())

    expected = penalise(reference.get_token_penalty_multi_scores, inputs.rows()[:1].astype("f2"))
    trial = Trial({OURS: run_on("f2")}, lambda _, out: np.array_equal(out, expected), run_on("f4"))
    yield "penalties in float16, with a copy of the row", [trial]


def logprobs(inputs: Inputs) -> Cases:
    """A label far down its row is the slow case, since its rank takes a pass over the row."""
    rows = np.resize(inputs.rows(), (512, WIDTH))
    logits = torch.from_numpy(rows)
    labels = {"likely": ops.sample(logits, seed=0), "random": torch.randint(WIDTH, (512,))}

    def trial(ids: Any) -> Trial:
        expected = reference.token_logprobs(rows[:8], ids[:8].numpy())[0]
        contenders: dict[str, Run] = {
            OURS: lambda _: ops.token_logprobs(logits, ids).logprob,
            "PyTorch": lambda _: -torch.nn.functional.cross_entropy(logits, ids, reduction="none"),
        }
        return Trial(
            contenders,
            lambda _, out: np.allclose(out[:8], expected, atol=1e-3),
            lambda _: rows.max(),
        )

    for kind, ids in labels.items():
        yield f"token_logprobs, 512 rows, {kind} labels", [trial(ids)]


def scaling(inputs: Inputs) -> Cases:
    alone = Inputs(inputs.logits, None, has_peers=False)
    for name, options in [("k = 50, p = 0.9", TOP_K), ("p = 0.9", TOP_P)]:
        for batch, width in [(64, WIDTH), (640, WIDTH), (64, 10 * WIDTH)]:
            logits = np.resize(inputs.rows(width), (batch, width))
            yield f"{name}, B = {batch}, V = {width:,}", [_sampling(alone, logits, **options)]


def _drop_in_sequence(logits: Any, edits: dict[str, Any]) -> Run:
    """FastDeploy's calls for the same draw. The mask comes ready as floats, which favours them."""
    allowed = np.unpackbits(edits["bitmask"].view(np.uint8), axis=1, bitorder="little")
    mask = paddle.to_tensor(np.where(allowed[:, :WIDTH], 0, -np.inf).astype(np.float32))
    output_ids, prompt_ids = (
        paddle.to_tensor(edits[name]) for name in ("output_ids", "prompt_ids")
    )
    names = ["repetition_penalty", "frequency_penalty", "presence_penalty"]
    scores = [paddle.to_tensor([x]) for x in [*map(edits.get, names), samplers.TEMPERATURE]]
    length, zero, top_k, top_p = (paddle.to_tensor([x]) for x in [prompt_ids.shape[1], 0, 50, 0.9])
    scores += [paddle.to_tensor([-1]), length, zero, zero]  # no bans, and no least length

    def run(call: int) -> Any:
        edited = ops.get_token_penalty_multi_scores(
            output_ids, prompt_ids, length, logits + mask, *scores
        )
        probs = ops.top_k_renorm_probs(paddle.nn.functional.softmax(edited), top_k)
        return ops.rejection_top_p_sampling(probs, top_p, None, call)

    return run


def _decode_step(logits: Array) -> Trial:
    tensor, edits = paddle.to_tensor(logits), samplers.decode_options(logits)
    contenders = {
        OURS: _our_sampler(tensor, **TOP_K, **edits),
        "our drop-in ops": _drop_in_sequence(tensor, edits),
    }
    check = samplers.token_check(logits, **TOP_K, **edits)
    return Trial(contenders, check, _our_sampler(tensor, **TOP_K))


def decode_step(inputs: Inputs) -> Cases:
    """Its floor is plain sampling with the same k and p."""
    yield "mask, penalties, 2,048 ids", [_decode_step(row[None]) for row in inputs.rows()]


def _from_their_buffers(logits: Array) -> Trial:
    edits = samplers.decode_options(logits)
    del edits["bitmask"]
    history = np.hstack([edits.pop("prompt_ids"), edits.pop("output_ids"), np.full((1, 6144), -1)])
    edits |= {
        "token_ids": history,
        "prompt_lens": np.array([1024]),
        "output_lens": np.array([1024]),
    }
    tensor, given = paddle.to_tensor(logits), _tensors(edits)
    names = ["repetition_penalty", "frequency_penalty", "presence_penalty"]
    scores = [paddle.to_tensor([x]) for x in [*map(edits.get, names), samplers.TEMPERATURE]]
    zero, top_p = paddle.to_tensor([0]), paddle.to_tensor([0.9])
    rest = *scores, zero, zero, given["prompt_lens"], given["output_lens"], zero, zero
    penalise: Any = ops.get_token_penalty_multi_scores

    def sequence(call: int) -> Any:
        edited = penalise(given["token_ids"], tensor.clone(), *rest)
        return ops.top_p_sampling(paddle.nn.functional.softmax(edited), top_p, seed=call)[1]

    contenders = {OURS: _our_sampler(tensor, **TOP_P, **edits), "our drop-in ops": sequence}
    check = samplers.token_check(logits, **TOP_P, **edits)
    return Trial(contenders, check, _our_sampler(tensor, **TOP_P))


def their_buffers(inputs: Inputs) -> Cases:
    """FastDeploy's current draw, with a copy of the row. The floor is plain top-p."""
    yield "p = 0.9, 2,048 of 8,192 ids", [_from_their_buffers(row[None]) for row in inputs.rows()]


def _copying(ours: Run, source: Array, picked: Array) -> Trial:
    expected = source[picked]
    torch_args = torch.from_numpy(source), 0, torch.from_numpy(picked)
    paddle_args = paddle.to_tensor(source), paddle.to_tensor(picked)
    contenders: dict[str, Run] = {
        OURS: ours,
        "NumPy": lambda _: np.take(source, picked, axis=0),
        "PyTorch": lambda _: torch.index_select(*torch_args),
        "Paddle": lambda _: paddle.gather(*paddle_args),
    }
    return Trial(
        contenders, lambda _, out: np.array_equal(out, expected), lambda _: expected.copy()
    )


def _gather(count: int, rows: int, width: int) -> Trial:
    table, ids = flat_rows(rows, width), np.random.default_rng(0).integers(rows, size=count)
    args = paddle.to_tensor(ids), paddle.to_tensor(table)
    return _copying(lambda _: ops.embedding_gather(*args), table, ids)


def _rebuild(batch: int, length: int, width: int) -> Trial:
    packed, lengths = flat_rows(batch * length, width), np.full(batch, length, np.int32)
    ends = np.arange(batch + 1, dtype=np.int32) * length
    args = [paddle.to_tensor(x) for x in (packed, ends, lengths, 0 * lengths, lengths)]
    args += [None, length]
    return _copying(lambda _: ops.rebuild_padding(*args), packed, ends[1:] - 1)


def gathers(inputs: Inputs) -> Cases:
    yield "embedding_gather, 4,096 x 768", [_gather(4096, 50_257, 768)]
    yield "embedding_gather, 8,192 x 4,096", [_gather(8192, 32_000, 4096)]
    yield "rebuild_padding, 64 x 4,096", [_rebuild(64, 32, 4096)]
    yield "rebuild_padding, 1,024 x 4,096", [_rebuild(1024, 8, 4096)]


def _tiny(name: str, *args: Any, **kwargs: Any) -> Trial:
    op, x = getattr(ops, name), paddle.ones([2, 8])
    tensors = [paddle.to_tensor(arg) if np.ndim(arg) else arg for arg in args]
    copies = [np.copy(arg) if np.ndim(arg) else arg for arg in args]
    expected = getattr(reference, name)(*copies, **kwargs)

    def is_right(_: str, result: Any) -> bool:
        results, wanted = (
            [r] if hasattr(r, "shape") else list(r or ()) for r in (result, expected)
        )
        pairs = zip([*results, *tensors], [*wanted, *copies], strict=True)
        return all(b is None or np.allclose(np.asarray(a), b, atol=1e-5) for a, b in pairs)

    return Trial({OURS: lambda _: op(*tensors, **kwargs)}, is_right, lambda _: x + x)


def tiny(inputs: Inputs) -> Cases:
    """Its floor is Paddle's `x + x`."""
    x, real = np.abs(flat_rows(2, 8)), np.ones(2, np.float32)
    one, ends = np.ones(2, np.int32), np.arange(3, dtype=np.int32)
    ids, long, no = np.ones((2, 4), np.int64), np.ones(2, np.int64), np.zeros(2, bool)
    slots = ends, ends[:2], 0 * one
    heads, cache = x.reshape(2, 2, 4), np.zeros((2, 2, 4, 4), np.float32)
    seeded = {"seed": 0, **TOP_K}
    calls: list[tuple[str, tuple[Any, ...]]] = [
        ("embedding_gather", (long, x)),
        ("rebuild_padding", (x, ends, one, one, 0 * one, None, 4)),
        ("get_padding_offset", (ids, 3 * ends[1:], np.array([2]), one)),
        ("sample", (x,)),
        ("sample_with_logprobs", (x, 2)),
        ("verify_drafts", (x, ids, one)),
        ("rejection_top_p_sampling", (x, real, None, 0)),
        ("top_k_renorm_probs", (x, long)),
        ("get_token_penalty_multi_scores", (ids, ids, long, x, *[real] * 4, ids, *[long] * 3)),
        ("set_value_by_flags_and_idx", (ids, ids, one, one, one, long, no)),
        (
            "set_stop_value_multi_ends",
            (long, no, one, 2 * long, long, ids, long, ids[:, None], one[:, None], False),
        ),
        ("update_inputs", (no, no[:1], one, one, one, ids, long[:1], long, no)),
        ("ngram_match", (ids, long, ids, long, one, ids, one, 0 * one, one, 9 * long, 2, 3)),
        ("causal_conv1d", (x, x.T.copy(), None, np.zeros((2, 8, 1), np.float32), *slots)),
        (
            "selective_scan",
            (heads, x[:, :2].copy(), -real, heads, heads, real, real, cache, *slots),
        ),
        ("gated_delta_rule", (*[heads] * 3, *[x[:, :2].copy()] * 2, -real, real, cache, *slots)),
        ("gated_rms_norm", (x, x, x[0])),
        ("cached_attention", (heads, heads, heads, cache, cache, *slots)),
    ]
    for name, args in calls:
        is_sampler = name.startswith(("sample", "verify"))
        yield name, [_tiny(name, *args, **seeded if is_sampler else {})]


def between_matmuls(inputs: Inputs) -> Cases:
    """A matmul and then a draw, where two thread pools can fight. The floor is the matmul."""
    hidden, head = (paddle.to_tensor(flat_rows(*shape)) for shape in [(16, 256), (256, 8192)])
    logits = np.resize(inputs.rows(), (16, WIDTH))
    draw = _our_sampler(paddle.to_tensor(logits), **TOP_K)
    check = samplers.token_check(logits, **TOP_K)
    yield "k = 50, p = 0.9, B = 16", [Trial({OURS: draw}, check)]
    both = Trial(
        {OURS: lambda call: (hidden @ head, draw(call))[1]}, check, lambda _: hidden @ head
    )
    yield "the same after a matmul", [both]
