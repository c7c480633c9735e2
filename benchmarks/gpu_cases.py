"""The work that `benchmarks.gpu` and `benchmarks.sweep` time, on PyTorch tensors."""

from __future__ import annotations

import importlib.util
from typing import Any

import numpy as np
import torch

from benchmarks import samplers
from benchmarks.harness import OURS, Cases, Run, Trial
from benchmarks.logits import flat_rows, real_rows
from benchmarks.samplers import TOP_K, TOP_P
from fastdeploy import reference
from fastdeploy.ops import gpu as ops
from fastdeploy.reference._types import Array

WIDTH = 128_256


def _to_numpy(tensor: Any) -> Array:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def _copy_of(tensor: Any) -> Run:
    """Reads and writes as many bytes as `tensor` has."""
    source, target = tensor.clone(), torch.empty_like(tensor)
    return lambda _: target.copy_(source)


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
            contenders |= samplers.flashinfer_samplers(logits, **options)
    return Trial(contenders, samplers.token_check(rounded, **options), lambda _: logits.max())


def sampling(device: str, batches: list[int]) -> Cases:
    real = real_rows(WIDTH)
    for batch in batches:
        # At B = 1 each real row is a trial of its own.
        groups = [np.resize(real[i:], (batch, WIDTH)) for i in range(0, len(real), batch)]
        for kind, inputs, options in [
            ("k = 50, p = 0.9", groups, TOP_K),
            ("p = 0.9", groups, TOP_P),
            ("k = 50, mask, penalties", groups, TOP_K | {"edited": True}),
            ("flat, k = 50, p = 0.9", [flat_rows(batch, WIDTH)], TOP_K),
            ("flat, p = 0.9", [flat_rows(batch, WIDTH)], TOP_P),
        ]:
            yield f"{kind}, B = {batch}", [sampling_trial(x, device, **options) for x in inputs]


def _copying(ours: Run, source: Any, picked: Any) -> Trial:
    expected = source[picked]
    contenders: dict[str, Run] = {OURS: ours, "PyTorch": lambda _: source.index_select(0, picked)}
    return Trial(contenders, lambda _, out: torch.equal(out, expected), _copy_of(expected))


def gathers(device: str, rows: int) -> Cases:
    """The floor is a copy of the output's size."""
    table = torch.randn(4 * rows, 4096, dtype=torch.bfloat16, device=device)
    size = f"{rows * 4096 * 2 / 2**20:,.0f} MB"
    ids = torch.randperm(len(table), device=device)[:rows]
    yield (
        f"embedding_gather, {size}",
        [_copying(lambda _: ops.embedding_gather(ids, table), table, ids)],
    )

    ends = torch.arange(rows + 1, dtype=torch.int32, device=device) * 4
    lengths = ends.diff()
    args = table, ends, lengths, 0 * lengths, lengths, None, 4
    yield (
        f"rebuild_padding, {size}",
        [_copying(lambda _: ops.rebuild_padding(*args), table, ends[1:] - 1)],
    )


def mamba_decode(device: str, batch: int) -> Cases:
    """One step of a Mamba-2 layer of 2.7B's size. The floor is a copy of the state."""
    heads, head_size, state_size = 80, 64, 128

    def random(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    x, dt = random(batch, heads, head_size), random(batch, heads)
    b, c = random(batch, 1, state_size), random(batch, 1, state_size)
    per_head = [random(heads).float() for _ in range(3)]
    state = random(batch, heads, head_size, state_size).float()
    ends = torch.arange(batch + 1, dtype=torch.int32, device=device)
    args = [x, dt, -per_head[0].abs(), b, c, *per_head[1:], state, ends, ends[:-1], ends[1:]]
    expected = reference.selective_scan(*map(np.copy, map(_to_numpy, args)))

    def is_right(_: str, out: Any) -> bool:
        return np.allclose(_to_numpy(out), expected, rtol=2**-7, atol=1e-3)

    trial = Trial({OURS: lambda _: ops.selective_scan(*args)}, is_right, _copy_of(state))
    yield f"selective_scan decode, B = {batch}", [trial]
