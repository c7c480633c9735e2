"""How far quantized weights move SmolLM2's predictions, beside llama.cpp's formats.

python -m benchmarks.quality --llama build/llama
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from benchmarks import llama_cpp
from benchmarks.harness import table_of_rows
from benchmarks.models import SMALL, folder_of, weight_bytes
from fastdeploy.checkpoints import Checkpoint, open_model
from fastdeploy.devices import find_device, first_agreement
from fastdeploy.network import Step

# The text is the start of these pages of Python's manual.
PAGES = (
    "execmodel",
    "objects",
    "exceptions",
    "import",
    "formatstrings",
    "types",
    "calls",
    "debugger",
)
LENGTH = 512
GOAL = "at most 1.05x the divergence of Q8_0 or Q4_0, in at most 1.05x its bytes"

Logits = Callable[[list[int]], NDArray[Any]]


def our_logits(folder: Path, quantization: str | None) -> Logits:
    device = find_device("numpy")
    with (
        first_agreement("quality", 1) as agreement,
        open_model(Checkpoint(folder), device, "auto", 1, agreement, quantization) as (model, read),
    ):
        model.load(device, read)

    def logits(ids: list[int]) -> NDArray[Any]:
        count, zero = len(ids), np.zeros(1, np.int32)
        places = np.arange(count, dtype=np.int32), np.array([0, count], np.int32), zero, zero
        step = Step(device, model.new_caches(1, count), *places)
        return model.logits(model.hidden_states(np.array(ids), step))

    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, help="a folder that scripts/build_llama made")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for its files")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    folder, tokenizer = folder_of("135m", args.out), Checkpoint(SMALL).tokenizer
    texts = [tokenizer.encode(topics[page]).ids[:LENGTH] for page in PAGES]
    exact = our_logits(folder, None)
    expected = [log_softmax(exact(ids), -1) for ids in texts]

    forms = {
        name: (our_logits(folder, name), weight_bytes(folder, name)) for name in ("wint8", "wint4")
    }
    for name in ["Q8_0", "Q4_0", "Q4_K_M"] * bool(args.llama):
        path = llama_cpp.gguf_of(args.llama, folder, name, args.out / "135m")
        logits = llama_cpp.Model(args.llama, path).logits
        forms[name] = (
            functools.partial(logits, vocab_size=expected[0].shape[1]),
            path.stat().st_size,
        )

    rows = []
    for name, (logits_of, size) in forms.items():
        divergences = [
            (np.exp(p) * (p - log_softmax(logits_of(ids), -1))).sum(-1)
            for ids, p in zip(texts, expected, strict=True)
        ]
        bits, mean = 16 * size / weight_bytes(folder, None), np.concatenate(divergences).mean()
        rows.append({"": name, "Bits a weight": f"{bits:.2f}", "KL divergence": f"{mean:.5f}"})
    print(f"{sum(map(len, texts)):,} tokens. The goal is {GOAL}.\n\n{table_of_rows(rows)}")


if __name__ == "__main__":
    main()
