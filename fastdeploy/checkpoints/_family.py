"""What describes a family of checkpoints, and the pieces that families share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._options import Choice, Nullable, Option, Rule, Size

ATTENTION, DELTA_NET, MIXER, MLP, MOE = (
    f"decoder.layers.{{}}.{key}"
    for key in ("self_attention", "linear_attention", "mixer", "mlp", "moe")
)


@dataclass(frozen=True)
class Family:
    """
    Attributes:
        architecture, prefix: transformers' class, and what it puts before its tensors' names.
        modules: From our modules to theirs, with {} for a layer's index and {expert} for an
            expert's. A tuple names the one that holds each section of our outputs.
        interleaved: Their modules that hold several sections head by head, and not one by one.
        unit_axes: By our name of a weight, where they store it with one more axis, of size 1.
        fixed: Fields that its configs have no option for.
        supported: The values that we implement of each other option that changes the results.
        aliases: A second name of an option, which wins where it is given.
        tokenizer_class: For a checkpoint that names none, or for all if `imposes_tokenizer`.
    """

    architecture: str
    prefix: str
    modules: Mapping[str, str | tuple[str, ...]]
    options: Sequence[Rule]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    supported: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    interleaved: Sequence[str] = ()
    unit_axes: Mapping[str, int] = field(default_factory=dict)
    stores_in_by_out: bool = False
    tokenizer_class: str | None = None
    imposes_tokenizer: bool = False


def activation_named(name: str, default: str) -> Choice:
    tanh_forms = dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
    others = {"relu": "relu", "relu2": "squared_relu", "silu": "silu", "swish": "silu"}
    return Choice("activation_func", name, default, {"gelu": "gelu", **tanh_forms, **others})


def vocabulary(size: int, is_tied: bool = False) -> list[Rule]:
    return [
        Size("vocab_size", "vocab_size", size),
        Option("share_embeddings_and_output_weights", "tie_word_embeddings", is_tied),
    ]


def qkv_modules(attention: str) -> tuple[str, ...]:
    return tuple(f"{attention}.{part}_proj" for part in "qkv")


def mixer_modules(name: str, norm: str, ours: str = MIXER) -> dict[str, str]:
    theirs = f"layers.{{}}.{name}"
    parts = "", ".in_proj", ".conv1d", ".norm", ".out_proj"
    return {f"{ours}.input_norm": f"layers.{{}}.{norm}"} | {ours + p: theirs + p for p in parts}


_LLAMA_MODULES: Mapping[str, str | tuple[str, ...]] = {
    "embedding.word_embeddings": "embed_tokens",
    f"{ATTENTION}.input_norm": "layers.{}.input_layernorm",
    f"{ATTENTION}.qkv_proj": qkv_modules("layers.{}.self_attn"),
    f"{ATTENTION}.q_norm": "layers.{}.self_attn.q_norm",
    f"{ATTENTION}.k_norm": "layers.{}.self_attn.k_norm",
    f"{ATTENTION}.out_proj": "layers.{}.self_attn.o_proj",
    f"{MLP}.input_norm": "layers.{}.post_attention_layernorm",
    f"{MLP}.up_proj": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    f"{MLP}.down_proj": "layers.{}.mlp.down_proj",
    "decoder.final_norm": "norm",
}


def like_llama(
    architecture: str,
    *options: Rule,
    vocab: int = 32000,
    is_tied: bool = False,
    layers: int = 32,
    width: int = 4096,
    mlp: int = 11008,
    heads: int = 32,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    eps: float = 1e-6,
    activation: tuple[str, str] = ("hidden_act", "silu"),
    modules: Mapping[str, str | tuple[str, ...]] | None = None,
    fixed: Mapping[str, Any] | None = None,
    **others: Any,
) -> Family:
    """The sizes are transformers' defaults. `modules` and `fixed` add to Llama's."""
    common = [
        *vocabulary(vocab, is_tied),
        Size("num_layers", "num_hidden_layers", layers),
        Size("hidden_size", "hidden_size", width),
        Size("num_attention_heads", "num_attention_heads", heads),
        Size("ffn_hidden_size", "intermediate_size", mlp),
        Nullable("num_query_groups", "num_key_value_heads", kv_heads),
        Nullable("kv_channels", "head_dim", head_dim),
        Option("layernorm_epsilon", "rms_norm_eps", eps),
        activation_named(*activation),
    ]
    always = {"gated_linear_unit": True, "normalization": "RMSNorm", "add_bias_linear": False}
    all_modules, all_fixed = {**_LLAMA_MODULES, **(modules or {})}, {**always, **(fixed or {})}
    return Family(architecture, "model.", all_modules, [*common, *options], all_fixed, **others)


def expert_modules(
    block: str, gate: str, up: str, down: str, shared: str = "shared_experts"
) -> dict[str, str | tuple[str, ...]]:
    ours, theirs = MOE, f"layers.{{}}.{block}"
    each, shared = f"{theirs}.experts.{{expert}}", f"{theirs}.{shared}"
    return {
        ours: f"{theirs}.moe_statics",
        f"{ours}.input_norm": "layers.{}.post_attention_layernorm",
        f"{ours}.router": f"{theirs}.gate",
        f"{ours}.gate_up": (f"{each}.{gate}", f"{each}.{up}"),
        f"{ours}.down": f"{each}.{down}",
        f"{ours}.shared_up": (f"{shared}.{gate}", f"{shared}.{up}"),
        f"{ours}.shared_down": f"{shared}.{down}",
        f"{ours}.shared_gate": f"{shared}_gate",
    }
