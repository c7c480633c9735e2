"""`fastdeploy.ops.gpu`, at the path from which FastDeploy's code imports its ops."""

from ...ops.gpu import *  # noqa: F403
from ...ops.gpu import __all__ as __all__
