"""Embodiments, geometry, statistics and the codec. No JAX."""
