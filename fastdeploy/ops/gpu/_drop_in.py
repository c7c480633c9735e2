"""FastDeploy has changed most ops' arguments between releases, and we take up to two forms."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

Op = TypeVar("Op", bound=Callable[..., Any])
# Tells apart two forms with the same number of arguments, from those that were given by position.
Test = Callable[[tuple[Any, ...]], bool]

DROP_INS: set[str] = set()  # the names that FastDeploy has too


def _positional(op: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(op).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def drop_in(op: Op, current: Callable[..., Any] | None = None, test: Test | None = None) -> Op:
    """Makes each TypeError name the forms that we take: another form is its likeliest cause."""
    DROP_INS.add(op.__name__)
    forms = [f"{op.__name__}({', '.join(_positional(form))})" for form in (op, current) if form]
    names = _positional(current) if current else []
    keywords = set(inspect.signature(current).parameters) if current else set()

    def is_current(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not kwargs:
            return len(args) == len(names) and (test is None or test(args))
        is_whole = len(args) <= len(names) and all(name in kwargs for name in names[len(args) :])
        return (
            is_whole
            and keywords.issuperset(kwargs)
            and (len(args) < len(names) or is_current(args, {}))
        )

    @functools.wraps(op)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return (current if current and is_current(args, kwargs) else op)(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{error}. We take the form {', and the form '.join(forms)}") from None

    if current:
        wrapper.__doc__ = (
            f"{op.__doc__}\n    FastDeploy's current form is {forms[1]}.\n\n    {current.__doc__}"
        )
    return cast(Op, wrapper)


def or_current_form(current: Callable[..., Any], test: Test | None = None) -> Callable[[Op], Op]:
    """`drop_in`, with calls that give all of `current`'s arguments sent there."""
    return lambda op: drop_in(op, current, test)
