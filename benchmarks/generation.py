"""Checks and times generation on the CPU beside transformers: python -m benchmarks.generation."""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest import mock

import numpy as np
import paddle
import torch
import transformers

from fastdeploy import LLM, SamplingParams
from fastdeploy._binding import dlpack
from fastdeploy.models import load_pretrained
from fastdeploy.models._step import Step

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
BATCHES = [1, 16]
PROMPT_TOKENS = 32
PREFILL_TOKENS = 2048
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, counted the ships that passed the "
    "point, and wrote their names in a book that nobody had asked him to keep. One night in "
    "November a ship went by that he had seen sink twenty years before, and he put down his pen."
)
# Heads have 64 channels and a state of 128.
MIXERS = {
    "MambaModel's defaults at 256": {"hidden_size": 256, "num_heads": 8, "n_groups": 8},
    "Mamba-2 130M": {"hidden_size": 768, "num_heads": 24, "n_groups": 1},
}

Row = dict[str, str]


def seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def median_seconds(*works: Callable[[], object], rounds: int) -> list[float]:
    """The contenders take turns, to share any noise."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [median(column) for column in zip(*times, strict=True)]


def transformers_greedy(model: Any, prompts: list[list[int]]) -> Iterator[list[int]]:
    """Its cheapest loop: a cached forward pass and an argmax, with none of generate's extras."""
    ids, cache = torch.tensor(prompts), None
    while True:
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.cache
        yield ids.ravel().tolist()


def matrix_products(model: Any, batch: int) -> Callable[[], None]:
    """Those of one decode step, and nothing else."""
    weights = [value for name, value in model.named_parameters() if name.endswith("_proj.weight")]
    operands = [(paddle.ones([batch, weight.shape[0]]), weight) for weight in weights]
    head, hidden = model._head_weight(), paddle.ones([batch, model.config.hidden_size])

    def multiply() -> None:
        for x, weight in operands:
            paddle.matmul(x, weight)
        paddle.matmul(hidden, head, transpose_y=True)

    return multiply


def time_decode(llm: LLM, theirs: Any, prompts: list[list[int]], steps: int) -> Row:
    batch, model = len(prompts), llm.model
    their_steps = transformers_greedy(theirs, prompts)
    greedy = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4, ignore_eos=True))
    for tokens in zip(*(result.outputs.token_ids for result in greedy), strict=True):
        if list(tokens) != next(their_steps):
            raise AssertionError("the greedy tokens differ from transformers'")

    in_model: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = perf_counter()
            result = function(*arguments)
            in_model.append(perf_counter() - start)
            return result

        return run

    params = SamplingParams(
        temperature=0.8, top_k=50, top_p=0.9, seed=0, max_tokens=steps + 4, ignore_eos=True
    )
    news, multiply = llm.stream(prompts, params), matrix_products(model, batch)

    def our_step() -> None:
        in_model.clear()
        for _ in prompts:
            next(news)

    samples = []
    with (
        mock.patch.object(model.decoder, "forward", timed(model.decoder.forward)),
        mock.patch.object(model, "_head", timed(model._head)),
    ):
        for _ in range(4):  # the prefill, and up to where transformers stands
            our_step()
        for _ in range(steps):
            their_step, products, step = map(seconds, [their_steps.__next__, multiply, our_step])
            samples.append((step, products, step / products, 1 - sum(in_model) / step, their_step))
    step, products, ratio, token_path, their_step = map(median, zip(*samples, strict=True))
    return {
        "batch": str(batch),
        "step, ms": f"{step * 1e3:.1f}",
        "its matmuls, ms": f"{products * 1e3:.1f}",
        "step / matmuls (goal 1.25)": f"{ratio:.2f}",
        "token path (goal 2%)": f"{token_path:.1%}",
        "tokens/s": f"{batch / step:.1f}",
        "transformers' tokens/s": f"{batch / their_step:.1f}",
    }


def decode(steps: int) -> Iterator[Row]:
    """The token path is all of a step outside the layers and the head, text decoding included."""
    for name in MODELS:
        llm = LLM(name, max_num_seqs=max(BATCHES), max_num_batched_tokens=PREFILL_TOKENS)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = llm.tokenizer.encode(TEXT).ids
        for batch in BATCHES:
            prompts = [ids[start : start + PROMPT_TOKENS] for start in range(batch)]
            yield {"model": name} | time_decode(llm, theirs, prompts, steps)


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
    return Step(paddle.arange(past, past + new), cu_seqlens, slots, past_lens, caches)


