"""The device mesh, and where batches and weights lie on it."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from lbm_jax.errors import LbmError
from lbm_jax.model.layers.fsdp import AXIS, Split
from lbm_jax.model.params import Weights

T = TypeVar("T")

DATA = "data"
FSDP = AXIS
ROWS = PartitionSpec((DATA, FSDP))
WHOLE = PartitionSpec()
_LARGEST_GROUP = 256  # Devices. More would not divide a ViT's width of 768.
_SMALLEST_SPLIT = 2**14  # Values. Gathering a smaller array costs more than keeping a copy.


def group_size(fsdp: int | Literal["auto"], per_slice: int, platform: str) -> int:
    """Resolves `auto`: on accelerators, the largest power of two of the devices that a fast network joins."""
    if fsdp != "auto":
        return fsdp
    return 1 if platform == "cpu" else math.gcd(per_slice, _LARGEST_GROUP)


def check_division(devices: int, fsdp: int, batch_size: int) -> None:
    """Checks that `fsdp` divides the number of devices, and that this number divides the batch size."""
    if devices % fsdp:
        raise LbmError(f"fsdp ({fsdp}) must divide the number of devices ({devices}). Change --config.fsdp.")
    if batch_size % devices:
        raise LbmError(
            f"batch_size ({batch_size}) must be a multiple of the {devices} devices. Change --config.batch_size."
        )


def make_mesh(fsdp: int | Literal["auto"], batch_size: int, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns the (data, FSDP) mesh, in which every device takes a share of the batch.

    Each group of `fsdp` devices holds one copy of the state. A group lies within one slice if it can, so that only the
    sum of the gradients crosses the slower network.
    """
    devices = devices or jax.devices()
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    fsdp = group_size(fsdp, len(devices) // slices, devices[0].platform)
    check_division(len(devices), fsdp, batch_size)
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


def on_each_device(mesh: Mesh, function: Callable[..., T], weights: Any, results: Any) -> Callable[..., T]:
    """Wraps `function(weights, key, rows)` to run on each device, with its shares of the weights and its own rows.

    `weights` are abstract and sharded, and `results` has the results' partition specs. Left to itself, the compiler
    moves activations between the devices, and cannot always partition cuDNN's kernel.
    """
    specs = specs_of(weights), WHOLE, ROWS
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False)


def specs_of(abstract: Any) -> Any:
    """Returns the partition spec of each array in a tree."""
    return jax.tree.map(lambda each: each.sharding.spec, abstract)


def mean_over_devices(mesh: Mesh, own: T, specs: Any = WHOLE) -> T:
    """Averages each device's results, inside `on_each_device`. Split ones are sums over their group already."""
    if mesh.size == 1:  # It would still copy every gradient.
        return own

    def mean(spec: PartitionSpec, part: Any) -> Any:
        axes = tuple(axis for axis in (DATA, FSDP) if axis not in spec and mesh.shape[axis] > 1)
        return jax.tree.map(lambda each: each / mesh.size, jax.lax.psum(part, axes) if axes else part)

    return jax.tree.map(mean, specs, own)


def as_layers_take_them(shares: Weights, whole: Weights, stacked: Collection[str]) -> Weights:
    """Gathers a device's shares of the weights, except those of the `stacked` kernels, which each layer gathers.

    `whole` has the weights' full shapes.
    """

    def prepared(path: str, share: jax.Array) -> Any:
        axes = [axis for axis in range(-share.ndim, 0) if share.shape[axis] != whole[path].shape[axis]]
        if not axes:
            return share
        split = Split(share, axes[0])
        return split if path in stacked and split.axis >= -2 else split.gather()

    return {path: prepared(path, share) for path, share in shares.items()}


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of a batch's arrays: an even split of the first axis, of samples or of image packs."""
    return NamedSharding(mesh, ROWS)


def split_axis(shape: Sequence[int], group: int) -> int | None:
    """Returns the axis along which so many devices divide a large array: its longest divisible one, if it has any."""
    axes = [axis for axis, length in enumerate(shape) if length % group == 0]
    return max(axes, key=shape.__getitem__) if axes and group > 1 and math.prod(shape) >= _SMALLEST_SPLIT else None


def placed(mesh: Mesh, shapes: T) -> T:
    """Gives each abstract array of a tree its sharding under FSDP."""

    def place(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        axis = split_axis(array.shape, mesh.shape[FSDP])
        return array.update(
            sharding=NamedSharding(mesh, WHOLE if axis is None else PartitionSpec(*[None] * axis, FSDP))
        )

    return jax.tree.map(place, shapes)


def to_host(tree: T, *, everywhere: bool = True) -> T:
    """Gathers a tree's arrays into whole NumPy arrays, on every process or on process 0. All must call it."""

    def whole(array: jax.Array) -> np.ndarray | None:
        if not (array.is_fully_addressable or array.is_fully_replicated):
            assert isinstance(array.sharding, NamedSharding)
            # Waiting keeps more than one whole array from being on a device.
            array = jax.device_put(array, NamedSharding(array.sharding.mesh, WHOLE)).block_until_ready()
        return jax.device_get(array) if everywhere or jax.process_index() == 0 else None

    return jax.tree.map(whole, tree)


def from_host(tree: T, abstract: T) -> T:
    """Puts a tree's arrays on the devices, sharded like `abstract`. Every process must give the same whole arrays."""
    return jax.tree.map(
        lambda array, like: jax.make_array_from_callback(like.shape, like.sharding, np.asarray(array).__getitem__),
        tree,
        abstract,
    )
