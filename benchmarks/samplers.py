"""The peers' samplers, and how a sampler's tokens are checked."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import llama_cpp
from benchmarks.harness import OURS, Run
from fastdeploy import reference
from fastdeploy.reference._types import Array

TEMPERATURE = 0.8
TOP_K: dict[str, Any] = {"top_k": 50, "top_p": 0.9}
TOP_P: dict[str, Any] = {"top_p": 0.9}


def token_check(logits: Array, **options: Any) -> Callable[[str, Any], bool]:
    """Ours must be the reference's token. A peer's must be kept, but for ties and rounding."""
    # Rows repeat, so the first few are all of them.
    rows = slice(8)
    options = {name: value[rows] if np.ndim(value) else value for name, value in options.items()}
    logits = logits[rows].astype(np.float32)
    expected = reference.sample(logits, temperature=TEMPERATURE, seed=0, **options).tolist()
    looser = options | {"top_p": min(options.get("top_p", 1) + 0.02, 1)}
    kept = reference.sampling_distribution(logits, temperature=TEMPERATURE, **looser) > 0
    least = np.where(kept, logits, np.inf).min(axis=1)

    def is_right(name: str, result: Any) -> bool:
        ids = np.ravel(result.tolist())[rows].tolist()
        if name.startswith(OURS):
            return ids == expected
        return bool((logits[range(len(ids)), ids] >= least).all())

    return is_right


def paddle_sampler(logits: Any, top_k: int = 0, top_p: float = 1) -> Run:
    import paddle

    def run(_: int) -> Any:
        if top_k:
            values, ids = paddle.topk(logits, top_k)
        else:
            values, ids = paddle._C_ops.argsort(logits, -1, True, False)
        probs = paddle.nn.functional.softmax(values / TEMPERATURE)
        probs *= (probs.cumsum(-1) - probs < top_p).astype(probs.dtype)
        return paddle.take_along_axis(ids, paddle.multinomial(probs), 1, broadcast=False)

    return run


def torch_sampler(logits: Any, top_k: int = 0, top_p: float = 1) -> Run:
    def run(_: int) -> Any:
        values, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
        probs = (values.float() / TEMPERATURE).softmax(-1)
        probs *= probs.cumsum(-1) - probs < top_p
        return ids.gather(1, probs.multinomial(1))

    return run


def flashinfer_samplers(logits: Any, top_k: int = 0, top_p: float = 1) -> dict[str, Run]:
    """FlashInfer's samplers, each from the logits and from ready float32 probabilities."""
    from flashinfer import sampling

    modules = {"FlashInfer": sampling}
    if importlib.util.find_spec("flashinfer.cake_sampling"):  # only in recent releases
        modules["Cake"] = importlib.import_module("flashinfer.cake_sampling")

    draws: dict[str, Callable[[Any], Any]]
    draws = {"FlashInfer": lambda probs: sampling.top_p_sampling_from_probs(probs, top_p)}
    if top_k:
        draws = {
            name: functools.partial(
                module.top_k_top_p_sampling_from_probs, top_k=top_k, top_p=top_p
            )
            for name, module in modules.items()
        }
    softmax = functools.partial(sampling.softmax, logits, TEMPERATURE)
    ready = softmax()
    for draw in draws.values():
        draw(ready)

    def both(name: str, draw: Callable[[Any], Any]) -> dict[str, Run]:
        return {name: lambda _: draw(softmax()), f"{name}, no softmax": lambda _: draw(ready)}

    return {label: run for name, draw in draws.items() for label, run in both(name, draw).items()}


@functools.cache
def _llama_library(prefix: Path) -> ctypes.CDLL:
    loaded = llama_cpp.shim(prefix, "llama_chain.cc")
    loaded.make_chain.argtypes = [ctypes.c_float, ctypes.c_int, ctypes.c_float]
    loaded.make_chain.restype = address = ctypes.c_void_p
    loaded.draw.argtypes = [address, address, ctypes.c_int, ctypes.c_int, address]
    return loaded


def llama_sampler(prefix: Path, logits: Array, top_k: int = 0, top_p: float = 1) -> Run:
    library = _llama_library(prefix.resolve())
    ids = np.empty(len(logits), np.int64)
    chain = library.make_chain(TEMPERATURE, top_k, top_p)
    draw = functools.partial(library.draw, chain, logits.ctypes, *logits.shape, ids.ctypes)
    return lambda _: (draw(), ids)[1]


def decode_options(logits: Array, history: int = 2048) -> dict[str, Any]:
    """A mask that allows nine tokens in ten, and all three penalties over few repeated ids."""
    rng = np.random.default_rng(0)
    rows, width = logits.shape
    allowed = rng.random((rows, -(-width // 32) * 32), np.float32) < 0.9
    ids = np.stack([rng.permutation(width)[:history] for _ in range(rows)])
    ids[:, ::32] = np.argsort(-logits[:8].astype(np.float32))[np.arange(rows) % 8, : history // 32]
    return {
        "bitmask": np.packbits(allowed, axis=1, bitorder="little").view(np.int32),
        "prompt_ids": ids[:, : history // 2].copy(),
        "output_ids": ids[:, history // 2 :].copy(),
        "repetition_penalty": 1.01,
        "frequency_penalty": 0.1,
        "presence_penalty": 0.1,
    }
