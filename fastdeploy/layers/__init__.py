"""Embedding layers for Paddle, on one device or split over ranks."""

from fastdeploy.layers._embedding import Embedding, embedding
from fastdeploy.layers._tensor_parallel import TensorParallelEmbedding
from fastdeploy.layers._weights import Weights

__all__ = ["Embedding", "TensorParallelEmbedding", "Weights", "embedding"]
