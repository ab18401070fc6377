"""What the devices at hand are good at."""

import contextlib
import contextvars
import functools
import importlib.util
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

from lbm_jax.errors import LbmError

# The makers' figures for dense bfloat16 matmuls, in operations a second. The first name that matches counts.
PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5e": 197e12,
    "TPU v5": 459e12,
    "TPU v6e": 918e12,
    "TPU v6 lite": 918e12,
}

EXTRAS = {"gpu": "cuda (or cuda12, for a driver older than 580)", "tpu": "tpu"}  # What installs JAX's support.

# They let a TPU gather weights and sum gradients while it computes, within a slice and between slices.
_TPU_OVERLAP_FLAGS = (
    "xla_enable_async_all_gather",
    "xla_tpu_enable_async_collective_fusion",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
    "xla_tpu_enable_async_collective_fusion_multiple_steps",
    "xla_tpu_overlap_compute_collective_tc",
    "xla_tpu_enable_data_parallel_all_reduce_opt",
    "xla_tpu_data_parallel_opt_different_sized_ops",
)

_assumed = contextvars.ContextVar("platform", default="")


@contextlib.contextmanager
def assuming(name: str) -> Iterator[None]:
    """Builds the models within the block as on the platform `name`, a TPU or a recent GPU, which need not be there."""
    token = _assumed.set(name)
    try:
        yield
    finally:
        _assumed.reset(token)


def platform() -> str:
    """Returns the platform that models are built for: the assumed one, or else JAX's default backend."""
    return _assumed.get() or jax.default_backend()


def check_platform() -> None:
    """Raises if a launcher asked for an accelerator that JAX does not use. JAX would only log that, and use the CPU."""
    wanted = os.environ.get("LBM_PLATFORM")
    allowed = {"gpu": ["gpu"], "tpu": ["tpu"], "accelerator": ["gpu", "tpu"]}.get(wanted or "")
    if allowed and jax.default_backend() not in allowed:
        extra = " or ".join(EXTRAS[each] for each in allowed)
        raise LbmError(
            f"LBM_PLATFORM is {wanted}, and JAX would run on the {jax.default_backend()}. Run `make setup` with "
            f"EXTRA={extra}, or set LBM_PLATFORM={jax.default_backend()}."
        )


def overlap_tpu_collectives() -> None:
    """Sets libtpu's flags, except those that the user has set. It counts only before JAX first uses its devices."""
    if importlib.util.find_spec("libtpu"):
        own = os.environ.get("LIBTPU_INIT_ARGS", "")
        added = [f"--{name}=true" for name in _TPU_OVERLAP_FLAGS if not re.search(rf"{name}\b", own)]
        os.environ["LIBTPU_INIT_ARGS"] = " ".join([*added, own]).strip()


def overlap_gpu_collectives() -> None:
    """On several GPUs, chooses the level at which XLA pipelines collectives and hides their latency."""
    if jax.default_backend() == "gpu" and jax.device_count() > 1 and "JAX_OPTIMIZATION_LEVEL" not in os.environ:
        jax.config.update("jax_optimization_level", "O1")


def compute_dtype(choice: str) -> str:
    """Resolves `auto` to bfloat16 where the device has instructions for it, and otherwise to float32.

    Without those instructions, bfloat16 would only add conversions.
    """
    if choice != "auto":
        return choice
    native = _assumed.get() or platform() == "tpu" or is_ampere_or_later() or "avx512_bf16" in cpu_flags()
    return "bfloat16" if native else "float32"


def is_ampere_or_later() -> bool:
    """Returns whether the device is an NVIDIA GPU of compute capability 8 or more."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


@functools.cache
def cpu_flags() -> tuple[str, ...]:
    """Returns the CPU's feature flags, or none if the model does not run on the CPU or the system does not say."""
    info = Path("/proc/cpuinfo")
    if jax.default_backend() != "cpu" or not info.exists():
        return ()
    lines = (line for line in info.read_text().splitlines() if line.startswith(("flags", "Features")))
    return tuple(next(lines, "").partition(":")[2].split())


@functools.cache
def peak_flops(dtype: str) -> float:
    """Returns one device's peak FLOP/s: its maker's figure if known, or else the best rate of a timed large matmul."""
    device = jax.local_devices()[0]
    for name, peak in PEAKS.items():
        if name in device.device_kind:
            return peak
    side = 1024 if device.platform == "cpu" else 8192
    matrix = jnp.ones((side, side), dtype)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        jnp.matmul(matrix, matrix, preferred_element_type=jnp.float32).block_until_ready()
        seconds.append(time.perf_counter() - start)
    # Virtual devices share one CPU.
    return 2 * side**3 / min(seconds) / (jax.local_device_count() if device.platform == "cpu" else 1)
