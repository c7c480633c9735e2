"""Times a Mamba block, and steps late in a sequence: python -m benchmarks.layers."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
import torch
import transformers

from benchmarks.harness import Row, median_seconds, table_of_rows
from benchmarks.models import SMALL
from fastdeploy._binding import dlpack
from fastdeploy.devices import find_device
from fastdeploy.models import load_pretrained
from fastdeploy.network import Step
from fastdeploy.ops.gpu import cached_attention

PREFILL_TOKENS = 2048
# Heads have 64 channels and a state of 128.
MIXERS = {
    "MambaModel's defaults at 256": {"hidden_size": 256, "num_heads": 8, "n_groups": 8},
    "Mamba-2 130M": {"hidden_size": 768, "num_heads": 24, "n_groups": 1},
}


def one_mamba_layer(name: str) -> tuple[Any, Any]:
    """The same random model, ours and transformers'."""
    torch.manual_seed(0)
    config = transformers.Mamba2Config(vocab_size=16, num_hidden_layers=1, **MIXERS[name])
    theirs = transformers.Mamba2ForCausalLM(config).eval().requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return load_pretrained(folder), theirs


def one_sequence(new: int, past: int, caches: Any) -> Step:
    cu_seqlens, slots, past_lens = (paddle.to_tensor(v, "int32") for v in ([0, new], [0], [past]))
    positions = paddle.arange(past, past + new)
    return Step(find_device("paddle"), caches, positions, cu_seqlens, slots, past_lens)


def time_mixer(name: str) -> Row:
    """A whole block on both sides: norms, projections, convolution, scan and residual."""
    ours, theirs = one_mamba_layer(name)
    x = np.random.default_rng(0).standard_normal(
        (PREFILL_TOKENS, ours.config.hidden_size), np.float32
    )
    step = one_sequence(PREFILL_TOKENS, 0, ours.new_caches(1, PREFILL_TOKENS))
    our_x, their_x = paddle.to_tensor(x), torch.tensor(x[None])
    runs: tuple[Callable[[], Any], ...] = (
        lambda: ours.decoder(our_x.clone(), None, step),
        lambda: theirs.backbone.norm_f(theirs.backbone.layers[0](their_x))[0],
    )
    actual, expected = (run().numpy() for run in runs)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * abs(expected).max())
    our_time, their_time = median_seconds(*runs, rounds=5)
    return {
        "mixer": name,
        "tokens": str(PREFILL_TOKENS),
        "ours, ms": f"{our_time * 1e3:.0f}",
        "transformers, ms": f"{their_time * 1e3:.0f}",
        "speed-up (goal 3)": f"{their_time / our_time:.1f}",
    }


def flatness() -> Iterator[Row]:
    """A Mamba step must not slow with position, nor an attention step with unused cache."""

    def decode_step(model: Any, past: int, capacity: int) -> Callable[[], object]:
        caches, width = model.new_caches(1, capacity), model.config.hidden_size
        for start in range(0, past, PREFILL_TOKENS):
            new = min(past - start, PREFILL_TOKENS)
            model.decoder(paddle.randn([new, width]), None, one_sequence(new, start, caches))
        hidden, step = paddle.randn([1, width]), one_sequence(1, past, caches)
        return lambda: model.decoder(hidden.clone(), None, step)

    for name, model, cases in [
        ("one Mamba layer", one_mamba_layer("Mamba-2 130M")[0], [(16, 17), (8192, 8193)]),
        (f"layers of {SMALL}", load_pretrained(SMALL), [(16, 17), (16, 8192)]),
    ]:
        times = median_seconds(*(decode_step(model, *case) for case in cases), rounds=96)
        for (past, capacity), time in zip(cases, times, strict=True):
            sizes = {"position": str(past), "room for": str(capacity)}
            yield {"model": name, **sizes, "step, ms": f"{time * 1e3:.2f}"}


def window_flatness(window: int = 512, far: int = 8192) -> Row:
    """One token's attention, with Qwen3-0.6B's heads."""
    rng = np.random.default_rng(0)
    new = [rng.standard_normal((1, heads, 128), np.float32) for heads in (16, 8, 8)]
    caches = rng.standard_normal((2, 1, 8, far + 1, 128), np.float32)

    def at(past: int) -> Callable[[], object]:
        sequence = [np.array(values, np.int32) for values in ([0, 1], [0], [past])]
        return functools.partial(cached_attention, *new, *caches, *sequence, window=window)

    near_time, far_time = median_seconds(at(window), at(far), rounds=200)
    return {
        "window": str(window),
        f"us at position {window}": f"{near_time * 1e6:.0f}",
        f"us at position {far}": f"{far_time * 1e6:.0f}",
        "ratio (goal 1.2)": f"{far_time / near_time:.2f}",
    }


def main() -> None:
    paddle.set_device("cpu")
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    dlpack.set_num_threads(1)
    print(table_of_rows([time_mixer(name) for name in MIXERS]))
    print(table_of_rows(list(flatness())))
    print(table_of_rows([window_flatness()]))


if __name__ == "__main__":
    main()
