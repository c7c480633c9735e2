"""Language models on the kernels, as Paddle layers for inference."""

from fastdeploy.models._config import TransformerConfig
from fastdeploy.models._gpt import GPTModel
from fastdeploy.models._inference_params import InferenceParams
from fastdeploy.models._mamba import MambaModel, mamba_stack_spec
from fastdeploy.models._mkl import use_avx2_on_amd as _use_avx2_on_amd
from fastdeploy.models._pretrained import load_pretrained

__all__ = [
    "GPTModel",
    "InferenceParams",
    "MambaModel",
    "TransformerConfig",
    "load_pretrained",
    "mamba_stack_spec",
]

_use_avx2_on_amd()
