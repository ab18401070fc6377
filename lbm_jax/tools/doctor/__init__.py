"""First contact with a machine or a cluster: whether it computes rightly, and how fast. It needs no data or network."""
