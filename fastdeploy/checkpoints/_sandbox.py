"""Bounds a template's time and memory. Jinja's own sandbox bounds only what it can reach."""

from __future__ import annotations

import contextvars
import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jinja2 import Template, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from .. import _input_limits as limits

# A longer wait between two looks at the clock is the garbage collector's, and not the template's.
_LONGEST_STEP = 0.1
_NAME = "it"


class _Budget:
    """It grows with what the template is given. It counts the thread's own time, so that a busy
    machine refuses nothing more.

    Attributes:
        value: For one text or list. No filter can be stopped midway, so this bounds its time too.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        given = limits.TEMPLATE_LARGEST.check_data(_NAME, variables)
        self._allowances = 1 + given / limits.CHARS_FOR_MORE_TIME
        scaled = int(limits.TEMPLATE_VALUE.most * self._allowances)
        self.value = min(limits.TEMPLATE_VALUE._replace(most=scaled), limits.TEMPLATE_LARGEST)
        self._made, self._spent, self._last = 0, 0.0, time.thread_time()

    def spend(self, size: int = 0) -> None:
        """The time since the last call, and a value of this size."""
        before, self._last = self._last, time.thread_time()
        self._spent += min(self._last - before, _LONGEST_STEP)
        self._made += size
        self.value.check(_NAME, size)
        limits.TEMPLATE_TOTAL.check(_NAME, self._made / self._allowances)
        limits.TEMPLATE_TIME.check(_NAME, 1000 * self._spent / self._allowances)


# Jinja tries to work out constants as it compiles. Without a budget that fails, and is put off.
_budget: contextvars.ContextVar[_Budget] = contextvars.ContextVar("budget")


def render(template: Template, variables: Mapping[str, Any]) -> str:
    context = contextvars.copy_context()
    context.run(_budget.set, _Budget(variables))
    return context.run(template.render, variables)


class Sandbox(ImmutableSandboxedEnvironment):
    """Every loop, call, filter and operator looks at the clock, and at the size of its result."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def bounded_template(self, source: str) -> Template:
        self.filters = {name: _bounded_filter(name, each) for name, each in self.filters.items()}
        self.filters |= {"_timed": _timed, "_measured": _measured, "_weighed": _weighed}
        del self.globals["lipsum"]
        return self.from_string(_Rewriter().visit(self.parse(source)).set_environment(self))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            args = _listed(method.__name__, args)
            named = [value for name, value in kwargs.items() if not name.startswith("_")]
            _foresee(method.__name__, subject, [*args, *named])
        check = _weighed if function is dict else _measured
        return check(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else (left | right).bit_length()
            limits.TEMPLATE_NUMBER.check(_NAME, bits)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, items = (left, right) if isinstance(left, int) else (right, left)
            limit = _budget.get().value
            limit.check(_NAME, count * limit.check_data(_NAME, items))
        elif operator == "%":
            _foresee("format", left, right if isinstance(right, tuple) else [right])
        return _measured(super().call_binop(context, operator, left, right))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, size, limit = [], 0, _budget.get().value
        for piece in pieces:
            limit.check(_NAME, size := size + len(piece))
            kept.append(piece)
        return _measured("".join(kept))


class _Rewriter(NodeTransformer):
    """Adds a filter to what the sandbox has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_timed")
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _filtered(node, "_measured")
        is_made = isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple)
        is_read = getattr(node, "ctx", "load") == "load"  # a tuple may be a loop's target
        return _filtered(node, "_weighed") if is_made and is_read else node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().spend()
        yield item


def _measured(value: Any) -> Any:
    width = 1 if isinstance(value, str) else 8  # a list holds pointers
    _budget.get().spend(_length(value) * width)
    return value


def _weighed(value: Any) -> Any:
    """A short list that holds another twice, and so on, prints as a long text."""
    _budget.get().value.check_data(_NAME, value)
    return _measured(value)


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    start = int(hasattr(function, "jinja_pass_arg"))  # Jinja's context may come first

    @functools.wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        _budget.get()  # before the work, in case Jinja is compiling
        args = _listed(name, args)
        _foresee(name, args[start], [*args[start + 1 :], *kwargs.values()])
        return _measured(function(*args, **kwargs))

    return bounded


def _listed(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What is to be joined must be counted first."""
    return tuple(list(a) if name == "join" and isinstance(a, Iterator) else a for a in args)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes | list | tuple | range | dict) else 0


def _foresee(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuses a call of one of the few functions whose result can be far larger than its input."""
    if name not in _TIMES:
        return
    amounts = [each if isinstance(each, int) else _length(each) for each in arguments]
    if name == "format" and isinstance(subject, str):
        # A number is a width only where the format takes its width from the arguments.
        amounts = amounts if re.search(r"%[-+ #0.]*\*|:[^{}]{0,9}\{", subject) else []
        amounts += map(int, re.findall(r"[%:)][^\d%{}]{0,3}(\d+)", subject))
    _budget.get().value.check(_NAME, _TIMES[name](subject, arguments) * max(amounts, default=0))


# How often a function may write the largest of its arguments.
_TIMES: dict[str, Callable[[Any, Sequence[Any]], int]] = {
    **dict.fromkeys(["center", "ljust", "rjust", "zfill", "format", "to_bytes"], lambda *_: 1),
    **dict.fromkeys(["batch", "slice"], lambda *_: 64),
    "indent": lambda text, _: str(text).count("\n") + 1,
    "expandtabs": lambda text, _: str(text).count("\t"),
    "tojson": lambda value, given: len(str(value)) if given else 0,
    "replace": lambda text, given: str(text).count(str(given[0])) if given else 0,
    **dict.fromkeys(["join", "wordwrap"], lambda subject, _: _length(subject)),
    "translate": lambda text, given: _length(text) * len(str(given)),
}
