"""The policy folder, and inference from it."""
