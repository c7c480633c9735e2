"""Builds a model from a checkpoint, and accounts for every tensor on both sides."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import paddle

from .._binding import Tensor
from .._checks import check_choice, check_int
from ._architectures import Blueprint, Options, read_blueprint
from ._config import DTYPES, attention_head_dim, kv_heads
from ._language_model import LanguageModel

if TYPE_CHECKING:
    from ._checkpoint import Checkpoint, Tensors

_PREFIX = re.compile(r"^(transformer|model|backbone)\.")
# Constants that older releases of transformers saved among the weights.
_BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")
_HEAD = "lm_head.weight"


def load_pretrained(name: str | os.PathLike[str], *, dtype: str = "auto") -> LanguageModel:
    """Loads a GPT-2, Llama, Mamba2 or NemotronH checkpoint onto Paddle's current device.

    Args:
        name: A folder in transformers' format, or a model's name on the Hugging Face hub.
        dtype: "float32", "float16" or "bfloat16". "auto" is float32 on the CPU, where no other
            works, and the checkpoint's own on a GPU, or float32 if the card lacks bfloat16.

    Returns:
        A `GPTModel` or a `MambaModel`.

    Raises:
        ValueError: Naming an option that is not supported, a tensor that is missing, unexpected or
            of the wrong shape, or a damaged file.
        OSError: If a file cannot be found or fetched.
    """
    # Imported here, since models built from a config need none of the extra's libraries.
    from ._checkpoint import Checkpoint

    return load_model(Checkpoint(name), dtype)


def blueprint_of(checkpoint: Checkpoint) -> Blueprint:
    try:
        options = Options(checkpoint.config)
        blueprint = read_blueprint(options)
        check_int("vocab_size", options["vocab_size"], 1)
        check_int("the longest sequence", blueprint.max_sequence_length, 1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"config.json of {checkpoint.name}: {error}") from None
    return blueprint


def load_model(checkpoint: Checkpoint, dtype: str) -> LanguageModel:
    blueprint = blueprint_of(checkpoint)
    dtype = _choose_dtype(dtype, Options(checkpoint.config))
    tensors = checkpoint.tensors()
    stored = {_PREFIX.sub("", name): name for name in tensors.shapes if not _BUFFER.search(name)}
    tied = blueprint.tied and _merge_tied_head(stored, tensors, blueprint)
    config = dataclasses.replace(
        blueprint.config,
        params_dtype=dtype,
        fp32_residual_connection=blueprint.config.fp32_residual_connection and dtype != "float32",
        perform_initialization=False,
    )
    model = blueprint.build(
        config,
        vocab_size=checkpoint.config["vocab_size"],
        max_sequence_length=blueprint.max_sequence_length,
        share_embeddings_and_output_weights=tied,
    )

    plan = [_source_of(name, value, blueprint) for name, value in model.named_parameters()]
    wanted = {name: shape for source in plan for name, shape in source.shapes.items()}
    _check_inventory(checkpoint.name, wanted, stored, tensors)
    with tensors.progress_bar() as bar:
        for parameter, shapes, is_transposed in plan:
            parts = [tensors.read(stored[name]) for name in shapes]
            joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
            value = paddle.to_tensor(joined)
            value = value.t().contiguous() if is_transposed else value.reshape(parameter.shape)
            parameter.set_value(value.astype(parameter.dtype))
            bar.update(joined.size)
    return model


def _choose_dtype(dtype: str, options: Options) -> str:
    check_choice("dtype", dtype, ("auto", *DTYPES))
    if paddle.get_device() == "cpu":
        if dtype not in ("auto", "float32"):
            raise ValueError(f"dtype {dtype} needs a GPU: on the CPU Paddle multiplies in float32")
        return "float32"
    has_bfloat16 = paddle.device.cuda.get_device_capability()[0] >= 8
    if dtype == "bfloat16" and not has_bfloat16:
        raise ValueError("dtype bfloat16 needs a GPU of compute capability 8.0 or more")
    if dtype != "auto":
        return dtype
    saved = options.get("dtype", options.get("torch_dtype"))
    # float16 would halve the memory, but a model trained in bfloat16 can overflow it.
    return saved if saved in DTYPES and (saved != "bfloat16" or has_bfloat16) else "float32"


def _merge_tied_head(stored: dict[str, str], tensors: Tensors, blueprint: Blueprint) -> bool:
    """A tied table may be saved under either name or both. If the two differ, it is not tied."""
    table = f"{blueprint.modules['embedding.word_embeddings']}.weight"
    if _HEAD in stored:
        head = tensors.read(stored[_HEAD])
        if table in stored and not np.array_equal(tensors.read(stored[table]), head):
            return False
        stored[table] = stored.pop(_HEAD)
    return True


class _Source(NamedTuple):
    parameter: Tensor
    shapes: dict[str, list[int]]  # of the stored tensors, which are joined along their first axis
    is_transposed: bool


def _source_of(name: str, parameter: Tensor, blueprint: Blueprint) -> _Source:
    shape = list(parameter.shape)
    if name == "output_layer.weight":
        return _Source(parameter, {_HEAD: shape}, False)
    module, _, leaf = name.rpartition(".")
    theirs = blueprint.modules[re.sub(r"\.\d+\.", ".{}.", module)]
    layer = re.findall(r"\.(\d+)\.", module)
    modules = [theirs] if isinstance(theirs, str) else theirs
    names = [f"{module.format(*layer)}.{leaf}" for module in modules]

    is_transposed = name.endswith("_proj.weight") and not blueprint.stores_in_by_out
    if is_transposed:
        shape.reverse()
    if name.endswith("conv1d.weight"):
        shape.insert(1, 1)
    rows = [shape[0] // len(names)] * len(names)
    if len(names) == 3:  # queries, keys and values
        kv_rows = kv_heads(blueprint.config) * attention_head_dim(blueprint.config)
        rows = [shape[0] - 2 * kv_rows, kv_rows, kv_rows]
    shapes = {name: [count, *shape[1:]] for name, count in zip(names, rows, strict=True)}
    return _Source(parameter, shapes, is_transposed)


def _check_inventory(
    checkpoint: str, wanted: dict[str, list[int]], stored: dict[str, str], tensors: Tensors
) -> None:
    def listed(names: list[str]) -> str:
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

    if missing := [name for name in wanted if name not in stored]:
        raise ValueError(f"{checkpoint} lacks the tensors {listed(missing)}")
    if unused := [full_name for name, full_name in stored.items() if name not in wanted]:
        raise ValueError(
            f"{checkpoint} has tensors that its config has no use for: {listed(unused)}"
        )
    for name, shape in wanted.items():
        if (found := tensors.shapes[stored[name]]) != shape:
            raise ValueError(
                f"{stored[name]} in {checkpoint} must have shape {shape} by its config, got {found}"
            )
