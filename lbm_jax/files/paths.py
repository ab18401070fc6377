"""Paths as users write them."""

import os
from pathlib import Path

from lbm_jax.errors import LbmError


def local_path(text: str | os.PathLike[str], where: str = "") -> Path:
    """Expands `~` as a shell does, and refuses a URL. `where` starts the error's message."""
    if "://" in os.fspath(text):
        raise LbmError(f"{where}{text} is not a local path. Copy or mount it, and name that.")
    return Path(os.path.expanduser(text))  # Path.expanduser raises for an unknown user.
