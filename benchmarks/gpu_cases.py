"""The work that `benchmarks.gpu` and `benchmarks.sweep` time, on PyTorch tensors."""

from __future__ import annotations

import importlib.util
import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import numpy as np
import torch

from benchmarks import samplers
from benchmarks.harness import OURS, Run, Trial
from benchmarks.logits import flat_rows, real_rows
from benchmarks.samplers import TOP_K, TOP_P
from fastdeploy import reference
from fastdeploy.ops import gpu as ops
from fastdeploy.ops.gpu.for_layers import quantized_rows
from fastdeploy.reference._types import Array

WIDTH = 128_256
BLOCK_SIZE = 16  # of a paged cache, as in the engine

# A case's trials are made only when it is run, since a resumed run skips those that it has.
Work: TypeAlias = dict[str, Callable[[], list[Trial]]]


class Sizes(NamedTuple):
    batches: list[int]
    gathered_rows: int
    keys: int
    sequences: int  # in the large batches of attention and Mamba
    hidden: int  # the inputs of a product
    prompt: int


FULL = Sizes([1, 32, 128], 8192, 4096, 128, hidden=4096, prompt=4096)
SMALL = Sizes([8], 128, 200, 2, hidden=32, prompt=16)


def _to_numpy(tensor: Any) -> Array:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def _copy_of(tensor: Any) -> Run:
    """Reads and writes as many bytes as `tensor` has."""
    source, target = tensor.clone(), torch.empty_like(tensor)
    return lambda _: target.copy_(source)


def _plainly(run: Run) -> Run:
    """The same call on the general kernels."""
    plain: Run = mock.patch.dict(os.environ, FASTDEPLOY_PLAIN_KERNELS="1")(run)
    return plain


def sampling_trial(rows: Array, device: str, edited: bool = False, **options: Any) -> Trial:
    logits = torch.from_numpy(rows).to(device, torch.bfloat16)
    rounded = _to_numpy(logits[:8])
    options |= samplers.decode_options(rows) if edited else {}
    placed = {k: torch.from_numpy(v).to(device) if np.ndim(v) else v for k, v in options.items()}
    placed |= {"temperature": samplers.TEMPERATURE, "seed": 0}
    contenders: dict[str, Run] = {OURS: lambda call: ops.sample(logits, position=call, **placed)}
    if not edited:
        contenders["PyTorch"] = samplers.torch_sampler(logits, **options)
        if logits.is_cuda and importlib.util.find_spec("flashinfer"):
            try:
                contenders |= samplers.flashinfer_samplers(logits, **options)
            except Exception:  # it compiles on first use, and our own time is worth having alone
                traceback.print_exc()
    return Trial(contenders, samplers.token_check(rounded, **options), lambda _: logits.max())


def _sampling(device: str, batch: int, flat: bool = False, **options: Any) -> list[Trial]:
    real = real_rows(WIDTH)
    # At B = 1 each real row is a trial of its own.
    groups = [np.resize(real[i:], (batch, WIDTH)) for i in range(0, len(real), batch)]
    inputs = [flat_rows(batch, WIDTH)] if flat else groups
    return [sampling_trial(rows, device, **options) for rows in inputs]


def _common_sampling(device: str, batch: int, width: int) -> list[Trial]:
    """The top-k kernel beside the general one. Rows of an odd width have their ends peeled."""
    trial = sampling_trial(np.resize(real_rows(width)[3:], (batch, width)), device, **TOP_K)
    trial.contenders["ours, plain"] = _plainly(trial.contenders[OURS])
    return [trial]


def _copying(ours: Run, source: Any, picked: Any) -> Trial:
    """The floor is a copy of the output's size."""
    expected = source[picked]
    contenders: dict[str, Run] = {OURS: ours, "PyTorch": lambda _: source.index_select(0, picked)}
    return Trial(contenders, lambda _, out: torch.equal(out, expected), _copy_of(expected))


def _gather(device: str, rows: int) -> list[Trial]:
    table = torch.randn(4 * rows, 4096, dtype=torch.bfloat16, device=device)
    ids = torch.randperm(len(table), device=device)[:rows]
    return [_copying(lambda _: ops.embedding_gather(ids, table), table, ids)]


def _rebuild(device: str, rows: int) -> list[Trial]:
    packed = torch.randn(4 * rows, 4096, dtype=torch.bfloat16, device=device)
    ends = torch.arange(rows + 1, dtype=torch.int32, device=device) * 4
    lengths = ends.diff()
    args = packed, ends, lengths, 0 * lengths, lengths, None, 4
    return [_copying(lambda _: ops.rebuild_padding(*args), packed, ends[1:] - 1)]


