"""RLDS reading and writing, sources, mixtures and batches."""
