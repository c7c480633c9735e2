"""A type that the ops and their references share."""

from collections.abc import Callable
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

    def map(self, convert: Callable[[Any], Any]) -> "QuantizedWeight":
        """With `convert` of each tensor, as in `packed.map(torch.Tensor.cuda)`."""
        fields: list[Any] = [x if isinstance(x, int | None) else convert(x) for x in self]
        return QuantizedWeight(*fields)
