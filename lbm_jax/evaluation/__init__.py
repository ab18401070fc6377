"""Closed-loop rollouts and their statistics."""
