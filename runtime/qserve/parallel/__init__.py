"""Tensor parallelism: rank 0 runs the engine, and every rank runs each step on its share of the weights."""
