"""The residual branch that attention, the MLP and the mixer each are."""

from __future__ import annotations

from typing import ClassVar, TypeAlias

from .._binding import Tensor
from ..devices import Ranks
from ..ops.gpu.for_layers import add_norm, rescale
from ._config import TransformerConfig, ranks_of
from ._matrices import Linear, Projection, Table, with_bias
from ._part import ONES, ZEROS, Part, Sections, Start, Weight

# The shape of each tensor in a branch's cache, and its dtype if that is not the model's.
CacheShapes: TypeAlias = list[tuple[list[int], str | None]]


def table(config: TransformerConfig, rows: int, ranks: Ranks) -> Table:
    start = Start("normal", 0.0, config.init_method_std)
    return Table((rows, config.hidden_size), config.params_dtype, start, ranks)


class Norm(Part):
    weight: Tensor

    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.eps, self.offset = (
            config.layernorm_epsilon,
            float(config.layernorm_zero_centered_gamma),
        )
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

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__()
        self.config, self.layer_number, self.ranks = config, layer_number, ranks_of(config)
        self.input_norm = ResidualNorm(config)
        self.output_norm = ResidualNorm(config) if config.post_branch_norm else None
        self.multiplier = config.residual_multiplier

    def finish(self, update: Projection) -> Projection:
        """From what `forward` returned to what the residual stream gains."""
        if self.output_norm is not None:
            update = self.output_norm(with_bias(update)), None
        return update if self.multiplier == 1 else (rescale(*update, self.multiplier), None)

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        raise NotImplementedError

    def cache_shapes(self, slots: int, pages: int, length: int) -> CacheShapes:
        """Of what the branch remembers. A fresh sequence reads none of it."""
        return []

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
