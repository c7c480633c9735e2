"""Checks of plain Python arguments. An error names the argument, the rule and the value."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral, Real


def check_int(name: str, value: object, low: int, high: float | None = None) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if int(value) < low or (high is not None and int(value) > high):
        wanted = f"{low} or more" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, got {value}")


def check_real(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= (value if isinstance(value, int) else float(value)) <= high:  # it may not fit one
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
