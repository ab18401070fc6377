"""The `lbm` command. Command modules import the library inside `run`, so that `--help` is instant."""
