"""Every place where we reach into transformers' own code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import transformers


class Generation(NamedTuple):
    """What `generate` knows of one call, and does not show to a logits processor."""

    model: Any
    config: Any
    prompt_width: int
    # Those that the caller passed, as opposed to those that `config` brings.
    own_processors: list[Any]
    model_inputs: dict[str, Any]


_NEEDED = ("self", "generation_config", "input_ids_seq_length", "logits_processor", "model_kwargs")


def edit_processors(edit: Callable[[Generation, Any], Any]) -> bool:
    """Has `generate` use `edit(generation, its processors)`. Returns whether that was possible."""
    original = getattr(transformers.GenerationMixin, "_get_logits_processor", None)
    if original is None or not set(_NEEDED) <= set(inspect.signature(original).parameters):
        return False
    signature = inspect.signature(original)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        processors = original(*args, **kwargs)
        model, config, width, own, inputs = map(
            signature.bind(*args, **kwargs).arguments.get, _NEEDED
        )
        return edit(
            Generation(model, config, width or 0, list(own or ()), inputs or {}), processors
        )

    transformers.GenerationMixin._get_logits_processor = hooked
    return True
