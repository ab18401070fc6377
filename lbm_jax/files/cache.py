"""The cache of things that can be computed again: indexes, statistics and text embeddings."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lbm_jax.files import atomic
from lbm_jax.files.paths import local_path


def root() -> Path:
    if configured := os.environ.get("LBM_CACHE"):
        return local_path(configured, "LBM_CACHE: ")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lbm_jax"


def digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def entry(kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, filled by `build` the first time. The key must hold everything the content depends on."""
    path = root() / kind / digest(key)
    if not path.is_dir():
        with atomic.creating_folder(path) as scratch:
            build(scratch)
    return path
