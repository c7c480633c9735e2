"""Our logits processor and our gated delta rule, each beside transformers' own."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from benchmarks import gpu_cases
from benchmarks.cpu_cases import Inputs
from benchmarks.harness import OURS, Cases, Run, Trial
from fastdeploy.integrations.transformers import Sampler

MODEL, NEW_TOKENS = "distilbert/distilgpt2", 16


def in_generate(inputs: Inputs) -> Cases:
    """Whole calls of `generate`. The floor is greedy decoding, with no processor."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def trial(batch: int, **options: Any) -> Trial:
        ids = torch.randint(1000, (batch, 8), generator=torch.Generator().manual_seed(0))
        always = dict(max_new_tokens=NEW_TOKENS, eos_token_id=None, pad_token_id=0)

        def generate(**more: Any) -> Run:
            return lambda _: model.generate(ids, attention_mask=ids >= 0, **always, **more)

        options |= dict(temperature=0.8, top_p=0.9, repetition_penalty=1.1)
        contenders = {
            OURS: generate(do_sample=False, logits_processor=[Sampler(**options)]),
            "stock processors": generate(do_sample=True, **options),
        }
        is_whole = lambda _, out: out.shape == (batch, 8 + NEW_TOKENS)  # noqa: E731
        return Trial(contenders, is_whole, generate(do_sample=False))

    for batch in 1, 16:
        yield f"k = 50, p = 0.9, B = {batch}", [trial(batch, top_k=50)]
        yield f"p = 0.9, B = {batch}", [trial(batch, top_k=0)]


def delta_rule(inputs: Inputs) -> Cases:
    for name, batch, length in ("B = 1", 1, 1), ("B = 16", 16, 1), ("512 tokens", 1, 512):
        yield (
            f"gated_delta_rule, {name}",
            gpu_cases.delta_rule("cpu", batch, length, 32, torch.float32),
        )
