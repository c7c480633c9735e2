"""Writes a model as a checkpoint that transformers loads too."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from ..network import (
    BRANCHES,
    MLP,
    GatedDeltaNet,
    MambaMixer,
    Model,
    ModelSpec,
    SelfAttention,
    narrowest_dtype,
)
from ._checkpoint import CONFIG, TOKENIZER, WEIGHTS, Checkpoint
from ._compressing import Compressed
from ._configs import read_config, saved_dtype, write_config
from ._families import FAMILIES
from ._formats import QUANTIZATION_KEYS
from ._sources import full_name_of, sources_of

# These change how a model was made or how exactly it sums, and not what it computes.
_INCIDENTAL = {"config", "layer_number", "weights", "fp32_residual", "fp32_router"}
_OUTDATED = {"torch_dtype", "transformers_weights", "auto_map", *QUANTIZATION_KEYS}


def save(
    model: Model,
    folder: str | os.PathLike[str],
    original: Checkpoint | None,
    text: Checkpoint | None,
) -> None:
    """No file is replaced until all have been written.

    Args:
        original: Where the model came from. Its config is kept if it still describes the model.
        text: Where the tokenizer came from.
    """
    if model.ranks.size > 1:
        raise ValueError("a model that is split over ranks cannot be saved as a checkpoint")
    config, described = _config_of(model, original)
    family, arrays = FAMILIES[config["model_type"]], model.arrays()
    tensors: dict[str, NDArray[Any]] = {}
    saved = (original and saved_dtype(original.config)) or "float32"
    compressed = Compressed(model, described, family, saved)
    for name, source in sources_of(described, family).items():
        if name in compressed.names:
            continue
        if (array := arrays[name]()).shape != source.weight.shape:
            raise ValueError(f"{name} must have shape {source.weight.shape}, got {array.shape}")
        tensors |= {full_name_of(k, family): part for k, part in source.split(array).items()}
    dtypes = {narrowest_dtype(each).name for each in tensors.values() if each.ndim > 1}
    if compressed.names:  # it may have no matrix of floats to go by
        dtypes.add(saved)
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    if any((each.astype(dtype) != each).any() for each in tensors.values() if each.ndim == 1):
        dtype = "float32"
    config = {k: v for k, v in config.items() if k not in _OUTDATED} | compressed.config
    for name in "bos_token_id", "eos_token_id", "pad_token_id":
        config.setdefault(name, text and text.config.get(name))

    target = Path(folder).expanduser()
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target) as temporary:
        draft = Path(temporary)
        tensors = {name: each.astype(dtype, copy=False) for name, each in tensors.items()}
        safetensors.numpy.save_file(tensors | compressed.tensors, draft / WEIGHTS, {"format": "pt"})
        (draft / CONFIG).write_text(json.dumps(config | {"dtype": dtype}, indent=2) + "\n", "utf-8")
        (draft / WEIGHTS).chmod((draft / CONFIG).stat().st_mode)  # safetensors keeps it private
        if text:
            _copy_tokenizer(text, draft)
        for path in [each.relative_to(draft) for each in draft.rglob("*") if each.is_file()]:
            (target / path).parent.mkdir(exist_ok=True)
            (draft / path).replace(target / path)


def _copy_tokenizer(text: Checkpoint, folder: Path) -> None:
    if text.tokenizer:
        text.tokenizer.save(str(folder / TOKENIZER))
    for path in text.text_files():
        copy = folder / path.relative_to(text.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def _config_of(model: Model, original: Checkpoint | None) -> tuple[dict[str, Any], Model]:
    """A config that gives this very model when it is read back, and that model's description."""
    wanted, nearest = _outline(model), None
    spec = _present_spec(model)
    candidates = [write_config(spec, model_type) for model_type in FAMILIES]
    if original:  # whether its head is tied was settled by its tensors
        tied = original.config | {"tie_word_embeddings": spec.share_embeddings_and_output_weights}
        candidates = [original.config, tied, *candidates]
    for config in candidates:
        try:
            described = Model(read_config(config))
        except ValueError:
            continue
        if not (differences := _differences(_outline(described), wanted)):
            return config, described
        nearest = min(nearest or differences, differences, key=len)
    raise ValueError(
        f"none of the checkpoint types {', '.join(FAMILIES)} can describe this model. "
        f"The nearest differs in {', '.join((nearest or ['all'])[:3])}"
    )


def _present_spec(model: Model) -> ModelSpec:
    """Layers may have been dropped or moved since the model was built."""

    def layers_with(kind: type) -> tuple[int, ...]:
        return tuple(number - 1 for number, part in model.branches() if isinstance(part, kind))

    symbols = {kind: symbol for symbol, kind in BRANCHES.items()}
    pattern = model.spec.hybrid_pattern and "".join(symbols[type(b)] for _, b in model.branches())
    attention = [(n - 1, part) for n, part in model.branches() if isinstance(part, SelfAttention)]
    config = dataclasses.replace(
        model.config,
        num_layers=len(model.decoder.layers),
        full_attention_layers=tuple(index for index, part in attention if not part.window),
        dense_layers=layers_with(MLP),
        mamba_layers=() if pattern else layers_with(MambaMixer),
        linear_attention_layers=layers_with(GatedDeltaNet),
        layers_without_rope=tuple(index for index, part in attention if not part.rotary_kind),
    )
    return dataclasses.replace(model.spec, config=config, hybrid_pattern=pattern)


def _outline(model: Model) -> dict[str, Any]:
    """Every part's settings, and which weights there are."""
    outline: dict[str, Any] = {name: True for name, *_ in model.named_weights()}
    outline["logit_scaling"] = model.logit_scaling
    for path, part in model.named_sublayers():
        outline |= {f"{path}.{k}": v for k, v in part.settings().items() if k not in _INCIDENTAL}
    return outline


def _differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [name for name in first | second if first.get(name) != second.get(name)]
