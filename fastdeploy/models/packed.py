"""A model as the engine sees it: packed tokens in, hidden states and logits out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import paddle

from .._binding import Tensor
from .._binding.paddle_device import device_of, on_device
from .._binding.program import Program
from .._checks import check_choice, check_int
from ..layers.holder import Holder, Parameters, settle
from ._auto_cast import without_auto_cast
from ._config import TransformerConfig, attention_head_dim, ranks_of
from ._decoder import Decoder, Embedding
from ._mixer import MambaMixer
from ._parts import Branch, table
from ._rotary import Rotary
from ._split import check_split
from .step import Step

# With more, Python's share of a step is too small to matter, and Ctrl-C would have to wait.
_MOST_RECORDED_TOKENS = 64


@dataclass
class _Settled:
    """What a model may keep for as long as nobody changes it."""

    checked_at: object = None
    state: object = None
    programs: dict[object, Program] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Settled, ()  # a copy of the model has other weights


class PackedModel(Holder):
    def __init__(
        self,
        config: TransformerConfig,
        layout: Sequence[Sequence[type[Branch]]],
        vocab_size: int,
        max_sequence_length: int,
        *,
        pre_process: bool,
        post_process: bool,
        share_embeddings_and_output_weights: bool,
        position_embedding_type: str,
        rotary_base: float,
        rope_scaling: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        check_int("vocab_size", vocab_size, 1)
        check_int("max_sequence_length", max_sequence_length, 1)
        check_choice(
            "position_embedding_type", position_embedding_type, ("learned_absolute", "rope", "none")
        )
        check_split(config, {kind for kinds in layout for kind in kinds}, vocab_size)
        self.config, self.ranks = config, ranks_of(config)
        self.vocab_size, self.max_sequence_length = vocab_size, max_sequence_length
        self.pre_process, self.post_process = pre_process, post_process
        self.share_embeddings_and_output_weights = share_embeddings_and_output_weights
        self.position_embedding_type = position_embedding_type
        # Attention can forget its last tokens by overwriting them. A Mamba state cannot.
        self.can_rewind = not any(MambaMixer in branches for branches in layout)
        self._settled = _Settled()

        rotary = None
        if position_embedding_type == "rope":
            rotary = Rotary(attention_head_dim(config), rotary_base, rope_scaling)
        positions = max_sequence_length if position_embedding_type == "learned_absolute" else None
        # A last stage has no embedding to share, so it holds a copy.
        has_own_head = post_process and not (share_embeddings_and_output_weights and pre_process)
        with on_device("cpu" if config.use_cpu_initialization else paddle.get_device()):
            self.embedding = Embedding(config, vocab_size, positions) if pre_process else None
            self.decoder = Decoder(config, layout, rotary, post_process)
            self.output_layer = table(config, vocab_size, self.ranks) if has_own_head else None

    def device_name(self) -> str:
        return device_of(self.decoder.any_weight())

    def settle(self) -> object:
        """Call it before a step. It packs the weights that nobody holds.

        Returns a value that stays the same for as long as the model's results do, or None if that
        cannot be known.
        """
        settled = self._settled
        now = Parameters.latest_change, *self.decoder.layers
        if settled.state is None or settled.checked_at != now:
            settled.programs = {}
            settled.state, settled.checked_at = settle(self), now
        return settled.state

    def hidden_states(self, ids: Tensor, step: Step) -> Tensor:
        """[T, hidden_size] for T packed ids. It writes the step's caches."""
        if not self._can_record(ids, step):
            return self._embed_and_decode(ids, step)
        given = {name: value for name, value in vars(step).items() if paddle.is_tensor(value)}
        caches = [tensor for cache in step.caches.values() for tensor in cache]

        def on_symbols(ids: Tensor, *rest: Tensor) -> Tensor:
            pairs = zip(rest[len(given) :: 2], rest[len(given) + 1 :: 2], strict=True)
            fields = dict(zip(given, rest, strict=False))
            fields["caches"] = dict(zip(step.caches, pairs, strict=True))
            return self._embed_and_decode(ids, replace(step, **fields))

        inputs, programs, kind = (ids, *given.values(), *caches), self._settled.programs, (*given,)
        if kind not in programs:
            programs[kind] = Program(on_symbols, inputs)
        return programs[kind](*inputs)

    def logits(self, hidden: Tensor) -> Tensor:
        """This rank's columns of the vocabulary, `ranks.share_of(vocab_size)`, for each row."""
        assert self.post_process
        head = self.output_layer or self.embedding.word_embeddings  # type: ignore[union-attr]
        with without_auto_cast():
            return head.logits(hidden)

    def _embed_and_decode(self, ids: Tensor, step: Step) -> Tensor:
        assert self.embedding is not None
        with without_auto_cast():
            return self.decoder(*self.embedding(ids, step.positions), step)

    def _can_record(self, ids: Tensor, step: Step) -> bool:
        """Mixers, masks, collectives and a GPU's products also call ops that are not ours."""
        return (
            self.can_rewind
            and self.post_process
            and self.ranks.size == 1
            and step.hidden_keys is None
            and paddle.in_dynamic_mode()
            and ids.shape[0] <= _MOST_RECORDED_TOKENS
            and ids.place.is_cpu_place()
            and self._settled.state is not None
        )
