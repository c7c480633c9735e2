"""Embedding layers for Paddle, on one device or split over ranks."""

from ._embedding import Embedding, embedding
from ._tensor_parallel import TensorParallelEmbedding
from ._weights import Weights

__all__ = ["Embedding", "TensorParallelEmbedding", "Weights", "embedding"]
