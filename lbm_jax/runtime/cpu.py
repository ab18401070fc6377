"""All the tuning that is only for CPUs: the memory allocator, and the forms of matmul that XLA runs fastest there."""

import ctypes
import importlib.util
import platform
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float, Float32

from lbm_jax.runtime import devices

# The options of mallopt, from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8
_LARGE_IMAGES = 96  # Pixels a side.


class OutputFirst(NamedTuple):
    """Holds a transposed kernel, for a matmul with few rows.

    XLA streams a matmul's left side and repacks its right one, so the kernel goes left.
    """

    matrix: Float[Array, "outputs inputs"]


def keep_freed_memory(image_size: int) -> None:
    """Stops malloc from mapping and unmapping a step's scratch memory, which costs millions of page faults a step.

    It changes the whole process, and nothing where JAX could use an accelerator. Call it before JAX starts its threads,
    since only the first arena can hold large blocks. A model of small images is left alone: in one arena, among all
    that the compiler has freed, its loader is three times as slow.
    """
    if image_size < _LARGE_IMAGES:
        return
    plugins = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] == "glibc" and (not plugins or jax.config.values["jax_platforms"] == "cpu"):
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


def for_few_rows(kernel: Float[Array, "inputs outputs"]) -> Float[Array, "inputs outputs"] | OutputFirst:
    """Returns an inference kernel in the form that `matmul` is fastest with, for a handful of rows."""
    return OutputFirst(kernel.T) if jax.default_backend() == "cpu" and kernel.dtype == jnp.float32 else kernel


def matmul(
    rows: Float[Array, "rows inputs"], kernel: Float[Array, "inputs outputs"] | OutputFirst, dtype: object
) -> Float32[Array, "rows outputs"] | None:
    """Returns `rows @ kernel`, computed in `dtype`, or None where the ordinary matmul is as fast."""
    if isinstance(kernel, OutputFirst):  # The barriers keep XLA from exchanging the sides again.
        columns = jax.lax.optimization_barrier(rows.T.astype(kernel.matrix.dtype))
        return jax.lax.optimization_barrier(kernel.matrix @ columns).T
    if dtype == "bfloat16" and devices.platform() == "cpu":
        spare = len(rows) == 1  # For a single row, XLA would first copy the kernel to float32.
        return _bfloat16_matmul(jnp.pad(rows.astype(jnp.bfloat16), ((0, int(spare)), (0, 0))), kernel)[: len(rows)]
    return None


def matmul_by_image(
    patches: Float[Array, "images patches inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "images patches outputs"]:
    """Does one matmul for each image. As a single thin one, the kernel's gradient is a sixth of a CPU's step."""
    return patches @ jnp.broadcast_to(kernel, (len(patches), *kernel.shape))


@jax.custom_vjp
def _bfloat16_matmul(
    rows: BFloat16[Array, "rows inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float32[Array, "rows outputs"]:
    """Computes a bfloat16 matmul whose gradients also use the CPU's bfloat16 instructions.

    XLA uses them only for a float32 result, and a left side that is not transposed. JAX's own gradient of this matmul
    would have neither.
    """
    return _matmul("ri,io->ro", rows, kernel)


def _bfloat16_gradients(factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    rows, kernel = factors
    columns = jnp.concatenate([half.T for half in jnp.array_split(rows, 2, axis=1)])  # XLA folds a plain `.T` back in.
    for_rows = _matmul("ro,io->ri", gradient, kernel)
    for_kernel = _matmul("ir,ro->io", columns, gradient)
    return for_rows.astype(rows.dtype), for_kernel.astype(kernel.dtype)


def _matmul(axes: str, left: Array, right: Array) -> Float32[Array, "first second"]:
    return jnp.einsum(axes, left.astype(jnp.bfloat16), right.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


_bfloat16_matmul.defvjp(lambda rows, kernel: (_bfloat16_matmul(rows, kernel), (rows, kernel)), _bfloat16_gradients)
