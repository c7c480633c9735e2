"""Makes a wrapper out of a declaration: a signature and a docstring, named as its compiled op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..._binding import call, parameters_of

Op = TypeVar("Op", bound=Callable[..., Any])


def compiled(*, unused: str = "", returns: str = "") -> Callable[[Op], Op]:
    """Arguments reach the op by name, and a name that only one side has fails the import.

    Args:
        unused: The names that the op does not get, separated by spaces.
        returns: An argument to return. Otherwise it is the op's one output, a list of its several,
            or None.
    """

    def decorate(declared: Op) -> Op:
        name, signature = declared.__name__, inspect.signature(declared)
        names, wanted = list(signature.parameters), [each.name for each in parameters_of(name)]
        if unmatched := set(names) ^ {*wanted, *unused.split()}:
            raise ImportError(
                f"{name} and its compiled op do not both have {', '.join(sorted(unmatched))}. "
                "If the sources have changed, reinstall fastdeploy-ops"
            )
        places = [names.index(each) for each in wanted]
        is_in_order = names == wanted
        keywords = tuple((declared.__kwdefaults__ or {}).values())
        returned = names.index(returns) if returns else None

        @functools.wraps(declared)
        def op(*args: Any, **kwargs: Any) -> Any:
            values = args + keywords
            if kwargs or len(values) != len(names):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                values = tuple(bound.arguments.values())
            outputs = call(name, *values if is_in_order else [values[at] for at in places])
            if returned is not None:
                return values[returned]
            return outputs[0] if len(outputs) == 1 else outputs or None

        return cast(Op, op)

    return decorate
