"""The flow-matching DiT and its encoders, in Flax NNX."""
