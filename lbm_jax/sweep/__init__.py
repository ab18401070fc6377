"""Searches for a mixture's weights, and tests the best against the mixture that it began with."""
