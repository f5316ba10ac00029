"""The plain reference backend, which the others are tested against."""

from .backend import TorchBackend

__all__ = ["TorchBackend"]
