"""The sizes and options that a model's layers share."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

from .._checks import check_choice, check_int, check_real
from ..devices import Ranks, ranks_of_launch
from ..ops.gpu.for_layers import ACTIVATIONS

DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class TransformerConfig:
    """Megatron's options, under its names. The defaults give GPT-2's layout, but with erf GELU.

    A size left as None follows from the others, also after `dataclasses.replace`.

    Attributes:
        num_query_groups: Key and value heads. Default: one for each query head.
        kv_channels: The size of an attention head. Default: `hidden_size / num_attention_heads`.
        softmax_scale: Multiplies attention scores. Default: `kv_channels ** -0.5`.
        qk_layernorm: An RMSNorm on each head of the queries and keys.
        attention_output_gate: Multiply each head's output by the sigmoid of a projection.
        attn_logit_softcapping, final_logit_softcapping: A cap c turns each attention score, or
            each logit, x into `c * tanh(x / c)`.
        sliding_window: A token attends to only this many, itself included.
        full_attention_layers: The layers, counted from 0, that have no window.
        rotary_interleaved: Rotary pairs are neighbours, and not half a head apart.
        rotary_percent: The share of a head's channels that turn.
        windowed_rotary_base: Layers with a window turn by this base, without scaling.
        layers_without_rope: The layers, counted from 0, that turn nothing.
        ffn_hidden_size: The MLP's width. Default: `4 * hidden_size`.
        activation_func: "gelu", "gelu_tanh", "silu", "relu" or "squared_relu".
        gated_linear_unit: Multiply the activation by a second projection. With "silu": SwiGLU.
        num_moe_experts: In a GPT, a mixture of this many takes the MLP's place. It needs
            `gated_linear_unit`, and no `add_bias_linear`.
        moe_router_topk: The experts that each token gets, by a softmax.
        moe_renormalize: Make their weights sum to 1.
        moe_router_enable_expert_bias: A bias that changes the choice, and not the weights.
        moe_ffn_hidden_size: An expert's width. Default: the MLP's.
        moe_shared_expert_intermediate_size: The width of one more, which every token gets.
        moe_shared_expert_gate: Multiply that one's output by the sigmoid of a projection.
        moe_router_in_fp32: Keep the router in float32, whatever `params_dtype`.
        dense_layers: The layers, counted from 0, that keep their MLP.
        normalization: "LayerNorm" or "RMSNorm".
        layernorm_zero_centered_gamma: Norms scale by 1 + weight.
        post_branch_norm: A norm after each branch too.
        add_bias_linear: Biases in the MLP, and by default in attention.
        add_attention_bias: Biases in attention's projections.
        add_qkv_bias: A bias in attention's first projection, whatever those two say.
        embedding_multiplier, residual_multiplier, logits_multiplier: They scale the word
            embeddings, each branch's output and the logits.
        attention_in_multiplier, key_multiplier, attention_out_multiplier: They scale attention's
            input, its keys and its output.
        mlp_multipliers: They scale the input of the MLP's activation, and the MLP's output.
        mamba_in_multiplier, mamba_multipliers, mamba_out_multiplier: They scale a mixer's input,
            each of z, x, B, C and dt, and its output.
        mamba_layers: In a GPT, the layers, counted from 0, that have a mixer for their attention.
        mamba_beside_attention: Those layers keep their attention, and both read the same input.
        mamba_num_heads: Default: `2 * hidden_size / mamba_head_dim`.
        mamba_num_groups: Groups of heads that share B, C and a norm.
        mamba_dt_limit: The range to which the time step is clamped.
        mamba_norm: Where a mixer normalises its output: "after_gate", "before_gate" or "none".
        linear_attention_layers: In a GPT, the layers, counted from 0, that have a Gated DeltaNet
            for their attention. The other options that start with `linear_` are its sizes.
        params_dtype: "float32", or on a GPU "float16" or "bfloat16".
        cpu_bfloat16_products: `LLM` rounds both sides of each matrix product to bfloat16, which
            needs a CPU that multiplies those. All else stays in float32.
        fp32_residual_connection: Keep the residual stream in float32.
        use_cpu_initialization: Build on the CPU, whatever Paddle's current device.
        perform_initialization: If false, matrices start as zeros, for a checkpoint to fill.
        tensor_model_parallel_size: Split the model over the ranks of a launch of this many.
    """

    num_layers: int
    hidden_size: int
    num_attention_heads: int = 1
    _: KW_ONLY
    num_query_groups: int | None = None
    kv_channels: int | None = None
    softmax_scale: float | None = None
    qk_layernorm: bool = False
    attention_output_gate: bool = False
    attn_logit_softcapping: float | None = None
    sliding_window: int | None = None
    full_attention_layers: tuple[int, ...] = ()

    rotary_interleaved: bool = False
    rotary_percent: float = 1.0
    windowed_rotary_base: float | None = None
    layers_without_rope: tuple[int, ...] = ()

    ffn_hidden_size: int | None = None
    activation_func: str = "gelu"
    gated_linear_unit: bool = False

    num_moe_experts: int | None = None
    moe_router_topk: int = 2
    moe_renormalize: bool = True
    moe_router_enable_expert_bias: bool = False
    moe_ffn_hidden_size: int | None = None
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    moe_router_in_fp32: bool = False
    dense_layers: tuple[int, ...] = ()

    normalization: str = "LayerNorm"
    layernorm_epsilon: float = 1e-5
    layernorm_zero_centered_gamma: bool = False
    post_branch_norm: bool = False
    add_bias_linear: bool = True
    add_attention_bias: bool | None = None
    add_qkv_bias: bool = False

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_multiplier: float = 1.0
    final_logit_softcapping: float | None = None
    attention_in_multiplier: float = 1.0
    key_multiplier: float = 1.0
    attention_out_multiplier: float = 1.0
    mlp_multipliers: tuple[float, ...] = (1.0, 1.0)
    mamba_in_multiplier: float = 1.0
    mamba_multipliers: tuple[float, ...] = (1.0,) * 5
    mamba_out_multiplier: float = 1.0

    mamba_layers: tuple[int, ...] = ()
    mamba_beside_attention: bool = False
    mamba_num_heads: int | None = None
    mamba_head_dim: int = 64
    mamba_num_groups: int = 8
    mamba_state_dim: int = 128
    mamba_conv_width: int = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    mamba_dt_limit: tuple[float, float] = (0.0, math.inf)
    mamba_norm: str = "after_gate"

    linear_attention_layers: tuple[int, ...] = ()
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4

    params_dtype: str = "float32"
    cpu_bfloat16_products: bool = False
    fp32_residual_connection: bool = False
    init_method_std: float = 0.02
    use_cpu_initialization: bool = False
    perform_initialization: bool = True
    tensor_model_parallel_size: int = 1

    def __post_init__(self) -> None:
        for name in _SIZES:
            check_int(name, getattr(self, name), 1)
        for name in _OPTIONAL_SIZES:
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), 1)
        check_choice("activation_func", self.activation_func, ACTIVATIONS)
        check_choice("normalization", self.normalization, ("LayerNorm", "RMSNorm"))
        check_choice("mamba_norm", self.mamba_norm, ("after_gate", "before_gate", "none"))
        check_choice("params_dtype", self.params_dtype, DTYPES)
        check_real("layernorm_epsilon", self.layernorm_epsilon, 0, 1)
        check_real("init_method_std", self.init_method_std, 0, math.inf)
        check_real("rotary_percent", self.rotary_percent, 0, 1)
        for name in _FACTORS:
            if getattr(self, name) is not None:
                check_real(name, getattr(self, name), 1e-9, 1e9)
        for name, count in ("mlp_multipliers", 2), ("mamba_multipliers", 5):
            if len(factors := getattr(self, name)) != count:
                raise ValueError(f"{name} must have {count} numbers, got {factors}")
            for factor in factors:
                check_real(f"each of {name}", factor, 1e-9, 1e9)
        for name in _LAYER_LISTS:
            for index in getattr(self, name):
                check_int(f"a layer in {name}", index, 0)
        if both := set(self.mamba_layers) & set(self.linear_attention_layers):
            raise ValueError(f"layer {min(both)} is in mamba_layers and linear_attention_layers")
        if self.num_moe_experts is not None:
            check_int("num_moe_experts", self.num_moe_experts, 1, 1024)
            check_int("moe_router_topk", self.moe_router_topk, 1, self.num_moe_experts)
            if self.add_bias_linear or not self.gated_linear_unit:
                raise ValueError("num_moe_experts needs gated_linear_unit, and no add_bias_linear")
        dt_min, dt_max = self.mamba_dt_limit
        check_real("mamba_dt_limit[0]", dt_min, 0, math.inf)
        check_real("mamba_dt_limit[1]", dt_max, dt_min, math.inf)
        quotient(
            "num_attention_heads", self.num_attention_heads, "num_query_groups", kv_heads(self)
        )
        attention_head_dim(self)


_SIZES = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "mamba_head_dim",
    "mamba_num_groups",
    "mamba_state_dim",
    "mamba_conv_width",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
    "tensor_model_parallel_size",
)
_OPTIONAL_SIZES = (
    "num_query_groups",
    "kv_channels",
    "sliding_window",
    "ffn_hidden_size",
    "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size",
    "mamba_num_heads",
)
_FACTORS = (
    "attn_logit_softcapping",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_multiplier",
    "final_logit_softcapping",
    "attention_in_multiplier",
    "key_multiplier",
    "attention_out_multiplier",
    "mamba_in_multiplier",
    "mamba_out_multiplier",
)
_LAYER_LISTS = (
    "full_attention_layers",
    "layers_without_rope",
    "dense_layers",
    "mamba_layers",
    "linear_attention_layers",
)


def quotient(whole_name: str, whole: int, part_name: str, part: int) -> int:
    if whole % part:
        raise ValueError(f"{whole_name} ({whole}) must be a multiple of {part_name} ({part})")
    return whole // part


def kv_heads(config: TransformerConfig) -> int:
    return config.num_query_groups or config.num_attention_heads


def attention_head_dim(config: TransformerConfig) -> int:
    return config.kv_channels or quotient(
        "hidden_size", config.hidden_size, "num_attention_heads", config.num_attention_heads
    )


def ranks_of(config: TransformerConfig) -> Ranks:
    return ranks_of_launch(config.tensor_model_parallel_size)
