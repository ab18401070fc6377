"""Turns datasets into batches: a dataset stores episodes, a source maps them to a robot, a mixture weights sources."""
