"""Every op. Each runs on its tensors' device, and returns tensors of their framework."""

from fastdeploy.ops.gpu.embedding import embedding_gather
from fastdeploy.ops.gpu.padding import (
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
