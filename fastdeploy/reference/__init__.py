"""What each op computes, in plain NumPy: slow, obvious, and sharing no logic with the kernels."""

from fastdeploy.reference.embedding import embedding_gather
from fastdeploy.reference.padding import (
    get_padding_offset,
    rebuild_padding,
    speculate_get_padding_offset,
)

__all__ = [
    "embedding_gather",
    "get_padding_offset",
    "rebuild_padding",
    "speculate_get_padding_offset",
]
