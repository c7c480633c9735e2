"""Keeps a model in its own dtype when its caller is under `paddle.amp.auto_cast`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import paddle
from paddle.base.core import AmpLevel
from paddle.base.framework import _dygraph_tracer


def without_auto_cast() -> AbstractContextManager[object]:
    """On a GPU, auto_cast would give 16-bit products to kernels whose weights are float32."""
    # Paddle's own guard rebuilds its lists of ops each time, which would slow every step.
    tracer = _dygraph_tracer()
    if tracer is None or tracer._amp_level == AmpLevel.O0:
        return nullcontext()
    return paddle.amp.auto_cast(enable=False)
