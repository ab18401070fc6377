"""On a CPU, XLA takes a step's scratch memory from malloc, which by default maps and unmaps it every time."""

import ctypes
import importlib.util
import platform

import jax

from lbm_jax.model.config import ModelConfig

# From glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8
_LARGE_IMAGES = 96  # Pixels a side.


def keep_freed_memory(model: ModelConfig) -> None:
    """Spares a model millions of page faults a step. It changes the whole process, and nothing where JAX could
    use an accelerator. Call it before JAX starts its threads, since only the first arena can hold large blocks.

    A small model is left alone: in one arena, among all that the compiler has freed, its loader is three times as slow.
    """
    if model.image.size < _LARGE_IMAGES:
        return
    plugins = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] == "glibc" and (not plugins or jax.config.values["jax_platforms"] == "cpu"):
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
