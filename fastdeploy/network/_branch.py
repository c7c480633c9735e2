"""The residual branch that attention, the MLP and the mixers each are."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, ClassVar, TypeAlias

from .._binding import Tensor
from ..devices import Ranks
from ..ops.gpu.for_layers import add_norm, rescale
from ._config import TransformerConfig, ranks_of
from ._matrices import Linear, Projection, Table, with_bias
from ._part import ONES, ZEROS, Part, Sections, Start, Weight
from ._step import CacheKey

# The shape of each tensor in a branch's cache, and its dtype if that is not the model's.
CacheShapes: TypeAlias = list[tuple[list[int], str | None]]


def table(config: TransformerConfig, rows: int, ranks: Ranks, *, in_float32: bool = False) -> Table:
    start = Start("normal", 0.0, config.init_method_std)
    dtype = "float32" if in_float32 else config.params_dtype
    return Table((rows, config.hidden_size), dtype, start, ranks, is_exact=in_float32)


class Norm(Part):
    weight: Tensor

    def __init__(
        self, config: TransformerConfig, width: int, may_be_zero_centered: bool = True
    ) -> None:
        super().__init__()
        self.eps = config.layernorm_epsilon
        self.offset = float(config.layernorm_zero_centered_gamma and may_be_zero_centered)
        start = ZEROS if self.offset else ONES
        self.add_weight("weight", Weight((width,), config.params_dtype, start))


class ResidualNorm(Norm):
    """Adds the previous branch's update to the residual stream in place, and normalises the sum."""

    bias: Tensor | None

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, config.hidden_size)
        self.is_layer_norm = config.normalization == "LayerNorm"
        bias = Weight((config.hidden_size,), config.params_dtype)
        self.add_weight("bias", bias if self.is_layer_norm else None)

    def forward(self, residual: Tensor, update: Projection = (None, None)) -> Tensor:
        settings = self.eps, self.is_layer_norm, self.offset or None
        values, bias = update
        return add_norm(residual, values, bias, self.weight, self.bias, *settings)


class Branch(Part):
    """A pre-norm residual branch. `forward(x, step)` turns `input_norm`'s output into an update.

    Over several ranks, each computes some columns of the first projection, and the last sums them.
    """

    # Its attribute in a decoder layer, and so a part of its keys in saved state dicts.
    key: ClassVar[str]
    # Attention can forget its last tokens by overwriting them. A recurrent state cannot.
    can_rewind: ClassVar[bool] = True
    works_row_by_row: ClassVar[bool] = False  # no token sees another
    input_norm: Any

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__()
        self.config, self.layer_number, self.ranks = config, layer_number, ranks_of(config)
        self.input_norm = ResidualNorm(config)
        self.output_norm = ResidualNorm(config) if config.post_branch_norm else None
        self.multiplier = config.residual_multiplier

    @property
    def stands_beside(self) -> bool:
        """Whether it shares the input of the branch before it, and adds to that one's update."""
        return self.input_norm is None

    def finish(self, update: Projection, beside: Projection) -> Projection:
        """From what `forward` returned to what the residual stream gains."""
        if self.output_norm is not None:
            update = self.output_norm(with_bias(update)), None
        if self.multiplier == 1 and not self.stands_beside:
            return update
        return rescale(*update, self.multiplier, addend=with_bias(beside)), None

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        raise NotImplementedError

    def cache_shapes(self, slots: int, pages: int, length: int) -> CacheShapes:
        """Of what the branch remembers. A fresh sequence reads none of it."""
        return []

    def cache_key(self, layer: int) -> CacheKey:
        return (layer, self.key) if self.stands_beside else layer

    def shares_of(self, sections: Sections) -> list[range]:
        """This rank's even part of each."""
        sizes, ends = sections.sizes, accumulate(sections.sizes)
        return [self.ranks.share_of(n, start=end - n) for n, end in zip(sizes, ends, strict=True)]

    def first_start(self) -> Start:
        return Start("normal", 0.0, self.config.init_method_std)

    def last_start(self, branches_per_layer: int = 2) -> Start:
        """The residual stream's variance must not grow with depth."""
        branches = branches_per_layer * self.config.num_layers
        return Start("normal", 0.0, self.config.init_method_std / branches**0.5)

    def first_projection(
        self, sections: Sections, columns: list[range], has_bias: bool, start: Start | None = None
    ) -> Linear:
        shape, dtype = (self.config.hidden_size, sum(sections.sizes)), self.config.params_dtype
        start = start or self.first_start()
        return Linear(
            shape, dtype, start, self.ranks, has_bias=has_bias, columns=columns, sections=sections
        )

    def last_projection(self, width: int, has_bias: bool, branches_per_layer: int = 2) -> Linear:
        shape, start = (width, self.config.hidden_size), self.last_start(branches_per_layer)
        return Linear(shape, self.config.params_dtype, start, self.ranks, has_bias=has_bias)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else rescale(x, None, factor)
