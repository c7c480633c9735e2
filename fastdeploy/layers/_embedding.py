"""An embedding with PyTorch's meaning, whose table may be dense or sharded."""

from __future__ import annotations

import paddle

from .._binding import Tensor
from ..distributed.lookup_checks import check_ids, read_integer, read_options
from ..distributed.sharded_lookup import sharded_lookup
from ..distributed.sharded_tensor import ShardedTensor
from ..ops.gpu import embedding_renorm
from ..ops.gpu.lookup_gradient import gather


def embedding(
    ids: Tensor,
    weight: Tensor | ShardedTensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
) -> Tensor:
    """Looks up ids, as `torch.nn.functional.embedding` does.

    Args:
        ids: int32 or int64, of up to 7 dimensions. An id outside 0 to V - 1 raises ValueError.
        weight: [V, D] in float32, float16 or bfloat16. If it is sharded, every rank must call,
            each with its own ids.
        padding_idx: An id, -V to V - 1, whose row gets no gradient. The row is still returned.
        max_norm: If given, each looked-up row with a greater norm is first scaled down to it, in
            `weight` itself.
        norm_type: The p of that norm.

    Returns:
        `ids.shape + [D]`.

    Example:
        >>> table = paddle.to_tensor([[6.0, 8.0], [0.0, 1.0]])
        >>> embedding(paddle.to_tensor([1, 0]), table, max_norm=5).tolist()
        [[0.0, 1.0], [3.0, 4.0]]
    """
    if isinstance(weight, ShardedTensor):
        return sharded_lookup(ids, weight, padding_idx, max_norm, norm_type)
    if not paddle.is_tensor(weight) and paddle.in_dynamic_mode():
        raise TypeError(f"embedding: weight must be a Paddle tensor, got {type(weight).__name__}")
    if weight.ndim != 2:
        raise ValueError(f"embedding: weight must be [V, D], got {list(weight.shape)}")
    rows = weight.shape[0]
    # Unpacked at once, since the bytecode tracer can turn a named tuple into a plain one.
    padding_idx, max_norm, norm_type = read_options(rows, padding_idx, max_norm, norm_type)
    ids = check_ids(ids, weight, rows)
    if max_norm is not None:
        embedding_renorm(ids, weight, max_norm, norm_type)
    return gather(ids, weight, 0, padding_idx)


class Embedding(paddle.nn.Layer):
    """A table and `embedding`'s options, as in `torch.nn.Embedding`.

    `weight` starts as standard normal values, with zeros in the padding row.
    `fastdeploy.distributed.shard_parameter` splits it over ranks.

    Example:
        >>> Embedding(10, 3, padding_idx=-1)(paddle.to_tensor([9])).tolist()
        [[0.0, 0.0, 0.0]]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
    ) -> None:
        super().__init__()
        self.num_embeddings = _read_size("num_embeddings", num_embeddings)
        self.embedding_dim = _read_size("embedding_dim", embedding_dim)
        self.padding_idx, self.max_norm, self.norm_type = read_options(
            self.num_embeddings, padding_idx, max_norm, norm_type
        )
        self.weight = self.create_parameter(
            [self.num_embeddings, self.embedding_dim],
            dtype=paddle.get_default_dtype(),
            default_initializer=paddle.nn.initializer.Normal(),
        )
        if self.padding_idx is not None:
            with paddle.no_grad():
                self.weight[self.padding_idx] = 0.0

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight, self.padding_idx, self.max_norm, self.norm_type)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, padding_idx={self.padding_idx}, "
            f"max_norm={self.max_norm}, norm_type={self.norm_type}"
        )


def _read_size(name: str, value: int) -> int:
    if (size := read_integer(f"Embedding: {name}", value)) < 1:
        raise ValueError(f"Embedding: {name} must be 1 or more, got {size}")
    return size
