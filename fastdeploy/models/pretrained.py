"""Builds a model from a checkpoint, and accounts for every tensor on both sides."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import zlib
from typing import TYPE_CHECKING

import numpy as np
import paddle

from .._checks import check_choice, check_int
from ..distributed.agreement import Agreement
from ..distributed.ranks import first_agreement
from ..layers.holder import Holder
from ..layers.tensor_files import TensorFiles
from ._architectures import Blueprint, Options, read_blueprint
from ._config import DTYPES, attention_head_dim, kv_heads
from ._language_model import LanguageModel
from ._mamba import mamba_stack_spec
from ._split import check_split
from ._weights import Source, runs_of

if TYPE_CHECKING:
    from .checkpoint import Checkpoint

_PREFIX = re.compile(r"^(transformer|model|backbone)\.")
# Constants that older releases of transformers saved among the weights.
_BUFFER = re.compile(
    r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.(inv_freq|cos_cached|sin_cached))$"
)
_HEAD = "lm_head.weight"


def load_pretrained(
    name: str | os.PathLike[str], *, dtype: str = "auto", tensor_parallel_size: int = 1
) -> LanguageModel:
    """Loads a GPT-2, Llama, Mamba2 or NemotronH checkpoint onto Paddle's current device.

    Args:
        name: A folder in transformers' format, or a model's name on the Hugging Face hub.
        dtype: "float32", "float16" or "bfloat16". "auto" is the checkpoint's own on a GPU, or
            float32 if the card lacks bfloat16. The CPU computes only in float32, but keeps 16-bit
            weights as they are.
        tensor_parallel_size: Split the model over the ranks of a launch of this many. Every rank
            makes this call, and reads only its own share.

    Returns:
        A `GPTModel` or a `MambaModel`.

    Raises:
        ValueError: Naming an option that is not supported, a tensor that is missing, unexpected or
            of the wrong shape, or a damaged file.
        OSError: If a file cannot be found or fetched.
    """
    # Imported here, since models built from a config need none of the extra's libraries.
    from .checkpoint import Checkpoint

    check_int("tensor_parallel_size", tensor_parallel_size, 1)
    with first_agreement("load_pretrained", tensor_parallel_size) as agreement:
        return _load(Checkpoint(name), dtype, tensor_parallel_size, agreement)


def blueprint_of(checkpoint: Checkpoint) -> Blueprint:
    try:
        blueprint = read_blueprint(Options(checkpoint.config))
        check_int("vocab_size", blueprint.vocab_size, 1)
        check_int("the longest sequence", blueprint.max_sequence_length, 1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"config.json of {checkpoint.name}: {error}") from None
    return blueprint


def load_model(checkpoint: Checkpoint, dtype: str, num_ranks: int = 1) -> LanguageModel:
    """As `load_pretrained`. If it fails on one rank, it raises on all."""
    check_int("tensor_parallel_size", num_ranks, 1)
    with first_agreement("load_pretrained", num_ranks) as agreement:
        return _load(checkpoint, dtype, num_ranks, agreement)


def _load(
    checkpoint: Checkpoint, dtype: str, num_ranks: int, agreement: Agreement
) -> LanguageModel:
    from .checkpoint import progress_bar

    blueprint = blueprint_of(checkpoint)
    dtype = _choose_dtype(dtype, Options(checkpoint.config))
    config = dataclasses.replace(
        blueprint.config,
        params_dtype=dtype,
        fp32_residual_connection=blueprint.config.fp32_residual_connection and dtype != "float32",
        perform_initialization=False,
        tensor_model_parallel_size=num_ranks,
    )
    checksum = zlib.crc32(repr(checkpoint.config).encode(errors="replace"))
    agreement.require_same(**{"the checksum of config.json": checksum, "dtype": dtype})
    kinds = {mamba_stack_spec[symbol] for symbol in blueprint.branches}
    check_split(config, kinds, blueprint.vocab_size)  # before the weights are fetched
    tensors = checkpoint.tensors()
    stored = {_PREFIX.sub("", name): name for name in tensors.shapes if not _BUFFER.search(name)}
    tied = blueprint.tied and _merge_tied_head(stored, tensors, blueprint)
    model = blueprint.build(
        config,
        vocab_size=blueprint.vocab_size,
        max_sequence_length=blueprint.max_sequence_length,
        share_embeddings_and_output_weights=tied,
    )

    plan = [
        _source_of(module, layer, leaf, blueprint)
        for module, layer in model.named_sublayers()
        if isinstance(layer, Holder)
        for leaf in layer.layouts
    ]
    wanted = {name: shape for source in plan for name, shape in source.shapes.items()}
    _check_inventory(checkpoint.name, wanted, stored, tensors)
    plan = [dataclasses.replace(s, shapes={stored[n]: s.shapes[n] for n in s.shapes}) for s in plan]
    for source in plan:
        source.prepare(tensors)
    with progress_bar(sum(map(math.prod, wanted.values())) // num_ranks) as bar:
        for source in plan:
            source.copy(tensors, bar.update)
    return model


def _choose_dtype(dtype: str, options: Options) -> str:
    check_choice("dtype", dtype, ("auto", *DTYPES))
    if paddle.get_device() == "cpu":
        if dtype not in ("auto", "float32"):
            raise ValueError(f"dtype {dtype} needs a GPU: on the CPU models compute in float32")
        return "float32"
    has_bfloat16 = paddle.device.cuda.get_device_capability()[0] >= 8
    if dtype == "bfloat16" and not has_bfloat16:
        raise ValueError("dtype bfloat16 needs a GPU of compute capability 8.0 or more")
    if dtype != "auto":
        return dtype
    saved = options.get("dtype", options.get("torch_dtype"))
    # float16 would halve the memory, but a model trained in bfloat16 can overflow it.
    return saved if saved in DTYPES and (saved != "bfloat16" or has_bfloat16) else "float32"


def _merge_tied_head(stored: dict[str, str], tensors: TensorFiles, blueprint: Blueprint) -> bool:
    """A tied table may be saved under either name or both. If the two differ, it is not tied."""
    table = f"{blueprint.modules['embedding.word_embeddings']}.weight"
    if _HEAD in stored:
        if table in stored and not _are_equal(tensors, stored[table], stored[_HEAD]):
            return False
        stored[table] = stored.pop(_HEAD)
    return True


def _are_equal(tensors: TensorFiles, first: str, second: str) -> bool:
    shape = tensors.shapes[first]
    if len(shape) != 2 or shape != tensors.shapes[second]:
        return False
    return all(
        np.array_equal(
            tensors.read(first, run).astype(np.float32),
            tensors.read(second, run).astype(np.float32),
        )
        for run in runs_of(range(shape[0]), shape[1])
    )


def _source_of(module: str, holder: Holder, leaf: str, blueprint: Blueprint) -> Source:
    name, shape = f"{module}.{leaf}", list(holder.layouts[leaf][0])
    if name == "output_layer.weight":
        return Source(holder, leaf, {_HEAD: shape}, False)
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
    return Source(holder, leaf, shapes, is_transposed)


def _check_inventory(
    checkpoint: str, wanted: dict[str, list[int]], stored: dict[str, str], tensors: TensorFiles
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
