"""Image encoders: `base` is the interface, `choice` picks one for a config, and each other file is one of them."""
