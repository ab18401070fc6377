"""Keeps compiled code on disk, so that a restart or another run of the same shapes skips the compiler."""

import contextlib
import os
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from lbm_jax.io import buckets, cache
from lbm_jax.runtime import distributed
from lbm_jax.runtime.devices import cpu_flags

_SUFFIX = "-cache"


def keep_compiled_code() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has given JAX a folder already.

    Code for one CPU can crash another, so each kind of CPU has its own folder.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _use(cache.place("compiled", cpu_flags()).resolve())


class SharedCode:
    """Gives all of a job's hosts the same compiled code. JAX itself writes it only to process 0's disk.

    Every process must make it, before the train step compiles. A folder that the user has given JAX is left alone.
    """

    def __init__(self, run_id: str) -> None:
        self._folder = cache.place("compiled", [cpu_flags(), run_id]).resolve()
        remote = cache.in_bucket(cache.place("compiled", [cpu_flags(), run_id]))
        on_gpus = jax.default_backend() == "gpu"
        is_ours = Path(jax.config.values["jax_compilation_cache_dir"] or "").parent == self._folder.parent
        self._remote = None
        if not (jax.process_count() > 1 and is_ours and (remote or on_gpus)):
            return
        self._remote = remote
        self._pushed = {name for name in buckets.list_folder(remote)[0] if name.endswith(_SUFFIX)} if remote else set()
        if remote:
            buckets.download({remote / name: self._folder / name for name in self._pushed - self._names()})
        _use(self._folder)
        if on_gpus:  # They tune kernels together, so those that compile would wait for ever for one that does not.
            distributed.wait_for_all("compiled")
            everywhere = set.intersection(*(set(each.split()) for each in distributed.gather(" ".join(self._names()))))
            for name in self._names() - everywhere:
                (self._folder / name).unlink(missing_ok=True)

    def push(self) -> None:
        """Uploads the code that the cache's bucket lacks, if it has one."""
        if self._remote:
            new = {name for name in self._names() - self._pushed if _is_whole(self._folder / name)}
            buckets.upload({self._remote / name: self._folder / name for name in new})
            self._pushed |= new

    def _names(self) -> set[str]:
        return {path.name for path in self._folder.glob(f"*{_SUFFIX}")}


def _use(folder: Path) -> None:
    with contextlib.suppress(OSError):  # The folder may be new, read-only, or under another process's check.
        _remove_damaged(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    reset_cache()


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
