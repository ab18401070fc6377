"""`lbm init`: a first robot file, from what a dataset says of itself."""
