"""A source: one dataset in the terms of one embodiment, with its filters and its held-out split."""
