"""What runs on a robot's own computer. It needs only NumPy, SciPy, msgpack and websockets."""
