"""Policies as ONNX: writing them from JAX, and running them without it."""
