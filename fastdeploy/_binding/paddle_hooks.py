"""Every place where we reach into Paddle's own code."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import paddle

# It is called in place of a function of Paddle's, with that function and then its arguments.
Around = Callable[..., Any]


def hook_set_state_dict(around: Around) -> bool:
    """Paddle copies values into sublayers without asking them. Returns whether it is hooked."""
    parameters = ["self", "state_dict", "use_structured_name"]
    return _wrap_function(getattr(paddle.nn.Layer, "set_state_dict", None), parameters, around)


def hook_optimizer_state(save: Around, load: Around) -> bool:
    """They stand around every optimiser's `state_dict` and `set_state_dict`."""
    kind = paddle.optimizer.Optimizer
    return _wrap_function(getattr(kind, "state_dict", None), ["self"], save) and _wrap_function(
        getattr(kind, "set_state_dict", None), ["self", "state_dict"], load
    )


def traced_program_kinds() -> tuple[type, ...]:
    """Their objects keep the parameters that `to_static` saw. Empty if Paddle has moved them."""
    names = "partial_program", "pir_partial_program"
    modules = [getattr(paddle.jit.dy2static, name, None) for name in names]
    return tuple(filter(None, (getattr(each, "PartialProgramLayer", None) for each in modules)))


def hook_data_parallel(context: Callable[[paddle.nn.Layer, Any], Any]) -> bool:
    """A `DataParallel` is made inside `with context(layers, group)`."""

    def around(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        with context(given["layers"], given.get("group")):
            original(*args, **kwargs)

    return _wrap_method(paddle.DataParallel, "__init__", ["layers", "group"], around)


def hook_synced_buffers(kind: type, suffix: str) -> bool:
    """Keeps the buffers of a kind of layer whose names end so out of what `DataParallel` sends.

    A parameter can say `no_sync` itself, but in Paddle 2 a buffer takes no attributes.
    """

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        result = original(*args, **kwargs)
        for tensors in result, given.get("destination") or {}:  # in Paddle 2 one is a copy
            for name in [name for name in tensors if name.endswith(suffix)]:
                del tensors[name]
        return result

    return _wrap_method(kind, "_obtain_parameters_buffers", ["destination"], around)


def hook_gradient_clips(around: Around) -> bool:
    """These two are what an optimiser's `grad_clip` may be, if it takes a norm."""
    kinds = paddle.nn.ClipGradByGlobalNorm, paddle.nn.ClipGradByNorm
    return all(_wrap_method(kind, "__call__", ["params_grads"], around) for kind in kinds)


def hook_clip_grad_norm(around: Around) -> bool:
    parameters = ["parameters", "max_norm", "norm_type", "error_if_nonfinite"]
    return _wrap_function(getattr(paddle.nn.utils, "clip_grad_norm_", None), parameters, around)


def hook_optimizers_with_norms(check: Callable[[Any], None]) -> bool:
    """`check(optimizer)` runs as the last step of making one whose update takes a norm."""

    def around(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        check(optimizer)

    kinds = paddle.optimizer.Lamb, paddle.optimizer.LBFGS
    return all(_wrap_method(kind, "__init__", ["parameters"], around) for kind in kinds)


def _wrap_method(kind: type, name: str, parameters: list[str], around: Around) -> bool:
    """It needs the method to have these parameters, among any others."""
    original = getattr(kind, name, None)
    if not inspect.isfunction(original):
        return False
    if not set(parameters) <= inspect.signature(original).parameters.keys():
        return False

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(kind, name, method)
    return True


def _wrap_function(function: Any, parameters: list[str], around: Around) -> bool:
    """It needs exactly these parameters, and `around` gets all of them, in order.

    The function itself changes, inside its decorators, so a name that was imported earlier or an
    alias gets the change too.
    """
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner) or inner.__closure__:
        return False
    if list((signature := inspect.signature(inner)).parameters) != parameters:
        return False
    original = types.FunctionType(inner.__code__, inner.__globals__)

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return around(original, *bound.arguments.values())

    inner.__code__, inner.__defaults__, inner.__kwdefaults__ = _relay.__code__, None, {"_to": call}
    vars(inner)["__signature__"] = signature
    return True


def _relay(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)
