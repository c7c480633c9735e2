"""FastDeploy has changed most ops' arguments between releases, and we take one form of each."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

Op = TypeVar("Op", bound=Callable[..., Any])


def drop_in(op: Op) -> Op:
    """Makes each TypeError name the form that we take: another form is its likeliest cause."""
    form = ", ".join(
        parameter.name
        for parameter in inspect.signature(op).parameters.values()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    )

    @functools.wraps(op)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{error}. We take the form {op.__name__}({form})") from None

    return cast(Op, wrapper)
