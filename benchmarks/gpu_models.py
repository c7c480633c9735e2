"""Whole Llamas with random weights on a GPU: python -m benchmarks.gpu_models.

It needs only PyTorch, and no download. transformers is timed too where it is installed.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from benchmarks.gpu import parse_arguments
from benchmarks.harness import OURS, Row, seconds, table_of_rows
from benchmarks.steps import Steps, our_steps, transformers_steps
from fastdeploy import LLM, SamplingParams
from fastdeploy.devices import find_device
from fastdeploy.network import Model, ModelSpec, TransformerConfig

Weights = dict[str, torch.Tensor]  # as our state dicts have them, in bfloat16


class Llama(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocab: int
    is_tied: bool
    goal: float  # at B = 1 on an H100, as a part of the rate of one read of the weights


class Plan(NamedTuple):
    models: dict[str, Llama]
    batches: list[int]
    prompt: int
    steps: int


FULL = Plan(
    {
        "1B": Llama(16, 2048, 32, 8, 8192, 128_256, True, 0.6),
        "8B": Llama(32, 4096, 32, 8, 14_336, 128_256, False, 0.8),
    },
    batches=[1, 16, 64],
    prompt=4096,
    steps=48,
)
SMALL = Plan({"tiny": Llama(2, 64, 4, 2, 96, 300, False, 0.6)}, [1, 3], prompt=80, steps=4)
_ROTARY_BASE, _CONTEXT = 500_000.0, 8192


def build(llama: Llama, device: str, **limits: Any) -> tuple[LLM, Weights]:
    config = TransformerConfig(
        *llama[:3],
        num_query_groups=llama.kv_heads,
        ffn_hidden_size=llama.mlp,
        normalization="RMSNorm",
        activation_func="silu",
        gated_linear_unit=True,
        add_bias_linear=False,
        params_dtype="float32" if device == "cpu" else "bfloat16",
    )
    spec = ModelSpec(config, llama.vocab, _CONTEXT, None, llama.is_tied, "rope", _ROTARY_BASE)
    model, weights = Model(spec), {}
    torch.manual_seed(0)
    for name, _, _, weight in model.named_weights():
        # Each product keeps the size of its inputs, so that every layer shows in the logits.
        inputs = 100 if weight.output_axis is None else weight.shape[1 - weight.output_axis]
        values = torch.randn(weight.shape, device=device) / inputs**0.5
        weights[name] = (values + (weight.output_axis is None)).bfloat16()

    def read(name: str) -> Any:
        # Turned on the device, since the host would take minutes over it.
        turn = torch.t if name.endswith("_proj.weight") else torch.clone
        array = turn(weights[name]).contiguous().view(torch.int16).cpu().numpy()
        return (array.T if turn is torch.t else array).view(ml_dtypes.bfloat16)

    model.load(find_device("torch", device), read)
    return LLM(model, **limits), weights


def expected_logprobs(llama: Llama, weights: Weights, ids: list[int], dtype: Any) -> torch.Tensor:
    """Of each id after the first, by PyTorch alone."""
    size, table = llama.hidden // llama.heads, weights["embedding.word_embeddings.weight"]
    given, count = torch.tensor(ids, device=table.device), len(ids)
    pairs = torch.arange(0, size, 2, device=table.device) / size
    angles = torch.outer(torch.arange(count, device=table.device), _ROTARY_BASE**-pairs)

    def weight(name: str) -> torch.Tensor:
        return weights[f"{name}.weight"].to(dtype)

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.rms_norm(x, [llama.hidden], weight(name), 1e-5)

    def turned(heads: torch.Tensor) -> torch.Tensor:
        pair = torch.complex(*heads.float().chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([pair.real, pair.imag], -1).to(dtype)

    x = table[given].to(dtype)
    for layer in (f"decoder.layers.{number}" for number in range(llama.layers)):
        qkv = norm(x, f"{layer}.self_attention.input_norm") @ weight(
            f"{layer}.self_attention.qkv_proj"
        )
        q, k, v = (
            qkv.view(count, -1, size).transpose(0, 1).split([llama.heads, *[llama.kv_heads] * 2])
        )
        k, v = (each.repeat_interleave(llama.heads // llama.kv_heads, 0) for each in (turned(k), v))
        mixed = functional.scaled_dot_product_attention(turned(q), k, v, is_causal=True)
        x = x + mixed.transpose(0, 1).flatten(1) @ weight(f"{layer}.self_attention.out_proj")
        gate, up = (norm(x, f"{layer}.mlp.input_norm") @ weight(f"{layer}.mlp.up_proj")).chunk(
            2, -1
        )
        x = x + (functional.silu(gate) * up) @ weight(f"{layer}.mlp.down_proj")
    head = weight("embedding.word_embeddings" if llama.is_tied else "output_layer")
    logits = (norm(x, "decoder.final_norm") @ head.T).float()
    return logits[:-1].log_softmax(-1).gather(1, given[1:, None])[:, 0].cpu()


def check_logits(llm: LLM, llama: Llama, weights: Weights) -> Row:
    """Over a prompt and then graphs, we may err at most twice as much as PyTorch in bfloat16."""
    prompt = np.random.default_rng(0).integers(0, llama.vocab, 80).tolist()
    params = SamplingParams(seed=0, max_tokens=16, logprobs=0, prompt_logprobs=0)
    (result,) = llm.generate(prompt, params)
    scores = [*(result.prompt_logprobs or ()), *(result.outputs.logprobs or ())]
    ours = torch.tensor([score.logprob for score in scores if score])
    ids = prompt + result.outputs.token_ids
    exact, rounded = (
        expected_logprobs(llama, weights, ids, t) for t in (torch.float32, torch.bfloat16)
    )
    error, allowed = ((each - exact).abs().max().item() for each in (ours, rounded))
    if not error <= 2 * allowed:
        raise AssertionError(f"log-probabilities are off by {error}, and PyTorch's by {allowed}")
    return {
        "Work": "Largest error of a log-probability",
        OURS: f"{error:.2g}",
        "PyTorch": f"{allowed:.2g}",
    }


def their_steps(llama: Llama, device: str) -> Steps:
    """With weights of its own, which do not change its time."""
    import transformers

    names = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads"
    sizes = dict(zip([*names.split(), "intermediate_size", "vocab_size"], llama, strict=False))
    config = transformers.LlamaConfig(
        **sizes, tie_word_embeddings=llama.is_tied, max_position_embeddings=_CONTEXT
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return functools.partial(transformers_steps, model.eval())


def seconds_for_a_read(weights: Weights, device: str) -> float:
    """Of what a step reads: all but a table that is only looked up in."""
    unread = "embedding.word_embeddings.weight" if "output_layer.weight" in weights else ""
    words = sum(each.numel() for name, each in weights.items() if name != unread) // 2
    memory = torch.ones(words, dtype=torch.float32, device=device)
    return min(seconds(lambda: memory.sum().item()) for _ in range(6))


def measure(llama: Llama, plan: Plan, device: str) -> Iterator[Row]:
    limits = {"max_num_seqs": max(plan.batches), "max_num_batched_tokens": plan.prompt}
    llm, weights = build(llama, device, num_cache_tokens=32_768, **limits)
    yield check_logits(llm, llama, weights)
    read = seconds_for_a_read(weights, device)
    del weights
    contenders: dict[str, Steps] = {OURS: functools.partial(our_steps, llm)}
    if importlib.util.find_spec("transformers"):
        contenders["transformers"] = their_steps(llama, device)

    def times(start: Steps, batch: int, length: int, count: int) -> list[float]:
        steps = start(np.random.randint(0, llama.vocab, (batch, length)).tolist())
        return [seconds(steps.__next__) for _ in range(1 + count)][1:]

    def rates(tokens: int, time_of: Callable[[Steps], float]) -> dict[str, float]:
        return {name: tokens / time_of(start) for name, start in contenders.items()}

    for batch in plan.batches:
        found = rates(batch, lambda s, b=batch: median(times(s, b, 16, 2 + plan.steps)[2:]))  # type: ignore[misc]
        row = {"Work": f"Tokens a second, B = {batch}"} | {n: f"{r:,.0f}" for n, r in found.items()}
        row |= {
            "one read": f"{batch / read:,.0f}",
            "ours over it": f"{found[OURS] * read / batch:.0%}",
        }
        yield row | ({"goal": f"{llama.goal:.0%}"} if batch == 1 else {})
    found = rates(plan.prompt, lambda s: min(times(s, 1, plan.prompt, 1)[0] for _ in range(3)))
    title = f"Tokens a second, a prompt of {plan.prompt:,}"
    yield {"Work": title} | {name: f"{rate:,.0f}" for name, rate in found.items()}

    # Steps of up to 64 rows are the same either way.
    for length in plan.prompt // 8, plan.prompt:
        both = []
        for is_invariant in False, True:
            llm.batch_invariant = is_invariant
            both.append(length / min(times(contenders[OURS], 1, length, 1)[0] for _ in range(3)))
        yield {
            "Work": f"Tokens a second, a prompt of {length:,}, with batch_invariant",
            OURS: f"{both[1]:,.0f}",
            "over the default": f"{both[1] / both[0]:.0%}",
        }


def report(args: argparse.Namespace) -> bool:
    """models.md is up to date after each row."""
    plan, saved, is_good = SMALL if args.rehearse else FULL, args.out / "models.json", True
    done = json.loads(saved.read_bytes()) if args.resume and saved.exists() else {}
    for name in [name for name in plan.models if name not in done]:
        rows = []
        try:
            for row in measure(plan.models[name], plan, args.device):
                print(name, row, flush=True)
                rows.append({"Model": name} | row)
                table = table_of_rows([*itertools.chain(*done.values()), *rows])
                (args.out / "models.md").write_text(f"## Models: {args.title}\n\n{table}", "utf-8")
            done[name] = rows
            saved.write_text(json.dumps(done), "utf-8")
        except Exception:  # a card's time is short, and the other model may still work
            traceback.print_exc()
            is_good = False
    print(f"{len(done)} of {len(plan.models)} models checked and timed")
    return is_good


def main() -> None:
    with torch.no_grad():
        if not report(parse_arguments(__doc__)):
            sys.exit(1)


if __name__ == "__main__":
    main()