def _is_near(out: Any, expected: Any) -> bool:
    return bool((out.reshape(expected.shape) - expected).norm() < 1e-2 * expected.norm())


def _linear(device: str, rows: int, inputs: int, outputs: int) -> list[Trial]:
    """The floor moves as many bytes as the weight has. Many rows are bound by cuBLAS's rate."""
    x, weight = (
        torch.randn(n, inputs, dtype=torch.bfloat16, device=device) for n in (rows, outputs)
    )
    expected = x.float() @ weight.float().T
    contenders: dict[str, Run] = {
        OURS: lambda _: ops.linear(x, weight, transposed=True),
        "PyTorch": lambda _: torch.nn.functional.linear(x, weight),  # which is cuBLAS
    }
    floor = _copy_of(weight[: outputs // 2])
    return [Trial(contenders, lambda _, out: _is_near(out, expected), floor)]


def _quantized_linear(device: str, rows: int, inputs: int, outputs: int, bits: int) -> list[Trial]:
    """At 4 bits and up to 16 rows, the goal is a third of the time of a 16-bit product.

    The floor moves as many bytes as the levels have. A model widens the weight for many rows.
    """
    x, weight = (
        torch.randn(n, inputs, dtype=torch.bfloat16, device=device) for n in (rows, outputs)
    )
    packed = ops.quantize_weight(weight, bits, transposed=True)
    ids = torch.arange(outputs, device=device)
    widened = quantized_rows(ids, packed, 0, x)
    expected = x.float() @ widened.float().T
    contenders: dict[str, Run] = {
        OURS: lambda _: ops.quantized_linear(x, packed),
        "ours, 16 bits": lambda _: ops.linear(x, widened, transposed=True),
        "PyTorch": lambda _: torch.nn.functional.linear(x, widened),
    }
    if rows > 16:
        contenders["widened"] = lambda _: torch.nn.functional.linear(
            x, quantized_rows(ids, packed, 0, x)
        )
    floor = _copy_of(packed.words.flatten()[: packed.words.numel() // 2])
    return [Trial(contenders, lambda _, out: _is_near(out, expected), floor)]


def _flashinfer_attention(q: Any, pools: list[Any], tables: Any, keys: int) -> Run:
    import flashinfer

    batch, width = tables.shape
    tokens, (_, heads, head_size) = len(q) // batch, q.shape
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    in_last_block = torch.full_like(starts[1:], (keys - 1) % BLOCK_SIZE + 1)
    layout = starts * width, tables.flatten(), in_last_block, heads, pools[0].shape[1], head_size
    room = torch.zeros(256 << 20, dtype=torch.uint8, device=q.device)
    if tokens == 1:
        peer = flashinfer.BatchDecodeWithPagedKVCacheWrapper(room, "HND", use_tensor_cores=True)
        peer.plan(*layout, BLOCK_SIZE, q_data_type=q.dtype)
    else:
        peer = flashinfer.BatchPrefillWithPagedKVCacheWrapper(room, "HND")
        peer.plan(starts * tokens, *layout, BLOCK_SIZE, causal=True, q_data_type=q.dtype)
    peer.run(q, tuple(pools))
    return lambda _: peer.run(q, tuple(pools))


def _attention(device: str, batch: int, keys: int, tokens: int = 1) -> list[Trial]:
    """The last `tokens` of each sequence, with Llama 3 8B's heads. PyTorch's cache is not paged.

    The floor moves as many bytes as the caches have, or for a whole prompt is a matrix product of
    as many operations.
    """

    def random(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    width = -(-keys // BLOCK_SIZE)
    q, pools = (
        random(batch * tokens, 32, 128),
        [random(batch * width, 8, BLOCK_SIZE, 128) for _ in "kv"],
    )
    tables = torch.randperm(batch * width, dtype=torch.int32, device=device).view(batch, width)
    caches = [
        pool[tables].transpose(1, 2).flatten(2, 3)[:, :, :keys].contiguous() for pool in pools
    ]
    k, v = (cache[:, :, -tokens:].transpose(1, 2).flatten(0, 1).contiguous() for cache in caches)
    rows = torch.arange(batch + 1, dtype=torch.int32, device=device)
    args = q, k, v, *pools, rows * tokens, rows[:-1], torch.full_like(rows[1:], keys - tokens)
    is_prompt, by_head = tokens == keys, q.view(batch, tokens, 32, 128).transpose(1, 2)
    seen = torch.ones(tokens, keys, dtype=torch.bool, device=device).tril(keys - tokens)
    mask = None if is_prompt or tokens == 1 else seen

    def attend(*tensors: Any) -> Any:
        peer = torch.nn.functional.scaled_dot_product_attention
        return peer(*tensors, attn_mask=mask, is_causal=is_prompt, enable_gqa=True).transpose(1, 2)

    expected = attend(*(x[:2].float() for x in (by_head, *caches)))
    contenders: dict[str, Run] = {
        OURS: lambda _: ops.cached_attention(*args, block_tables=tables),
        "PyTorch": lambda _: attend(by_head, *caches),
    }
    if q.is_cuda and importlib.util.find_spec("flashinfer"):
        try:
            contenders["FlashInfer"] = _flashinfer_attention(q, pools, tables, keys)
        except Exception:  # it compiles on first use, and our own time is worth having alone
            traceback.print_exc()

    def is_right(_: str, out: Any) -> bool:
        return _is_near(out.reshape(batch, -1)[:2], expected)

    if not is_prompt:
        return [Trial(contenders, is_right, _copy_of(caches[0]))]
    square = random(keys, keys)
    return [Trial(contenders, is_right, lambda _: square @ q.view(batch, keys, -1))]


def _mamba_layer(device: str, batch: int, length: int) -> list[Any]:
    """`selective_scan`'s arguments for a Mamba-2 layer of 2.7B's size, up to `slots`."""
    heads, head_size, state_size, tokens = 80, 64, 128, batch * length

    def random(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    x, dt = random(tokens, heads, head_size), random(tokens, heads)
    b, c = random(tokens, 1, state_size), random(tokens, 1, state_size)
    per_head = [random(heads).float() for _ in range(3)]
    state = random(batch, heads, head_size, state_size).float()
    slots = torch.arange(batch + 1, dtype=torch.int32, device=device)
    return [x, dt, -per_head[0].abs(), b, c, *per_head[1:], state, slots * length, slots[:-1]]


def _mamba_prefill(device: str, tokens: int) -> list[Trial]:
    """One prompt. The floor reads x, and writes as much."""
    args = _mamba_layer(device, 1, tokens)
    args.append(torch.zeros_like(args[-1]))
    x, dt, a, b, c, d, dt_bias, state, *sequences = args
    two_heads = x[:, :2], dt[:, :2], a[:2], b, c, d[:2], dt_bias[:2], state[:, :2], *sequences
    expected = reference.selective_scan(*map(np.copy, map(_to_numpy, two_heads)))
    contenders: dict[str, Run] = {OURS: lambda _: ops.selective_scan(*args, chunk_size=256)}
    contenders["ours, plain"] = _plainly(contenders[OURS])
    if x.is_cuda and importlib.util.find_spec("mamba_ssm"):
        peer = importlib.import_module("mamba_ssm.ops.triton.ssd_combined")
        contenders["mamba-ssm"] = lambda _: peer.mamba_chunk_scan_combined(
            x[None], dt[None], a, b[None], c[None], 256, D=d, dt_bias=dt_bias, dt_softplus=True
        )[0]

    def is_right(_: str, out: Any) -> bool:
        return bool(
            np.linalg.norm(_to_numpy(out[:, :2]) - expected) < 1e-2 * np.linalg.norm(expected)
        )

    return [Trial(contenders, is_right, _copy_of(x))]


def _norm(device: str, rows: int) -> list[Trial]:
    """One of the small kernels that start early, beside a plain launch of it."""
    x = torch.randn(rows, 4096, dtype=torch.bfloat16, device=device)
    weight = torch.ones_like(x[0])
    expected = reference.gated_rms_norm(_to_numpy(x), None, _to_numpy(weight))
    contenders: dict[str, Run] = {OURS: lambda _: ops.gated_rms_norm(x, None, weight)}
    contenders["ours, plain"] = _plainly(contenders[OURS])

    def is_right(_: str, out: Any) -> bool:
        return np.allclose(_to_numpy(out), expected, rtol=2**-7)

    return [Trial(contenders, is_right, _copy_of(x))]


def _mamba_decode(device: str, batch: int) -> list[Trial]:
    """One step. The floor is a copy of the state."""
    args = _mamba_layer(device, batch, 1)
    args.append(torch.ones_like(args[-1]))
    state = args[7]
    expected = reference.selective_scan(*map(np.copy, map(_to_numpy, args)))

    def is_right(_: str, out: Any) -> bool:
        return np.allclose(_to_numpy(out), expected, rtol=2**-7, atol=1e-3)

    return [Trial({OURS: lambda _: ops.selective_scan(*args)}, is_right, _copy_of(state))]


def _transformers_delta_rule(q: Any, k: Any, v: Any, *others: Any) -> Run:
    from transformers.models.qwen3_next import modeling_qwen3_next as peer

    dt, beta, a, dt_bias, state = others
    q, k, v, dt, beta = (x.unflatten(0, (len(state), -1)) for x in (q, k, v, dt, beta))
    is_decode, start = q.shape[1] == 1, state.clone()
    rule = peer.torch_recurrent_gated_delta_rule if is_decode else peer.torch_chunk_gated_delta_rule
    options = dict(initial_state=start, output_final_state=True, use_qk_l2norm_in_kernel=True)

    def run(_: int) -> Any:
        g = a * torch.nn.functional.softplus(dt.float() + dt_bias)
        return rule(q, k, v, g=g, beta=beta.sigmoid(), **options)[0].flatten(0, 1)

    return run


def delta_rule(
    device: str, batch: int, length: int, heads: int, dtype: Any = torch.bfloat16
) -> list[Trial]:
    """Qwen3-Next has 32 heads. The floor is a copy of the state, or for a prompt of the values."""

    def random(*shape: int) -> Any:
        return torch.randn(batch * length, *shape, dtype=dtype, device=device)

    q, k, v = random(heads // 2, 128), random(heads // 2, 128), random(heads, 128)
    a, dt_bias = -torch.rand(2, heads, device=device)
    state = torch.randn(batch, heads, 128, 128, device=device)
    floats = q, k, v, random(heads), random(heads), a, dt_bias, state
    slots = torch.arange(batch + 1, dtype=torch.int32, device=device)
    sequences = slots * length, slots[:-1], torch.ones_like(slots[1:])
    first_head = [x[:, :1] if x.ndim > 1 else x[:1] for x in floats]
    expected = reference.gated_delta_rule(*map(np.copy, map(_to_numpy, [*first_head, *sequences])))
    contenders: dict[str, Run] = {OURS: lambda _: ops.gated_delta_rule(*floats, *sequences)}
    if importlib.util.find_spec("transformers"):
        contenders["transformers"] = _transformers_delta_rule(*floats)

    def is_right(_: str, out: Any) -> bool:
        return _is_near(out[:, :1].cpu(), torch.from_numpy(expected))

    return [Trial(contenders, is_right, _copy_of(state if length == 1 else v))]


def _route(device: str, rows: int) -> list[Trial]:
    """8 of 128 experts, as in Qwen3-30B-A3B. No two scores of a token are equal."""
    scores = (torch.rand(rows, 128, device=device).argsort() / 16).bfloat16()

    def in_pytorch(_: int) -> tuple[Any, Any]:
        weights, experts = scores.softmax(1, torch.float32).topk(8)
        return experts, weights / weights.sum(1, keepdim=True)

    experts, weights = reference.moe_route(_to_numpy(scores), 8)

    def is_right(_: str, out: Any) -> bool:
        return np.array_equal(_to_numpy(out[0]), experts) and np.allclose(
            _to_numpy(out[1]), weights, rtol=1e-4
        )

    contenders: dict[str, Run] = {OURS: lambda _: ops.moe_route(scores, 8), "PyTorch": in_pytorch}
    return [Trial(contenders, is_right, _copy_of(scores))]


def _experts(device: str, rows: int, size: int) -> list[Trial]:
    """8 of 128 experts, each 3/8 of `size` wide. PyTorch loops over the chosen ones, which are
    found ahead of time. The floor moves as many bytes as their weights have."""

    def random(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device=device) / shape[-1] ** 0.5

    torch.manual_seed(0)  # in a rehearsal, the error of so few outputs varies widely
    width = size * 3 // 8
    x, gate_up, down = random(rows, size), random(128, 2 * width, size), random(128, size, width)
    experts, weights = ops.moe_route(torch.randn(rows, 128, device=device), 8)
    chosen = {each: torch.where(experts == each) for each in experts.unique().tolist()}

    def loop(dtype: Any) -> Any:
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert, (tokens, places) in chosen.items():
            gate, up = (x[tokens].to(dtype) @ gate_up[expert].to(dtype).T).chunk(2, 1)
            y = (torch.nn.functional.silu(gate) * up) @ down[expert].to(dtype).T
            out.index_add_(0, tokens, y * weights[tokens, places, None])
        return out

    expected = loop(torch.float32)
    contenders: dict[str, Run] = {
        OURS: lambda _: ops.moe_experts(x, experts, weights, gate_up, down),
        "PyTorch": lambda _: loop(torch.bfloat16),
    }
    floor = _copy_of(gate_up[: len(chosen), : 3 * width // 2])
    return [Trial(contenders, lambda _, out: _is_near(out, expected), floor)]


def headline(device: str, sizes: Sizes) -> Work:
    rows, keys, hidden, prompt = sizes.gathered_rows, sizes.keys, sizes.hidden, sizes.prompt
    megabytes = rows * 4096 * 2 // 2**20
    return {
        **{
            f"k = 50, p = 0.9, B = {b}": partial(_sampling, device, b, **TOP_K)
            for b in sizes.batches
        },
        f"embedding_gather, {megabytes} MB": partial(_gather, device, rows),
        f"rebuild_padding, {megabytes} MB": partial(_rebuild, device, rows),
        f"attention, {keys:,} keys, B = 1": partial(_attention, device, 1, keys),
        f"attention, a prompt of {prompt:,}": partial(_attention, device, 1, prompt, prompt),
        f"linear, 1 x {hidden:,} x {hidden:,}": partial(_linear, device, 1, hidden, hidden),
    }


def others(device: str, sizes: Sizes) -> Work:
    kinds: dict[str, dict[str, Any]] = {
        "p = 0.9": TOP_P,
        "k = 50, mask, penalties": TOP_K | {"edited": True},
        "flat, k = 50, p = 0.9": TOP_K | {"flat": True},
        "flat, p = 0.9": TOP_P | {"flat": True},
    }
    work: Work = {
        f"{kind}, B = {batch}": partial(_sampling, device, batch, **options)
        for kind, options in kinds.items()
        for batch in sizes.batches
    }
    keys, batch = sizes.keys, sizes.sequences
    work[f"attention, {keys:,} keys, B = {batch}"] = partial(_attention, device, batch, keys)
    few, short, hidden, prompt = max(batch // 4, 1), keys // 4, sizes.hidden, sizes.prompt
    for name, tokens in ("attention", 1), ("attention with 3 drafts", 4):
        work[f"{name}, {short:,} keys, B = {few}"] = partial(_attention, device, few, short, tokens)
    # Llama 3 8B's output projection, and its gate and up projection.
    products = [(rows, hidden, 7 * hidden) for rows in (1, 64, prompt)]
    for shape in [(16, hidden, hidden), (64, hidden, hidden), *products]:
        work["linear, {:,} x {:,} x {:,}".format(*shape)] = partial(_linear, device, *shape)
    # The same, its down projection, and either side of the rows at which a model widens a weight.
    quantized = [
        *((rows, hidden, outputs, 4) for rows in (1, 16) for outputs in (hidden, 7 * hidden)),
        (16, 7 * hidden // 2, hidden, 4),
        (1, hidden, 7 * hidden, 8),
        *((rows, hidden, 7 * hidden, 4) for rows in (64, 256)),
    ]
    for case in quantized:
        name = "quantized_linear, {:,} x {:,} x {:,}, {} bits".format(*case)
        work[name] = partial(_quantized_linear, device, *case)
    work[f"selective_scan decode, B = {batch}"] = partial(_mamba_decode, device, batch)
    work[f"selective_scan prefill, {keys:,} tokens"] = partial(_mamba_prefill, device, keys)
    heads = max(hidden // 128, 2)
    work[f"gated_delta_rule decode, B = {batch}"] = partial(delta_rule, device, batch, 1, heads)
    work[f"gated_delta_rule prefill, {prompt:,} tokens"] = partial(
        delta_rule, device, 1, prompt, heads
    )
    work[f"moe_route, B = {batch}"] = partial(_route, device, batch)
    for rows in 1, batch, prompt // 4:
        work[f"moe_experts, {rows:,} x {hidden // 2:,}"] = partial(
            _experts, device, rows, hidden // 2
        )
    for width in 50_257, 50_264:
        name = f"k = 50, p = 0.9, V = {width:,}, B = {batch}"
        work[name] = partial(_common_sampling, device, batch, width)
    work[f"RMSNorm, B = {batch}"] = partial(_norm, device, batch)
    return work
