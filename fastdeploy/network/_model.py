"""A whole model: packed tokens in, hidden states and logits out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from .._binding import Tensor, dlpack
from .._checks import check_choice, check_int
from ..devices import Device, dtype_of
from ..ops.gpu import QuantizedWeight
from ..ops.gpu.for_layers import rescale
from ._attention import SelfAttention
from ._branch import Branch, table
from ._config import TransformerConfig, attention_head_dim, ranks_of
from ._decoder import Decoder, Embedding, Keep
from ._delta_net import GatedDeltaNet
from ._experts import MixtureOfExperts
from ._mixer import MambaMixer
from ._mlp import MLP
from ._part import Part, Weight
from ._rotary import LongRotary, Rotary
from ._step import CacheKey, Caches, Step
from ._stored import matrix_of

_MOST_LOADING_THREADS = 4  # each holds a weight or two besides the model
# By their symbols in a model's layout.
BRANCHES: Mapping[str, type[Branch]] = {
    "M": MambaMixer,
    "D": GatedDeltaNet,
    "*": SelfAttention,
    "-": MLP,
    "E": MixtureOfExperts,
}


@dataclass(frozen=True)
class ModelSpec:
    """A model's description. The names are those of `GPTModel`'s and `MambaModel`'s arguments."""

    config: TransformerConfig
    vocab_size: int
    max_sequence_length: int
    hybrid_pattern: str | None = None  # a branch for each layer; None is attention and an MLP
    share_embeddings_and_output_weights: bool = False
    position_embedding_type: str = "none"
    rotary_base: float = 10000
    rope_scaling: Mapping[str, Any] | None = None
    pre_process: bool = True
    post_process: bool = True

    def __post_init__(self) -> None:
        check_int("vocab_size", self.vocab_size, 1)
        check_int("max_sequence_length", self.max_sequence_length, 1)
        kinds = "learned_absolute", "rope", "none"
        check_choice("position_embedding_type", self.position_embedding_type, kinds)
        for name in (
            "num_moe_experts",
            "mamba_layers",
            "mamba_beside_attention",
            "linear_attention_layers",
        ):
            if self.hybrid_pattern and getattr(self.config, name):
                raise ValueError(f"{name} is for a GPTModel")
        if (size := self.config.tensor_model_parallel_size) > 1 and not self._can_split(size):
            sizes = ", ".join(str(each) for each in range(1, 65) if self._can_split(each))
            raise ValueError(
                f"this model's heads cannot be split over {size} ranks, only over {sizes}"
            )

    @property
    def layout(self) -> Sequence[str]:
        """The symbols of each layer's branches."""
        config = self.config
        mixers = dict.fromkeys(config.linear_attention_layers, "D")
        mixers |= dict.fromkeys(config.mamba_layers, "*M" if config.mamba_beside_attention else "M")
        return self.hybrid_pattern or [
            mixers.get(index, "*")
            + ("E" if config.num_moe_experts and index not in config.dense_layers else "-")
            for index in range(config.num_layers)
        ]

    @property
    def short_context(self) -> int | None:
        """With LongRoPE, all tokens of a sequence that is longer than this have other angles."""
        scaling = self.rope_scaling if self.position_embedding_type == "rope" else None
        is_long = scaling and scaling.get("rope_type") == "longrope"
        return scaling.get("original_max_position_embeddings") if scaling and is_long else None

    @property
    def position_limit(self) -> float:
        """Positions from this one on have no right embedding or angles."""
        is_learned = self.position_embedding_type == "learned_absolute" and self.pre_process
        return self.max_sequence_length if is_learned or self.short_context else math.inf

    def rotaries(self) -> dict[str, Rotary]:
        """By the `rotary_kind` of the attention that uses each."""
        if self.position_embedding_type != "rope":
            return {}
        width = int(attention_head_dim(self.config) * self.config.rotary_percent)
        full, short = (width, self.rotary_base, self.rope_scaling), self.short_context
        kinds = {
            "full": LongRotary(*full, short, self.max_sequence_length) if short else Rotary(*full)
        }
        if base := self.config.windowed_rotary_base:
            kinds["windowed"] = Rotary(width, base, None)
        return kinds

    def _can_split(self, size: int) -> bool:
        kinds = (BRANCHES[symbol] for symbol in set("".join(self.layout)))
        return size <= self.vocab_size and all(kind.can_split(self.config, size) for kind in kinds)


