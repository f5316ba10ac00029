"""From a checkpoint to a recorded step: the spec, the weights and the one decoder."""
