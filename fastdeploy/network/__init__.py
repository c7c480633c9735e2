"""What a model is: a description, its arrays, and one forward pass that calls only our ops.

It knows no framework. Start reading at `_model.py`.
"""

from ._attention import HeadNorm, SelfAttention
from ._branch import Branch, ResidualNorm
from ._config import DTYPES, TransformerConfig, attention_head_dim, kv_heads, quotient
from ._decoder import Decoder, DecoderLayer, Embedding
from ._delta_net import GatedDeltaNet
from ._experts import MixtureOfExperts, expert_width
from ._levels import Levels, restored
from ._matrices import Linear, Stack, Table
from ._mixer import CausalConv, GatedNorm, MambaMixer, mamba_heads
from ._mlp import MLP, mlp_width
from ._model import BRANCHES, Model, ModelSpec, prepared
from ._panels import narrowest_dtype
from ._part import Part, Sections, Start, Weight
from ._pattern import layer_pattern
from ._rotary import SCALING_KEYS
from ._step import Caches, Step
from ._stored import MOST_OWN_ROWS

__all__ = [
    "BRANCHES", "DTYPES", "MLP", "MOST_OWN_ROWS", "SCALING_KEYS", "Branch", "Caches", "CausalConv",
    "Decoder", "DecoderLayer", "Embedding", "GatedDeltaNet", "GatedNorm", "HeadNorm", "Levels",
    "Linear", "MambaMixer", "MixtureOfExperts", "Model", "ModelSpec", "Part", "ResidualNorm",
    "Sections", "SelfAttention", "Stack", "Start", "Step", "Table", "TransformerConfig", "Weight",
    "attention_head_dim", "expert_width", "kv_heads", "layer_pattern", "mamba_heads", "mlp_width",
    "narrowest_dtype", "prepared", "quotient", "restored",
]  # fmt: skip
