"""Loads the compiled modules, or says how to get them."""

try:
    import fastdeploy_native as build
    from fastdeploy_native import dlpack
except ModuleNotFoundError as error:
    raise ImportError(
        "the kernels of fastdeploy-ops are not built in this environment. "
        "In the source folder run: pip install ."
    ) from error

__all__ = ["build", "dlpack"]
