"""Which layers of a hybrid are Mamba (M), attention (*) and MLP (-)."""

from __future__ import annotations

from .._checks import check_real


def layer_pattern(
    num_layers: int, attention_ratio: float, mlp_ratio: float, override: str | None
) -> str:
    check_real("hybrid_attention_ratio", attention_ratio, 0, 1)
    check_real("hybrid_mlp_ratio", mlp_ratio, 0, 1)
    check_real("hybrid_attention_ratio + hybrid_mlp_ratio", attention_ratio + mlp_ratio, 0, 1)
    attention, mlp = round(num_layers * attention_ratio), round(num_layers * mlp_ratio)
    if attention + mlp > num_layers:
        raise ValueError(
            f"the hybrid ratios ask for {attention} attention and {mlp} MLP layers, "
            f"but num_layers is {num_layers}"
        )
    if override is None:
        # Attention has Mamba layers on both sides; each MLP comes after its share of them.
        pattern = _spread("M" * num_layers, "*", (num_layers - attention) / (attention + 1))
        return _spread(pattern, "-", (num_layers - attention - mlp) / mlp) if mlp else pattern

    if len(override) != num_layers or not set(override) <= set("M*-"):
        raise ValueError(
            f"hybrid_override_pattern must be {num_layers} of M, * and -, got {override!r}"
        )
    counts = override.count("*"), override.count("-")
    if (attention_ratio or mlp_ratio) and counts != (attention, mlp):
        raise ValueError(
            f"hybrid_override_pattern {override!r} must have the {attention} attention "
            f"and {mlp} MLP layers that the ratios give"
        )
    return override


def _spread(pattern: str, symbol: str, gap: float) -> str:
    """Turns a Mamba layer into `symbol` after every `gap` that stay."""
    layers, until_next = list(pattern), gap
    for index in (index for index, layer in enumerate(pattern) if layer == "M"):
        if until_next < 0.5:
            layers[index] = symbol
            until_next += gap
        else:
            until_next -= 1
    return "".join(layers)
