"""The device mesh, and where batches and weights lie on it."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from lbm_jax.errors import LbmError

T = TypeVar("T")

DATA, FSDP = "data", "fsdp"
_SMALLEST_SPLIT = 2**14  # Values. Gathering a smaller array costs more than keeping a copy.


def make_mesh(fsdp: int, batch_size: int) -> Mesh:
    """Every device takes a share of the batch. Each group of `fsdp` devices holds one copy of the state."""
    devices = jax.device_count()
    if devices % fsdp:
        raise LbmError(f"fsdp ({fsdp}) must divide the number of devices ({devices}). Change --config.fsdp.")
    if batch_size % devices:
        raise LbmError(
            f"batch_size ({batch_size}) must be a multiple of the {devices} devices. Change --config.batch_size."
        )
    return jax.make_mesh((devices // fsdp, fsdp), (DATA, FSDP), (AxisType.Auto, AxisType.Auto))


def count_passes(mesh: Mesh, batch_size: int, microbatch: int) -> int:
    """The fewest equal passes over a device's share of the batch that each have at most `microbatch` samples."""
    share = batch_size // mesh.size
    return next(
        passes for passes in range(1, share + 1) if not share % passes and share // passes <= (microbatch or share)
    )


def mean_over_devices(mesh: Mesh, function: Callable[..., T]) -> Callable[..., T]:
    """Runs `function(whole, rows)` on each device: with all of `whole`, and that device's own rows of the batch.

    The devices then talk only before and after it. Left to itself, the compiler moves activations between them, sums
    gradients in every pass, and cannot always partition cuDNN's kernel.
    """

    def mean(whole: Any, rows: Any) -> T:
        own = function(whole, rows)
        return jax.lax.pmean(own, (DATA, FSDP)) if mesh.size > 1 else own  # It would still copy every gradient.

    specs = PartitionSpec(), PartitionSpec((DATA, FSDP))
    return jax.shard_map(mean, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """For every array of a batch: the first axis counts samples, or packs of images, as many for each device."""
    return NamedSharding(mesh, PartitionSpec((DATA, FSDP)))


def state_shardings(mesh: Mesh, shapes: Any) -> Any:
    """Splits each large array along its longest axis that divides evenly, and copies the rest."""

    def place(array: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = [axis for axis, length in enumerate(array.shape) if length % mesh.shape[FSDP] == 0]
        if mesh.shape[FSDP] == 1 or not axes or math.prod(array.shape) < _SMALLEST_SPLIT:
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, PartitionSpec(*[None] * max(axes, key=array.shape.__getitem__), FSDP))

    return jax.tree.map(place, shapes)
