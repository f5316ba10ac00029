"""Continuous batching over a paged KV cache. It knows a model only by its `Runner`."""
