"""The embedding and the stack of layers, on packed tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from .._binding import Tensor
from ..devices import Ranks
from ..ops.gpu.for_layers import rescale
from ._branch import Branch, ResidualNorm, scaled, table
from ._config import TransformerConfig, ranks_of
from ._matrices import Projection
from ._part import Part
from ._rotary import Rotary
from ._step import Step

# Picks the rows that a step needs at its end.
Keep: TypeAlias = Callable[[Tensor], Tensor]


class Embedding(Part):
    def __init__(self, config: TransformerConfig, vocab_size: int, positions: int | None) -> None:
        super().__init__()
        self.word_embeddings = table(config, vocab_size, ranks_of(config))
        self.position_embeddings = table(config, positions, Ranks()) if positions else None
        self.multiplier = config.embedding_multiplier

    def forward(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """The words' rows, and the positions' rows, which the decoder's first norm adds."""
        words, learned = (
            scaled(self.word_embeddings(ids), self.multiplier),
            self.position_embeddings,
        )
        return words, None if learned is None else learned(positions)


class DecoderLayer(Part):
    """Attention or its like and then an MLP in a GPT; a single branch in a MambaModel."""

    def __init__(
        self, config: TransformerConfig, layer_number: int, branches: Sequence[type[Branch]]
    ) -> None:
        super().__init__()
        self.layer_number = layer_number
        for branch in branches:
            setattr(self, branch.key, branch(config, layer_number))

    def forward(
        self, residual: Tensor, update: Projection, step: Step, keep: Keep | None = None
    ) -> Projection:
        """A branch's update is added by the next branch's norm, which saves a pass over both."""
        for branch in self.children():
            if not branch.stands_beside:
                x, update = branch.input_norm(residual, update), (None, None)
            if keep and branch.works_row_by_row:
                x = keep(x)
            update = branch.finish(branch(x, step), update)
        return update


class Decoder(Part):
    def __init__(
        self,
        config: TransformerConfig,
        layout: Sequence[Sequence[type[Branch]]],
        rotaries: Mapping[str, Rotary],
        post_process: bool,
    ) -> None:
        super().__init__()
        self.layers = [
            DecoderLayer(config, number, branches) for number, branches in enumerate(layout, 1)
        ]
        self.final_norm = ResidualNorm(config) if post_process else None
        self.rotaries, self.fp32_residual = rotaries, config.fp32_residual_connection

    def forward(
        self, hidden: Tensor, added: Tensor | None, step: Step, keep: Keep | None = None
    ) -> Tensor:
        """From `hidden + added`, [T, hidden_size], to the same shape, or to the rows that `keep`
        picks. The last MLP then skips the others. It overwrites `hidden`."""
        for kind, rotary in self.rotaries.items():
            step.rotations[kind] = rotary(step)
        widens = self.fp32_residual and step.device.is_gpu  # on the CPU all is float32
        residual = rescale(hidden, None, widen=True) if widens else hidden
        update: Projection = added, None
        for number, layer in enumerate(self.layers, 1):
            step.layer = number
            if keep and number == len(self.layers) and [*layer.children()][-1].works_row_by_row:
                update = layer(residual, update, step, keep)
                residual, keep = keep(residual), None
            else:
                update = layer(residual, update, step)
        if self.final_norm is None:
            return residual + rescale(*update, widen=widens)
        normed = self.final_norm(residual, update)
        return keep(normed) if keep else normed
