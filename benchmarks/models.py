"""The checkpoints that the benchmarks of generation share."""

from __future__ import annotations

import math
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from fastdeploy.checkpoints import Checkpoint

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, counted the ships that passed the "
    "point, and wrote their names in a book that nobody had asked him to keep."
)
_SIZES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size",
)  # fmt: skip
# These have random weights. The last two have the shapes of Qwen3-0.6B and ERNIE-4.5-0.3B.
_RANDOM = {
    "1b": ("llama", 2048, 8192, 16, 32, 8, 64, 32_000),
    "qwen3": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151_936),
    "ernie": ("ernie4_5", 1024, 3072, 18, 16, 2, 128, 103_424),
}
MODELS = "135m", *_RANDOM


def folder_of(model: str, out: Path) -> Path:
    """SmolLM2, or a model with random bfloat16 weights, which is written under `out` once."""
    if model == "135m":
        (checkpoint := Checkpoint(SMALL)).tensors()
        return checkpoint.folder
    if not (out / model / "model.safetensors").exists():
        _write_random(out / model, *_RANDOM[model])
    return out / model


def weight_bytes(folder: Path, quantization: str | None) -> int:
    """Of the matrices that a step reads, in a model whose table is tied to its head."""
    bits = {None: (16, 16), "wint8": (8.5, 8.5), "wint4": (4.5, 8.5)}[quantization]
    shapes = Checkpoint(folder).tensors().shapes.items()
    return int(sum(math.prod(shape) * bits["embed" in name] for name, shape in shapes) / 8)


def _write_random(folder: Path, kind: str, *sizes: int) -> None:
    import torch
    import transformers

    options = dict(tie_word_embeddings=True, dtype="bfloat16", max_position_embeddings=8192)
    config = transformers.AutoConfig.for_model(
        kind, **dict(zip(_SIZES, sizes, strict=True)), **options
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
    rng, weights = np.random.default_rng(0), {}
    for name, each in parameters:
        values = (rng.random(each.shape, np.float32) - 0.5) / 16 + (each.ndim == 1)
        weights[name] = values.astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
