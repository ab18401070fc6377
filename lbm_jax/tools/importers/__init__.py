"""Turns episodes from other formats, or from arrays, into RLDS."""
