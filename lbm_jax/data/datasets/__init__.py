"""Episodes as they are stored, in any format, and the index that gives random access to them."""
