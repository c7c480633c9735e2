"""Every place where we reach into Paddle's own code.

`install` hooks traced programs, and the `hook_` functions serve split weights. A hook leaves alone
what holds none of our ops or shards. If this Paddle lacks a function that a hook wraps, the calls
that rely on it are refused.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddle.jit.sot.utils.paddle_api_config import paddle_api_list

from . import paddle_bytecode, paddle_gradients, paddle_run, paddle_slices
from .paddle_graph import DRAWING, PREFIX, WRITING, our_ops

_IS_PADDLE_2 = paddle.version.major == "2"
missing: list[str] = []

# It is called in place of a function of Paddle's, with that function and then its arguments.
Around = Callable[..., Any]


def trace_as_one_op(function: Callable[..., Any]) -> None:
    """Has both kinds of `to_static` call `function` on traced tensors, and not look inside it."""
    paddle.jit.not_to_static(function)
    # Paddle 2's bytecode tracer aborts on a custom op. Unlisted, it runs the function eagerly.
    if not _IS_PADDLE_2 and function not in paddle_api_list:
        paddle_api_list.append(function)


@functools.cache
def install() -> None:
    tracer = "paddle.jit.dy2static.program_translator"
    wrap(tracer, "SymbolicStaticFunction._perform_call", _watch_bytecode)
    for method in "__init__", "set_model", "set_prog_file", "set_model_buffer":
        wrap("paddle.inference", f"Config.{method}", _after_naming_a_program)
    wrap("paddle.inference", "create_predictor", _before_predicting)
    if _IS_PADDLE_2 or not paddle.base.framework.use_pir_api():
        runner = "paddle.jit.dy2static.partial_program"
        wrap(runner, "PartialProgramLayer.__call__", _run_traced_by_name)
        wrap("paddle.jit.translated_layer", "_run_dygraph", _run_loaded_by_name)
        return
    wrap(tracer, "ConcreteProgram.pir_from_func_spec", _keep_slices_up_to_date)
    wrap("paddle.static.pir_io", "pir_prune_with_input", _prune_unless_written)
    for method in "__call__", "sot_call":
        wrap("paddle.jit.dy2static.pir_partial_program", f"PartialProgramLayer.{method}", _run)


def wrap(module: str, name: str, around: Around) -> None:
    *path, last = name.split(".")
    try:
        _replace(functools.reduce(getattr, path, importlib.import_module(module)), last, around)
    except (ImportError, AttributeError):
        missing.append(f"{module}.{name}")


def _replace(owner: Any, name: str, around: Around) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(hooked) if is_static else hooked)


def require(op: str) -> None:
    if missing:
        raise RuntimeError(
            f"{op} cannot be traced with Paddle {paddle.version.full_version}, which has no "
            f"{missing[0]}. The program could lose a write, a draw or a gradient. Call the op in "
            "eager mode, or use Paddle 3.3"
        )


def _keep_slices_up_to_date(trace: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    traced = trace(*args, **kwargs)
    if our_ops(traced.main_program) & WRITING:
        with paddle.base.framework._dygraph_guard(None):
            traced.outputs = paddle_slices.take_again(traced.main_program, traced.outputs)
    return traced


def _prune_unless_written(
    prune: Callable[..., Any], program: Any, *args: Any, **kwargs: Any
) -> Any:
    """`jit.save` drops each op whose results reach no output, and with it any write in place."""
    return None if our_ops(program) & WRITING else prune(program, *args, **kwargs)


def _run(run: Callable[..., Any], layer: Any, inputs: Any) -> Any:
    """The call of a traced or a loaded program."""
    if (caller := vars(layer).get("_fdops_caller")) is None:
        sources = [*layer._inputs.var_list, *layer._param_values]
        outputs = [
            x
            for x in paddle.utils.flatten(layer._outputs._raw_input)
            if isinstance(x, paddle.pir.Value)
        ]
        caller = paddle_run.Caller(layer._origin_main_program, sources, outputs)
        layer._fdops_caller = caller
    if not caller.is_needed:
        return run(layer, inputs)
    return caller(functools.partial(run, layer), inputs, layer._params, layer.training)


def _run_traced_by_name(run: Callable[..., Any], layer: Any, inputs: Any) -> Any:
    program = layer._origin_main_program
    if "_fdops_lacking" not in vars(layer):
        lacking = paddle_gradients.lacking_by_name(program) if our_ops(program.desc) else {}
        names = [layer._outputs[at].name for at in layer._outputs.var_ids]
        layer._fdops_lacking = {at: lacking[n] for at, n in enumerate(names) if n in lacking}
    with _order_of(layer, program.desc):
        result = run(layer, inputs)
    if not (layer._fdops_lacking and layer.training):
        return result
    sources = [*paddle.utils.flatten(inputs), *layer._params]
    return paddle_gradients.mark_outputs(result, layer._fdops_lacking, sources)


def _run_loaded_by_name(run: Callable[..., Any], layer: Any, inputs: Any, holder: Any) -> Any:
    with _order_of(holder, holder.infer_program):
        return run(layer, inputs, holder)


def _order_of(owner: Any, desc: Any) -> contextlib.AbstractContextManager[None]:
    """Of a program in Paddle 2's format, which holds no write."""
    if "_fdops_draws" not in vars(owner):
        owner._fdops_draws = bool(our_ops(desc) & DRAWING)
    return paddle_run.in_order() if owner._fdops_draws else contextlib.nullcontext()


def _watch_bytecode(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with paddle_bytecode.function_running():
        return call(*args, **kwargs)


# The config's class is hooked too, since `create_predictor` is often imported before we are.
def _after_naming_a_program(method: Callable[..., Any], config: Any, *args: Any) -> None:
    method(config, *args)
    _spare_writes_and_draws(config)


def _before_predicting(create: Callable[..., Any], config: Any) -> Any:
    _spare_writes_and_draws(config)
    return create(config)


def _spare_writes_and_draws(config: Any) -> None:
    """These passes take buffers and draws for constants, and drop a branch that only writes."""
    if config.model_from_memory():
        try:
            text = config.prog_file().encode()
        except UnicodeDecodeError as error:  # Paddle 2's format is binary
            text = error.object
    else:
        folder = Path(config.model_dir()) if config.model_dir() else None
        files = [*folder.glob("*.json"), folder / "__model__"] if folder else []
        text = b"".join(f.read_bytes() for f in [Path(config.prog_file()), *files] if f.is_file())
    if re.search(f"{PREFIX}({'|'.join(WRITING | DRAWING)})".encode(), text):
        config.delete_pass("constant_folding_pass")
        config.delete_pass("dead_code_elimination_pass")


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


def hook_unscaling(around: Around) -> bool:
    return _wrap_method(paddle.amp.AmpScaler, "_unscale", ["optimizer"], around)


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
    _replace(kind, name, around)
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
