"""Times a model with 32 experts, of which a token takes 4: python -m benchmarks.experts."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

import torch
import transformers

from benchmarks.generation import Case, time_case
from benchmarks.harness import OURS, table_of_rows
from benchmarks.steps import Steps, our_steps, transformers_steps
from fastdeploy import LLM
from fastdeploy._binding import dlpack

EXPERTS, CHOSEN = 32, 4
SIZES = dict(hidden_size=1024, moe_intermediate_size=512, num_hidden_layers=8, vocab_size=32_000)
SIZES |= dict(num_attention_heads=16, num_key_value_heads=4, tie_word_embeddings=True)
# Decode's goal is a share of the rate of one read of the weights, and prefill's of transformers'.
CASES = Case(1, 32, 1, decode_goal=1 / 1.2), Case(1, 512, 3, prefill_goal=1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1, help="for every contender")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for the model")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(args.threads)
    dlpack.set_num_threads(args.threads)

    if not (folder := args.out / "experts").exists():
        config = transformers.Qwen3MoeConfig(
            num_experts=EXPERTS, num_experts_per_tok=CHOSEN, **SIZES
        )
        transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    used = sum(
        each.numel() * (CHOSEN / EXPERTS if ".experts." in name else 1)
        for name, each in theirs.named_parameters()
    )
    weights = torch.ones(int(used) // 2)  # as many bytes as a step's 16-bit weights
    contenders: dict[str, Steps] = {
        OURS: functools.partial(our_steps, LLM(folder, framework="numpy")),
        "transformers float32": functools.partial(transformers_steps, theirs),
    }
    print(
        table_of_rows(
            [row for case in CASES for row in time_case(case, contenders, weights.sum, 24)]
        )
    )


if __name__ == "__main__":
    main()
