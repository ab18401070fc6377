"""The saved policy folder, and inference from it."""
