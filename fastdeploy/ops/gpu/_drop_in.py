"""Marks the ops that FastDeploy has too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

from ..._forms import Op, positional, with_forms

DROP_INS: set[str] = set()  # their names


def drop_in(op: Op, *later: Callable[..., Any]) -> Op:
    """Makes each TypeError name the forms that we take: another form is its likeliest cause."""
    DROP_INS.add(op.__name__)
    calls = [f"{op.__name__}({', '.join(positional(form))})" for form in (op, *later)]
    chosen = with_forms(op, *later) if later else op

    @functools.wraps(op)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return chosen(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{error}. We take the form {', and the form '.join(calls)}") from None

    for at, (text, form) in enumerate(zip(calls[1:], later, strict=True)):
        title = "Some of its revisions have" if at else "FastDeploy's current form is"
        wrapper.__doc__ = f"{wrapper.__doc__}\n    {title} {text}.\n\n    {form.__doc__}"
    return cast(Op, wrapper)


def or_current_form(*later: Callable[..., Any]) -> Callable[[Op], Op]:
    """`drop_in`, for an older form. `later` is the current one, and then any others."""
    return lambda op: drop_in(op, *later)
