"""Configs, the sharded train step, checkpoints and the loop."""
