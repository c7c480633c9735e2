"""What each op computes, in plain NumPy: slow, obvious, and sharing no logic with the kernels."""

from fastdeploy.reference import (
    attention,
    decode,
    embedding_training,
    mamba,
    probabilities,
    sampling,
    speculation,
)
from fastdeploy.reference.attention import *  # noqa: F403
from fastdeploy.reference.decode import *  # noqa: F403
from fastdeploy.reference.embedding import embedding_gather
from fastdeploy.reference.embedding_training import *  # noqa: F403
from fastdeploy.reference.mamba import *  # noqa: F403
from fastdeploy.reference.padding import (
    get_padding_offset,
    rebuild_padding,
    speculate_get_padding_offset,
)
from fastdeploy.reference.probabilities import *  # noqa: F403
from fastdeploy.reference.sampling import *  # noqa: F403
from fastdeploy.reference.speculation import *  # noqa: F403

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
