"""Image and text encoders, and the pooling of their features into tokens."""
