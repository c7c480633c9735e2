"""Builds a model from a checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .._checks import check_choice
from .._tensor_files import TensorFiles
from ..devices import Device
from ..network import DTYPES, Model, ModelSpec
from ..ops.gpu import QuantizedWeight
from ._checkpoint import Checkpoint
from ._configs import read_config, saved_dtype
from ._families import FAMILIES
from ._family import Family
from ._formats import Format, Schemes, read_quantization
from ._inventory import Wanted, check_inventory
from ._options import Config
from ._packed import PackedMatrices
from ._quantizing import QUANTIZATIONS, Quantizer
from ._sources import HEAD, AnySource, embeddings_of, sources_of

_PREFIX = re.compile(r"^((transformer|model|backbone|language_model)\.)+")
# Constants that older releases of transformers saved among the weights, a vision tower, and
# layers that predict further tokens.
_SKIPPED = re.compile(
    r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.(inv_freq|cos_cached|sin_cached))$"
    r"|^(model\.)?(vision_tower|visual|multi_modal_projector|mtp(_\w+)?)\."
)
_COMPARED_AT_A_TIME = 1 << 20


def spec_of(checkpoint: Checkpoint) -> ModelSpec:
    try:
        read_quantization(checkpoint.config)  # its faults show before the weights are fetched
        return read_config(checkpoint.config)
    except (TypeError, ValueError) as error:
        raise ValueError(f"config.json of {checkpoint.name}: {error}") from None


@contextlib.contextmanager
def open_model(
    checkpoint: Checkpoint,
    device: Device,
    dtype: str,
    num_ranks: int,
    agreement: Any,
    quantization: str | None = None,
) -> Iterator[tuple[Model, Callable[[str], NDArray[Any] | QuantizedWeight]]]:
    """A model without arrays, and a function that reads this rank's share of each by its name.

    `agreement` is the `first_agreement` of the ranks, which the caller has entered.
    """
    if quantization is not None:
        check_choice("quantization", quantization, QUANTIZATIONS)
    spec, dtype = spec_of(checkpoint), _choose_dtype(dtype, checkpoint.config, device)
    checksum = zlib.crc32(repr(checkpoint.config).encode(errors="replace"))
    agreement.require_same(
        **{"the checksum of config.json": checksum}, dtype=dtype, quantization=quantization
    )
    held = dtype if device.is_gpu else "float32"
    config = dataclasses.replace(
        spec.config,
        params_dtype=held,
        cpu_bfloat16_products=held != dtype,
        fp32_residual_connection=spec.config.fp32_residual_connection and held != "float32",
        perform_initialization=False,
        tensor_model_parallel_size=num_ranks,
    )
    spec = dataclasses.replace(spec, config=config)  # a bad split shows before weights are fetched
    family, tensors = FAMILIES[checkpoint.config["model_type"]], checkpoint.tensors()
    stored = {_PREFIX.sub("", name): name for name in tensors.shapes if not _SKIPPED.search(name)}
    tied = spec.share_embeddings_and_output_weights and _merge_tied_head(stored, tensors, family)
    spec = dataclasses.replace(spec, share_embeddings_and_output_weights=tied)
    model, sources, packed = _account(checkpoint, spec, tensors, stored)
    quantized: PackedMatrices | Quantizer | None = packed
    if packed and quantization:
        _require_bits(checkpoint, packed, family, quantization)
    elif quantization:
        quantized = Quantizer(quantization, model, sources, tensors, stored)

    # It appears only on a terminal, once loading proves slow.
    with tqdm(desc="Loading", total=len(sources), delay=2, disable=None, leave=False) as bar:

        def read(name: str) -> NDArray[Any] | QuantizedWeight:
            bar.update()
            if quantized and quantized.has(name):
                return quantized.read(name)
            return sources[name].read(tensors, stored)

        yield model, read


def _choose_dtype(dtype: str, config: Config, device: Device) -> str:
    check_choice("dtype", dtype, ("auto", *DTYPES))
    has_bfloat16 = device.has_bfloat16()
    if dtype == "bfloat16" and not has_bfloat16:
        raise ValueError(
            "dtype bfloat16 needs a GPU of compute capability 8.0 or more, or a CPU with AMX or "
            "AVX-512's bfloat16 products"
        )
    if not device.is_gpu:
        if dtype == "float16":
            raise ValueError("dtype float16 needs a GPU")
        return "float32" if dtype == "auto" else dtype
    if dtype != "auto":
        return dtype
    saved = saved_dtype(config)
    # float16 would halve the memory, but a model trained in bfloat16 can overflow it.
    return saved if saved and (saved != "bfloat16" or has_bfloat16) else "float32"


def _account(
    checkpoint: Checkpoint, spec: ModelSpec, tensors: TensorFiles, stored: dict[str, str]
) -> tuple[Model, dict[str, AnySource], PackedMatrices | None]:
    """The model, and where its weights are. The tensors must be just those that it needs."""
    model, family, packed = Model(spec), FAMILIES[checkpoint.config["model_type"]], None
    sources = sources_of(model, family)
    wanted = {k: Wanted(shape) for each in sources.values() for k, shape in each.shapes.items()}
    if found := _quantization_of(checkpoint, tensors):
        packed = PackedMatrices(*found, model, family, tensors, stored)
        wanted = packed.inventory(wanted)
    check_inventory(checkpoint.name, wanted, stored, tensors)
    # We save a tied table that is quantized as a packed head and an embedding of floats.
    if packed and packed.restores_to(HEAD, table := f"{embeddings_of(family)[0]}.weight"):
        del stored[table]
        tied = _merge_tied_head(stored, tensors, family)
        spec = dataclasses.replace(spec, share_embeddings_and_output_weights=tied)
        return _account(checkpoint, spec, tensors, stored)
    return model, sources, packed


def _quantization_of(checkpoint: Checkpoint, tensors: TensorFiles) -> tuple[Format, Schemes] | None:
    if found := read_quantization(checkpoint.config):
        return found
    if not any(name.endswith(".qweight") for name in tensors.shapes):
        return None
    try:
        return read_quantization({"quantization_config": checkpoint.older_quantization_config()})
    except ValueError as error:
        raise ValueError(f"{checkpoint.name}: {error}") from None


def _require_bits(
    checkpoint: Checkpoint, packed: PackedMatrices, family: Family, quantization: str
) -> None:
    """The option is allowed where it is true of the checkpoint. Tables often have more bits."""
    tables = HEAD, *(f"{each}.weight" for each in embeddings_of(family))
    bits = {scheme.bits for name, scheme in packed.schemes.items() if name not in tables}
    if bits != {QUANTIZATIONS[quantization]}:
        raise ValueError(
            f"{checkpoint.name} is already quantized, and not as {quantization}: "
            "leave out the option quantization"
        )


def _merge_tied_head(stored: dict[str, str], tensors: TensorFiles, family: Family) -> bool:
    """A tied table may be saved under either name or both. If the two differ, it is not tied."""

    def tensors_of(module: str) -> dict[str, str]:
        start = f"{module}."
        return {k.removeprefix(start): v for k, v in stored.items() if k.startswith(start)}

    ours, theirs = embeddings_of(family)[0], HEAD.removesuffix(".weight")
    table, head = tensors_of(ours), tensors_of(theirs)
    head.pop("bias", None)
    if (table and head) and (
        table.keys() != head.keys() or not all(_are_equal(tensors, table[k], head[k]) for k in head)
    ):
        return False
    for leaf in head:
        stored[f"{ours}.{leaf}"] = stored.pop(f"{theirs}.{leaf}")
    return True


def _are_equal(tensors: TensorFiles, first: str, second: str) -> bool:
    shape = tensors.shapes[first]
    if not shape or shape != tensors.shapes[second]:
        return False
    rows, step = range(shape[0]), max(_COMPARED_AT_A_TIME // max(math.prod(shape[1:]), 1), 1)

    def read(name: str, at: int) -> NDArray[Any]:
        values = tensors.read(name, rows[at : at + step])
        return values if values.dtype.kind == "i" else values.astype(np.float32)

    return all(np.array_equal(read(first, at), read(second, at)) for at in rows[::step])
