"""The measurements behind `qserve bench` and the benchmark suite."""
