"""A checkpoint as a Paddle model."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from ..devices import Device, find_device, first_agreement
from ..network import Model, restored
from ..ops.gpu import QuantizedWeight
from ._gpt import GPTModel
from ._language_model import LanguageModel
from ._mamba import MambaModel


def load_pretrained(
    name: str | os.PathLike[str], *, dtype: str = "auto", tensor_parallel_size: int = 1
) -> LanguageModel:
    """Loads a checkpoint in transformers' format onto Paddle's current device.

    Args:
        name: A folder in transformers' format, or a model's name on the Hugging Face hub.
        dtype: "float32", "float16" or "bfloat16". "auto" is the checkpoint's own on a GPU, or
            float32 if the card lacks bfloat16. On the CPU it is float32. There "bfloat16" keeps
            float32 parameters, and lets `LLM` use the processor's bfloat16 products.
        tensor_parallel_size: Split the model over the ranks of a launch of this many. Every rank
            makes this call, and reads only its own share.

    Returns:
        A `GPTModel` or a `MambaModel`. Quantized weights are restored to floats.

    Raises:
        ValueError: Naming an option that is not supported, a tensor that is missing, unexpected or
            of the wrong shape, or a damaged file.
        OSError: If a file cannot be found or fetched.
    """
    # Imported here, since models built from a config need none of the extra's libraries.
    from ..checkpoints import Checkpoint, open_model

    device, size = find_device("paddle"), tensor_parallel_size
    with (
        first_agreement("load_pretrained", size) as agreement,
        open_model(Checkpoint(name), device, dtype, size, agreement) as (description, read),
    ):
        return with_layers(description, device, read)


def with_layers(
    description: Model, device: Device, read: Callable[[str], NDArray[Any] | QuantizedWeight]
) -> LanguageModel:
    model = object.__new__(MambaModel if description.spec.hybrid_pattern else GPTModel)
    LanguageModel.__init__(
        model,
        description,
        lambda name, weight: device.upload(restored(read(name), weight.output_axis), weight.dtype),
    )
    return model
