"""The embedding and the stack of layers, on packed tokens."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import nn

from .._binding import Tensor
from .._binding.paddle_device import device_of
from ..distributed.ranks import Ranks
from ..layers.holder import Holder
from ..layers.matrices import Projection
from ._config import TransformerConfig, ranks_of
from ._parts import Branch, ResidualNorm, table, with_bias
from ._rotary import Rotary
from .step import Caches, Step


class Embedding(Holder):
    def __init__(self, config: TransformerConfig, vocab_size: int, positions: int | None) -> None:
        super().__init__()
        self.word_embeddings = table(config, vocab_size, ranks_of(config))
        self.position_embeddings = table(config, positions, Ranks()) if positions else None

    def forward(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """The words' rows, and the positions' rows, which the decoder's first norm adds."""
        learned = self.position_embeddings
        return self.word_embeddings(ids), None if learned is None else learned(positions)


class DecoderLayer(Holder):
    """Attention and then an MLP in a GPT; a single branch in a hybrid."""

    def __init__(
        self, config: TransformerConfig, layer_number: int, branches: Sequence[type[Branch]]
    ) -> None:
        super().__init__()
        self.layer_number = layer_number
        for branch in branches:
            self.add_sublayer(branch.key, branch(config, layer_number))

    def forward(self, residual: Tensor, update: Projection, step: Step) -> Projection:
        """A branch's update is added by the next branch's norm, which saves a pass over both."""
        for branch in self._sub_layers.values():
            update = branch(branch.input_norm(residual, update), step)
        return update


class Decoder(Holder):
    def __init__(
        self,
        config: TransformerConfig,
        layout: Sequence[Sequence[type[Branch]]],
        rotary: Rotary | None,
        post_process: bool,
    ) -> None:
        super().__init__()
        self.layers = nn.LayerList(
            DecoderLayer(config, number, branches) for number, branches in enumerate(layout, 1)
        )
        self.final_norm = ResidualNorm(config) if post_process else None
        self.rotary, self.fp32_residual = rotary, config.fp32_residual_connection
        self.input_tensor: Tensor | None = None

    def any_weight(self) -> Tensor:
        """A small one, to show the device and the dtype."""
        return next(self.layers[0].children()).input_norm.peek("weight")

    def new_caches(self, slots: int, length: int, blocks: int | None = None) -> Caches:
        """Keys and values get `length` tokens for each slot, or for each of `blocks` if paged."""
        return {
            branch.layer_number: cache
            for layer in self.layers
            for branch in layer.children()
            if (cache := branch.new_cache(slots, blocks or slots, length)) is not None
        }

    def forward(self, hidden: Tensor, added: Tensor | None, step: Step) -> Tensor:
        """From `hidden + added`, [T, hidden_size], to the same shape. It overwrites `hidden`."""
        weight = self.any_weight()
        if self.rotary is not None:
            step.rotation = self.rotary(step.positions, device_of(weight))
        widens = self.fp32_residual and weight.dtype != paddle.float32
        residual = hidden.astype("float32") if widens else hidden
        update: Projection = added, None
        for layer in self.layers:
            update = layer(residual, update, step)
        if self.final_norm is None:
            return residual + with_bias(*update).astype(residual.dtype)
        return self.final_norm(residual, update)
