"""Every op. Each runs on its tensors' device, and returns tensors of their framework."""

from fastdeploy.ops.gpu import (
    attention,
    decode,
    embedding_training,
    mamba,
    probabilities,
    sampling,
    speculation,
)
from fastdeploy.ops.gpu.attention import *  # noqa: F403
from fastdeploy.ops.gpu.decode import *  # noqa: F403
from fastdeploy.ops.gpu.embedding import embedding_gather
from fastdeploy.ops.gpu.embedding_training import *  # noqa: F403
from fastdeploy.ops.gpu.mamba import *  # noqa: F403
from fastdeploy.ops.gpu.padding import (
    get_padding_offset,
    rebuild_padding,
    speculate_get_padding_offset,
)
from fastdeploy.ops.gpu.probabilities import *  # noqa: F403
from fastdeploy.ops.gpu.sampling import *  # noqa: F403
from fastdeploy.ops.gpu.speculation import *  # noqa: F403

__all__ = [
    "embedding_gather",
    "get_padding_offset",
    "rebuild_padding",
    "speculate_get_padding_offset",
]
__all__ += attention.__all__
__all__ += decode.__all__
__all__ += embedding_training.__all__
__all__ += mamba.__all__
__all__ += speculation.__all__
__all__ += probabilities.__all__
__all__ += sampling.__all__
