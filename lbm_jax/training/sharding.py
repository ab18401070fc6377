"""The device mesh, and where batches and weights lie on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from lbm_jax.errors import LbmError

T = TypeVar("T")

DATA = "data"
FSDP = "fsdp"
_SMALLEST_SPLIT = 2**14  # Values. Gathering a smaller array costs more than keeping a copy.


def check_division(devices: int, fsdp: int, batch_size: int) -> None:
    """Checks that `fsdp` divides the number of devices, and that this number divides the batch size."""
    if devices % fsdp:
        raise LbmError(f"fsdp ({fsdp}) must divide the number of devices ({devices}). Change --config.fsdp.")
    if batch_size % devices:
        raise LbmError(
            f"batch_size ({batch_size}) must be a multiple of the {devices} devices. Change --config.batch_size."
        )


def make_mesh(fsdp: int, batch_size: int, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns the (data, FSDP) mesh, in which every device takes a share of the batch.

    Each group of `fsdp` devices holds one copy of the state. A group lies within one slice if it can, so that only the
    sum of the gradients crosses the slower network.
    """
    devices = devices or jax.devices()
    check_division(len(devices), fsdp, batch_size)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        grid = mesh_utils.create_device_mesh((len(devices) // fsdp, fsdp), devices, allow_split_physical_axes=True)
    else:
        within = math.gcd(fsdp, len(devices) // slices)
        across = fsdp // within
        inner = (len(devices) // slices // within, within)
        outer = (slices // across, across)
        grid = mesh_utils.create_hybrid_device_mesh(inner, outer, devices, allow_split_physical_axes=True)
    return Mesh(grid, (DATA, FSDP), (AxisType.Auto, AxisType.Auto))


def own_shards(mesh: Mesh, microbatches: int) -> list[int]:
    """Returns the indices of the batch's shards that this process's devices compute, one for each microbatch."""
    own = [place for place, device in enumerate(mesh.devices.flat) if device.process_index == jax.process_index()]
    return [place * microbatches + each for place in own for each in range(microbatches)]


def count_microbatches(devices: int, batch_size: int, microbatch: int) -> int:
    """Returns the fewest equal microbatches per device that have at most `microbatch` samples each. 0 is no limit."""
    share = batch_size // devices
    return share // next(rows for rows in range(min(microbatch or share, share), 0, -1) if not share % rows)


def mean_over_devices(mesh: Mesh, function: Callable[..., T]) -> Callable[..., T]:
    """Wraps `function(whole, rows)` to run on each device, and averages its results.

    Each device gets all of `whole`, and its own rows of the batch. The devices then communicate only before and after
    it. Left to itself, the compiler moves activations between them, sums gradients in every microbatch, and cannot
    always partition cuDNN's kernel.
    """

    def mean(whole: Any, rows: Any) -> T:
        own = function(whole, rows)
        return jax.lax.pmean(own, (DATA, FSDP)) if mesh.size > 1 else own  # It would still copy every gradient.

    specs = PartitionSpec(), PartitionSpec((DATA, FSDP))
    return jax.shard_map(mean, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)


def by_device(mesh: Mesh, function: Callable[..., T]) -> Callable[..., T]:
    """Wraps `function(whole, rows)` as `mean_over_devices` does, but keeps its result for each row."""
    rows = PartitionSpec((DATA, FSDP))
    return jax.shard_map(function, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of a batch's arrays: an even split of the first axis, of samples or of image packs."""
    return NamedSharding(mesh, PartitionSpec((DATA, FSDP)))


def state_shardings(mesh: Mesh, shapes: Any) -> Any:
    """Returns FSDP shardings that split each large array along its longest divisible axis, and replicate the rest."""

    def place(array: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = [axis for axis, length in enumerate(array.shape) if length % mesh.shape[FSDP] == 0]
        if mesh.shape[FSDP] == 1 or not axes or math.prod(array.shape) < _SMALLEST_SPLIT:
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, PartitionSpec(*[None] * max(axes, key=array.shape.__getitem__), FSDP))

    return jax.tree.map(place, shapes)


def to_host(tree: T) -> T:
    """Gathers a tree's arrays into whole NumPy arrays on every process. All processes must call it."""

    def whole(array: jax.Array) -> np.ndarray:
        here = array.is_fully_addressable or array.is_fully_replicated
        return jax.device_get(array) if here else multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(whole, tree)


def from_host(tree: T, abstract: T) -> T:
    """Puts a tree's arrays on the devices, sharded like `abstract`. Every process must give the same whole arrays."""
    return jax.tree.map(
        lambda array, like: jax.make_array_from_callback(like.shape, like.sharding, np.asarray(array).__getitem__),
        tree,
        abstract,
    )