def time_mixer(name: str) -> Row:
    """A whole block on both sides: norms, projections, convolution, scan and residual."""
    ours, theirs = one_mamba_layer(name)
    x = np.random.default_rng(0).standard_normal(
        (PREFILL_TOKENS, ours.config.hidden_size), np.float32
    )
    step = one_sequence(PREFILL_TOKENS, 0, ours.decoder.new_caches(1, PREFILL_TOKENS))
    our_x, their_x = paddle.to_tensor(x), torch.tensor(x[None])
    runs: tuple[Callable[[], Any], ...] = (
        lambda: ours.decoder(our_x.clone(), None, step),
        lambda: theirs.backbone.norm_f(theirs.backbone.layers[0](their_x))[0],
    )
    actual, expected = (run().numpy() for run in runs)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * abs(expected).max())
    projections = [
        (paddle.ones([PREFILL_TOKENS, weight.shape[0]]), weight)
        for key, weight in ours.named_parameters()
        if key.endswith("_proj.weight")
    ]
    our_time, their_time, products = median_seconds(
        *runs, lambda: [paddle.matmul(*pair) for pair in projections], rounds=5
    )
    return {
        "mixer": name,
        "tokens": str(PREFILL_TOKENS),
        "ours, ms": f"{our_time * 1e3:.0f}",
        "its matmuls, ms": f"{products * 1e3:.0f}",
        "transformers, ms": f"{their_time * 1e3:.0f}",
        "speed-up (goal 3)": f"{their_time / our_time:.1f}",
    }


def mixer(steps: int) -> Iterator[Row]:
    return map(time_mixer, MIXERS)


def flatness(steps: int) -> Iterator[Row]:
    """A Mamba step must not slow with position, nor an attention step with unused cache."""

    def decode_step(model: Any, past: int, capacity: int) -> Callable[[], object]:
        caches, width = model.decoder.new_caches(1, capacity), model.config.hidden_size
        for start in range(0, past, PREFILL_TOKENS):
            new = min(past - start, PREFILL_TOKENS)
            model.decoder(paddle.randn([new, width]), None, one_sequence(new, start, caches))
        hidden, step = paddle.randn([1, width]), one_sequence(1, past, caches)
        return lambda: model.decoder(hidden.clone(), None, step)

    for name, model, cases in [
        ("one Mamba layer", one_mamba_layer("Mamba-2 130M")[0], [(16, 17), (8192, 8193)]),
        (f"layers of {MODELS[1]}", load_pretrained(MODELS[1]), [(16, 17), (16, 8192)]),
    ]:
        times = median_seconds(*(decode_step(model, *case) for case in cases), rounds=4 * steps)
        for (past, capacity), time in zip(cases, times, strict=True):
            sizes = {"position": str(past), "room for": str(capacity)}
            yield {"model": name, **sizes, "step, ms": f"{time * 1e3:.2f}"}


SECTIONS = {"decode": decode, "mixer": mixer, "flatness": flatness}


def table(rows: list[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--threads", type=int, default=1, help="for Paddle, PyTorch and the ops")
    parser.add_argument("--steps", type=int, default=24, help="decode steps to time")
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="for generation.md"
    )
    args = parser.parse_args()
    paddle.set_device("cpu")
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    logging.getLogger().setLevel(logging.WARNING)
    paddle.base.core.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)
    dlpack.set_num_threads(args.threads)
    args.out.mkdir(parents=True, exist_ok=True)

    report = (
        f"Medians. Threads: {args.threads}. Kernels: {dlpack.active_isa()}. "
        f"MKL_DEBUG_CPU_TYPE: {os.environ.get('MKL_DEBUG_CPU_TYPE', 'unset')}.\n"
    )
    for name in args.only:
        section = f"\n## {name}\n\n{table(list(SECTIONS[name](args.steps)))}"
        print(section, flush=True)
        report += section
    (args.out / "generation.md").write_text(report, encoding="utf-8")
    print(f"Written to {args.out}")


if __name__ == "__main__":
    main()
