"""`python -m lbm_jax` is `lbm`."""

import sys

from lbm_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
