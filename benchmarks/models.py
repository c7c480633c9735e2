"""The checkpoints that the benchmarks of generation share."""

from __future__ import annotations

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
MODELS = "135m", "1b"
_LARGE = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, vocab_size=32_000)
_LARGE |= dict(num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192)


def folder_of(model: str, out: Path) -> Path:
    """SmolLM2, or a Llama with random bfloat16 weights, which is written under `out` once."""
    if model == "135m":
        (checkpoint := Checkpoint(SMALL)).tensors()
        return checkpoint.folder
    if not (out / model / "model.safetensors").exists():
        _write_random(out / model)
    return out / model


def _write_random(folder: Path) -> None:
    import torch
    import transformers

    config = transformers.LlamaConfig(**_LARGE, tie_word_embeddings=True, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = transformers.LlamaForCausalLM(config).named_parameters()
    rng, weights = np.random.default_rng(0), {}
    for name, each in parameters:
        values = (rng.random(each.shape, np.float32) - 0.5) / 16 + (each.ndim == 1)
        weights[name] = values.astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
