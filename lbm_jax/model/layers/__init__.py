"""Layers that the DiT and the encoders share."""
