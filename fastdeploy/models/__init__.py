"""Language models on the kernels, as Paddle layers for inference."""

from .._binding import paddle_import as _paddle_import  # noqa: F401
from ..network import TransformerConfig
from ._gpt import GPTModel
from ._inference_params import InferenceParams
from ._mamba import MambaModel, mamba_stack_spec
from ._pretrained import load_pretrained

__all__ = [
    "GPTModel",
    "InferenceParams",
    "MambaModel",
    "TransformerConfig",
    "load_pretrained",
    "mamba_stack_spec",
]
