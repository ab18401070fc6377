"""Finds the silent faults of a source, and writes them up as one HTML page."""
