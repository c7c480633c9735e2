"""A type that the ops and their references share."""

from typing import Any, NamedTuple


class QuantizedWeight(NamedTuple):
    """A matrix whose values are `(level - zero) * scale`, with a scale and a zero for each group of
    an output's inputs. Its layout is the same on every device: see docs/quantization.md.

    For `moe_experts`, each tensor has an axis in front that runs over the experts.
    """

    words: Any
    scales: Any
    zeros: Any | None
    order: Any | None
    in_features: int
    out_features: int
    group_size: int

    @property
    def bits(self) -> int:
        return self.words.shape[-2]
