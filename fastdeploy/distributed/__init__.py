"""Embeddings and sampling over the ranks of `paddle.distributed`."""

from fastdeploy.distributed.sampling import sample

__all__ = ["sample"]
