"""Accounts for every tensor of a checkpoint."""

from __future__ import annotations

from typing import NamedTuple

from .._tensor_files import TensorFiles


class Dtypes(NamedTuple):
    description: str
    names: tuple[str, ...]  # as safetensors has them


FLOATS = Dtypes("a float of 16 bits or more", ("F16", "BF16", "F32", "F64"))
WORDS = Dtypes("int32", ("I32",))
INDICES = Dtypes("int32 or int64", ("I32", "I64"))


class Wanted(NamedTuple):
    shape: list[int]
    dtypes: Dtypes = FLOATS


def check_inventory(
    checkpoint: str, wanted: dict[str, Wanted], stored: dict[str, str], tensors: TensorFiles
) -> None:
    def listed(names: list[str]) -> str:
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

    if missing := [name for name in wanted if name not in stored]:
        raise ValueError(f"{checkpoint} lacks the tensors {listed(missing)}")
    if unused := [full_name for name, full_name in stored.items() if name not in wanted]:
        raise ValueError(
            f"{checkpoint} has tensors that its config has no use for: {listed(unused)}"
        )
    for name, (shape, dtypes) in wanted.items():
        if (found := tensors.shapes[stored[name]]) != shape:
            raise ValueError(
                f"{stored[name]} in {checkpoint} must have shape {shape} by its config, got {found}"
            )
        if (dtype := tensors.dtypes[stored[name]]) not in dtypes.names:
            raise ValueError(f"{stored[name]} must be {dtypes.description}, got {dtype}")
