"""Keeps compiled code on disk, so that a restart or another run of the same shapes skips the compiler."""

import contextlib
import os
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable

from lbm_jax.io import buckets, cache
from lbm_jax.runtime.devices import cpu_flags

_SUFFIX = "-cache"


def keep_compiled_code() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has given JAX a folder already.

    Code for one CPU can crash another, so each kind of CPU has its own folder.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = _own_folder()
        with contextlib.suppress(OSError):  # The folder may be new, read-only, or under another process's check.
            _remove_damaged(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))


class SharedCode:
    """Passes a run's compiled code through the cache's bucket, if it has one. JAX keeps it only on process 0's disk."""

    def __init__(self, run_id: str) -> None:
        self._folder = _own_folder()
        is_used = jax.config.values["jax_compilation_cache_dir"] == str(self._folder)
        self._remote = cache.in_bucket(cache.place("compiled", [cpu_flags(), run_id])) if is_used else None
        self._known: set[str] = set()
        if self._remote:
            names = [name for name in buckets.list_folder(self._remote)[0] if name.endswith(_SUFFIX)]
            absent = [name for name in names if not (self._folder / name).exists()]
            buckets.download({self._remote / name: self._folder / name for name in absent})
            self._known = {path.name for path in self._folder.glob(f"*{_SUFFIX}")}

    def push(self) -> None:
        """Uploads what has been compiled since this object was made."""
        if self._remote:
            new = [
                path for path in self._folder.glob(f"*{_SUFFIX}") if path.name not in self._known and _is_whole(path)
            ]
            buckets.upload({self._remote / path.name: path for path in new})
            self._known |= {path.name for path in new}


def _own_folder() -> Path:
    return cache.place("compiled", cpu_flags()).resolve()


def _is_whole(path: Path) -> bool:
    with path.open("rb") as file:
        content = file.read()
        os.fsync(file.fileno())
    try:
        decompress_executable(content)
    except Exception:  # JAX takes zlib or one of two zstd libraries, whose errors share no base class.
        return False
    return True


def _remove_damaged(folder: Path) -> None:
    """Removes damaged files among those changed since the last check. JAX neither syncs nor replaces them."""
    checked = folder / ".checked"
    since = checked.stat().st_mtime_ns if checked.exists() else 0
    started = folder / ".checking"
    started.touch()  # The times to compare must come from the file system's own clock.
    for path in folder.glob(f"*{_SUFFIX}"):
        if path.stat().st_ctime_ns >= since and not _is_whole(path):
            path.unlink()
    started.replace(checked)
