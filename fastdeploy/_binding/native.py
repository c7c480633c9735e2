"""Loads the compiled modules, or says how to get them."""

from typing import Literal, NamedTuple

try:
    import fastdeploy_native as build
    from fastdeploy_native import dlpack
except ModuleNotFoundError as error:
    raise ImportError(
        "the kernels of fastdeploy-ops are not built in this environment. "
        "In the source folder run: pip install ."
    ) from error

__all__ = ["FORMS", "Parameter", "build", "dlpack", "parameters_of"]


class Parameter(NamedTuple):
    """As in csrc/core/arg.h. One that takes both a tensor and a scalar has a value for each row."""

    name: str
    takes_tensor: bool
    scalar: Literal["", "bool", "int", "float"]
    takes_none: bool
    is_written: bool


def parameters_of(op: str) -> list[Parameter]:
    return [Parameter(*fields) for fields in dlpack.parameters(op)]


def _later_forms() -> dict[str, list[tuple[str, int]]]:
    forms: dict[str, list[tuple[str, int]]] = {}
    for name in dlpack.op_names():
        if first := dlpack.first_form(name):
            known = forms.setdefault(first, [(first, len(parameters_of(first)))])
            known.append((name, len(parameters_of(name))))
    return forms


# For each op that has grown, the name of each form and its number of parameters, shortest first.
FORMS = _later_forms()