class Model(Part):
    """It has no arrays until `load`. From then on nothing changes it, so steps can be recorded."""

    is_fixed = True
    device: Device

    def __init__(self, spec: ModelSpec, branches: Mapping[str, type[Branch]] = BRANCHES) -> None:
        super().__init__()
        config, positions = spec.config, spec.position_embedding_type
        self.spec, self.config, self.ranks = spec, config, ranks_of(config)
        self.vocab_size, self.max_sequence_length = spec.vocab_size, spec.max_sequence_length
        self.logit_scaling = config.logits_multiplier, config.final_logit_softcapping or 0.0
        learned = spec.max_sequence_length if positions == "learned_absolute" else None
        layout = [[branches[symbol] for symbol in layer] for layer in spec.layout]
        # A last stage has no embedding to share, so it holds a copy.
        is_tied = spec.share_embeddings_and_output_weights and spec.pre_process
        has_own_head = spec.post_process and not is_tied

        self.embedding = Embedding(config, spec.vocab_size, learned) if spec.pre_process else None
        self.decoder = Decoder(config, layout, spec.rotaries(), spec.post_process)
        self.output_layer = table(config, spec.vocab_size, self.ranks) if has_own_head else None

    def hidden_states(self, ids: Tensor, step: Step, *keep: Keep) -> Tensor:
        """[T, hidden_size] for T packed ids, or the rows that `keep` picks. It writes caches."""
        assert self.embedding is not None
        return self.decoder(*self.embedding(ids, step.positions), step, *keep)

    def logits(self, hidden: Tensor) -> Tensor:
        """This rank's columns of the vocabulary, `ranks.share_of(vocab_size)`, for each row."""
        head = self.output_layer or self.embedding.word_embeddings  # type: ignore[union-attr]
        logits = head.multiply(hidden)
        return (
            logits if self.logit_scaling == (1, 0) else rescale(logits, None, *self.logit_scaling)
        )

    def branches(self) -> Iterator[tuple[int, Branch]]:
        """Each with its layer's place, from 1."""
        for number, layer in enumerate(self.decoder.layers, 1):
            parts = (part for _, part in layer.named_sublayers())
            yield from ((number, part) for part in parts if isinstance(part, Branch))

    @property
    def can_rewind(self) -> bool:
        return all(branch.can_rewind for _, branch in self.branches())

    @property
    def dtype(self) -> str:
        return dtype_of(next(self.branches())[1].input_norm.weight)

    def cache_shapes(
        self, slots: int, length: int, blocks: int | None = None
    ) -> dict[CacheKey, list[tuple[list[int], str]]]:
        """Keys and values get `length` tokens for each slot, or for each of `blocks` if paged."""
        own_dtype = self.dtype
        return {
            branch.cache_key(number): [(shape, dtype or own_dtype) for shape, dtype in shapes]
            for number, branch in self.branches()
            if (shapes := branch.cache_shapes(slots, slots if blocks is None else blocks, length))
        }

    def new_caches(self, slots: int, length: int, blocks: int | None = None) -> Caches:
        shapes, device = self.cache_shapes(slots, length, blocks), self.device
        return {n: tuple(device.empty(*each) for each in shapes[n]) for n in shapes}

    def named_weights(self) -> Iterator[tuple[str, Part, str, Weight]]:
        """Each one's name in a state dict, the part that has it, its attribute, and its form."""
        for path, part in self.named_sublayers():
            for leaf, weight in getattr(part, "weights", {}).items():
                yield f"{path}.{leaf}", part, leaf, weight

    def load(self, device: Device, read: Callable[[str], NDArray[Any] | QuantizedWeight]) -> None:
        """`read(name)` gives this rank's share of a weight, in any float dtype or quantized."""
        self.device = device

        def load_one(name: str, part: Part, leaf: str, weight: Weight) -> None:
            setattr(part, leaf, prepared(read(name), weight, device, self.config))

        # The largest first, since their temporary copies then come on top of the least.
        weights = sorted(self.named_weights(), key=lambda each: -math.prod(each[3].shape))
        # A GPU's tensors belong to the stream of the thread that makes them.
        if device.is_gpu or (count := min(dlpack.num_threads(), _MOST_LOADING_THREADS)) == 1:
            for each in weights:
                load_one(*each)
            return
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(load_one, *zip(*weights, strict=True)))

    def arrays(self) -> dict[str, Callable[[], NDArray[Any]]]:
        """By name, a function that reads each weight back."""
        return {
            name: functools.partial(_read, getattr(part, leaf), self.device, weight.output_axis)
            for name, part, leaf, weight in self.named_weights()
        }


def prepared(
    array: NDArray[Any] | QuantizedWeight, weight: Weight, device: Device, config: TransformerConfig
) -> Any:
    """What a part holds for a weight with these values."""
    if isinstance(array, QuantizedWeight):
        return matrix_of(array, device, weight.dtype)
    if weight.output_axis is None:
        return device.upload(array, weight.dtype)
    is_rounded = config.cpu_bfloat16_products and not (device.is_gpu or weight.is_exact)
    dtype = "bfloat16" if is_rounded else weight.dtype
    return matrix_of(array.T if weight.output_axis == 1 else array, device, dtype)


def _read(held: Any, device: Device, output_axis: int | None) -> NDArray[Any]:
    if output_axis is None:
        return device.download(held)
    return held.read().T if output_axis == 1 else held.read()
