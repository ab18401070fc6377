"""Keeps compiled code on disk, so that a restart or another run of the same shapes skips the compiler."""

import contextlib
import os
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable

from lbm_jax.io import cache
from lbm_jax.runtime.devices import cpu_flags


def keep_compiled_code() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has given JAX a folder already.

    Code for one CPU can crash another, so each kind of CPU has its own folder.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache.place("compiled", cpu_flags()).resolve()
        with contextlib.suppress(OSError):  # The folder may be new, read-only, or under another process's check.
            _remove_damaged(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))


def _remove_damaged(folder: Path) -> None:
    """Removes damaged files among those changed since the last check. JAX neither syncs nor replaces them."""
    checked = folder / ".checked"
    since = checked.stat().st_mtime_ns if checked.exists() else 0
    started = folder / ".checking"
    started.touch()  # The times to compare must come from the file system's own clock.
    for path in folder.glob("*-cache"):
        if path.stat().st_ctime_ns >= since:
            with path.open("rb") as file:
                content = file.read()
                os.fsync(file.fileno())
            try:
                decompress_executable(content)
            except Exception:  # JAX takes zlib or one of two zstd libraries, whose errors share no base class.
                path.unlink()
    started.replace(checked)
