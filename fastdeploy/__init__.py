"""Kernels for the token path of LLM inference. The ops are in `fastdeploy.ops.gpu`."""
