"""Builds a model from a checkpoint, and accounts for every tensor on both sides."""

from __future__ import annotations

import contextlib
import dataclasses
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
from ._configs import read_config
from ._families import FAMILIES
from ._family import Family
from ._options import Config, given
from ._quantizing import QUANTIZATIONS, Quantizer
from ._sources import HEAD, sources_of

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
    config = dataclasses.replace(
        spec.config,
        params_dtype=dtype,
        fp32_residual_connection=spec.config.fp32_residual_connection and dtype != "float32",
        perform_initialization=False,
        tensor_model_parallel_size=num_ranks,
    )
    spec = dataclasses.replace(spec, config=config)  # a bad split shows before weights are fetched
    family, tensors = FAMILIES[checkpoint.config["model_type"]], checkpoint.tensors()
    stored = {_PREFIX.sub("", name): name for name in tensors.shapes if not _SKIPPED.search(name)}
    tied = spec.share_embeddings_and_output_weights and _merge_tied_head(stored, tensors, family)
    model = Model(dataclasses.replace(spec, share_embeddings_and_output_weights=tied))
    sources = sources_of(model, family)
    wanted = {name: shape for source in sources.values() for name, shape in source.shapes.items()}
    _check_inventory(checkpoint.name, wanted, stored, tensors)
    quantizer = Quantizer(model, quantization, tensors, stored) if quantization else None

    # It appears only on a terminal, once loading proves slow.
    with tqdm(desc="Loading", total=len(sources), delay=2, disable=None, leave=False) as bar:

        def read(name: str) -> NDArray[Any] | QuantizedWeight:
            bar.update()
            if quantizer and name in quantizer.bits:
                return quantizer.read(name, sources[name])
            return sources[name].read(tensors, stored)

        yield model, read


def _choose_dtype(dtype: str, config: Config, device: Device) -> str:
    check_choice("dtype", dtype, ("auto", *DTYPES))
    if not device.is_gpu:
        if dtype not in ("auto", "float32"):
            raise ValueError(f"dtype {dtype} needs a GPU: on the CPU models compute in float32")
        return "float32"
    has_bfloat16 = device.has_bfloat16()
    if dtype == "bfloat16" and not has_bfloat16:
        raise ValueError("dtype bfloat16 needs a GPU of compute capability 8.0 or more")
    if dtype != "auto":
        return dtype
    saved = given(config, "dtype", config.get("torch_dtype"))
    # float16 would halve the memory, but a model trained in bfloat16 can overflow it.
    return saved if saved in DTYPES and (saved != "bfloat16" or has_bfloat16) else "float32"


def _merge_tied_head(stored: dict[str, str], tensors: TensorFiles, family: Family) -> bool:
    """A tied table may be saved under either name or both. If the two differ, it is not tied."""
    table = f"{family.modules['embedding.word_embeddings']}.weight"
    if HEAD in stored:
        if table in stored and not _are_equal(tensors, stored[table], stored[HEAD]):
            return False
        stored[table] = stored.pop(HEAD)
    return True


def _are_equal(tensors: TensorFiles, first: str, second: str) -> bool:
    shape = tensors.shapes[first]
    if len(shape) != 2 or shape != tensors.shapes[second]:
        return False
    rows, step = range(shape[0]), max(_COMPARED_AT_A_TIME // max(shape[1], 1), 1)

    def read(name: str, at: int) -> NDArray[np.float32]:
        return tensors.read(name, rows[at : at + step]).astype(np.float32)

    return all(np.array_equal(read(first, at), read(second, at)) for at in rows[::step])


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
        if (dtype := tensors.dtypes[stored[name]]) not in ("F16", "BF16", "F32", "F64"):
            raise ValueError(f"{stored[name]} must be a float of 16 bits or more, got {dtype}")
