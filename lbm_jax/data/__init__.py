"""From datasets to batches: a dataset stores episodes, a source maps them to a robot, and a mixture weighs sources."""
