"""Rows of logits for benchmarks and tests.

data/gpt2_logits.npy holds GPT-2's next-token logits after each of PROMPTS, so that a machine with
no network has real rows. `python -m benchmarks.logits` writes it again.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from fastdeploy.reference._types import Array

GPT2_LOGITS = Path(__file__).parent / "data" / "gpt2_logits.npy"

# From a nearly certain next token to a wide open one.
PROMPTS = [
    "Thank you very much for your help. Thank you very",
    "The capital of France is Paris, and the capital of Italy is",
    "def add(a, b):\n    return a +",
    "She opened the door and looked at",
    "Scientists said on Tuesday that the",
    "My favourite thing to cook is",
    "It was late in the evening when a",
    "A list of random words: apple, granite,",
]


def real_rows(width: int | None = None, path: Path = GPT2_LOGITS) -> Array:
    """The float32 rows, widened if asked with seeded draws from each one's own lowest 90%."""
    rows: Array = np.load(path)
    if width is None or width <= rows.shape[1]:
        return np.ascontiguousarray(rows[:, :width])
    low = np.sort(rows)[:, : rows.shape[1] * 9 // 10]
    picks = np.random.default_rng(0).integers(low.shape[1], size=(len(rows), width - rows.shape[1]))
    return np.hstack([rows, np.take_along_axis(low, picks, axis=1)])


def flat_rows(count: int, width: int) -> Array:
    """Standard normal logits, in which most of the vocabulary is likely."""
    return np.random.default_rng(0).standard_normal((count, width), np.float32)


def main() -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name)
    with torch.inference_mode():
        rows = [model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1] for prompt in PROMPTS]
    np.save(GPT2_LOGITS, torch.stack(rows).numpy())


if __name__ == "__main__":
    main()
