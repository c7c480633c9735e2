"""Every place where we reach into Paddle's own code.

A hook leaves alone the programs that hold none of our ops. If this Paddle lacks a function that a
hook wraps, the calls that rely on the hooks are refused.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddle.jit.sot.utils.paddle_api_config import paddle_api_list

from . import paddle_bytecode, paddle_gradients, paddle_run, paddle_slices
from .paddle_graph import DRAWING, PREFIX, WRITING, our_ops

_IS_PADDLE_2 = paddle.version.major == "2"
missing: list[str] = []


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


def wrap(module: str, name: str, hook: Callable[..., Any]) -> None:
    """Has each call of Paddle's function go to `hook`, with that function before its arguments."""
    *path, last = name.split(".")
    try:
        owner = functools.reduce(getattr, path, importlib.import_module(module))
        original = getattr(owner, last)
    except (ImportError, AttributeError):
        missing.append(f"{module}.{name}")
        return

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, last), staticmethod)
    setattr(owner, last, staticmethod(hooked) if is_static else hooked)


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
