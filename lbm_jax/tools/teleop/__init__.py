"""Teleoperation from a browser, and its recordings."""
