"""The CPU backend: kernels that Python emits as LLVM IR, replayed from a table by native threads."""

from .backend import LlvmBackend

__all__ = ["LlvmBackend"]
