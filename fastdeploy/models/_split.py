"""Which numbers of ranks a model can be split over."""

from __future__ import annotations

from collections.abc import Collection

from ._config import TransformerConfig
from ._parts import Branch


def check_split(
    config: TransformerConfig, kinds: Collection[type[Branch]], vocab_size: int
) -> None:
    def fits(size: int) -> bool:
        return size <= vocab_size and all(kind.can_split(config, size) for kind in kinds)

    if (size := config.tensor_model_parallel_size) > 1 and not fits(size):
        sizes = ", ".join(str(each) for each in range(1, 65) if fits(each))
        raise ValueError(f"this model's heads cannot be split over {size} ranks, only over {sizes}")
