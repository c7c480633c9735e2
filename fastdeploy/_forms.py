"""FastDeploy has changed most ops' arguments between releases. A list of arguments is a form.

An op and its reference both take several forms under one name, and tell them apart here.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeVar, cast

Op = TypeVar("Op", bound=Callable[..., Any])

# These have as many arguments as their op's first form, so the arguments' kinds decide.
_TESTS: dict[str, Callable[[tuple[Any, ...]], bool]] = {
    "rebuild_padding_2026": lambda args: not isinstance(args[7], Integral),
    "get_token_penalty_multi_scores_2026": lambda args: (
        getattr(args[1], "dtype", None) != getattr(args[0], "dtype", None)
    ),
    "ngram_match_with_padding": lambda args: isinstance(args[9], Integral),
}


def positional(form: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(form).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def with_forms(first: Op, *others: Callable[..., Any]) -> Op:
    """`first`, but a call that gives all the arguments of another form goes to that one."""
    forms = [(other, _recognizer(other)) for other in others]

    @functools.wraps(first)
    def op(*args: Any, **kwargs: Any) -> Any:
        for form, fits in forms:
            if fits(args, kwargs):
                return form(*args, **kwargs)
        return first(*args, **kwargs)

    return cast(Op, op)


def _recognizer(form: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], bool]:
    names, keywords = positional(form), list(inspect.signature(form).parameters)
    test = _TESTS.get(form.__name__)

    def fits(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        # Most calls have no keywords, and a generator would cost them a microsecond.
        if kwargs and any(name not in keywords for name in kwargs):
            return False
        if len(args) >= len(names):
            return len(args) == len(names) and (test is None or test(args))
        return bool(kwargs) and all(name in kwargs for name in names[len(args) :])

    return fits
