"""Embeddings and sampling over the ranks of `paddle.distributed`."""
