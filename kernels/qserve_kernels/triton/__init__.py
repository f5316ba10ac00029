"""The GPU backend. docs/gpu.md describes its layout and kernels."""

from .backend import TritonBackend

__all__ = ["TritonBackend"]
