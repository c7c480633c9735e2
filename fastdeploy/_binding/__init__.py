"""How a call gets from Python to a compiled op. Importing this loads no framework."""

from .dispatch import Tensor, call, keep_from_rewriting
from .native import build, dlpack, parameters_of

__all__ = ["Tensor", "build", "call", "dlpack", "keep_from_rewriting", "parameters_of"]
