"""Improves a policy from its own rollouts: `lbm improve`."""
