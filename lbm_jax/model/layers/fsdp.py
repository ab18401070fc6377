"""A device's share of a weight under FSDP, and how it becomes whole for as long as one layer needs it."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

AXIS = "fsdp"  # The axis of the mesh along which the devices share one copy of the weights.


@functools.partial(jax.tree_util.register_dataclass, data_fields=["share"], meta_fields=["axis"])
@dataclasses.dataclass(frozen=True)
class Split:
    """Holds this device's share of a weight, inside `shard_map`."""

    share: Array
    axis: int  # The axis that is divided, from the end, so that it holds for one layer of a stack too.

    def gather(self, dtype: Any = jnp.float32) -> Array:
        """Returns the whole weight, which travels in `dtype`. Its gradient is reduce-scattered in float32."""
        return _gather(self.share, self.share.ndim + self.axis, jnp.dtype(dtype))

    def plus_product(self, down: Float[Array, "*layers inputs rank"], up: Float[Array, "*layers rank outputs"]) -> Self:
        """Adds this device's share of `down @ up`, without computing the rest."""
        size = self.share.shape[self.axis]
        own = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=jax.lax.axis_index(AXIS) * size, slice_size=size, axis=self.axis
        )
        return dataclasses.replace(self, share=self.share + (down @ own(up) if self.axis == -1 else own(down) @ up))


def is_split(part: object) -> bool:
    """Tells a share of a weight from any other part of a tree."""
    return isinstance(part, Split)


def gather_all(tree: Any, dtype: Any = jnp.float32) -> Any:
    """Returns the tree with each share replaced by its whole weight."""
    return jax.tree.map(lambda each: each.gather(dtype) if is_split(each) else each, tree, is_leaf=is_split)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gather(share: Array, axis: int, dtype: Any) -> Array:
    return jax.lax.all_gather(share.astype(dtype), AXIS, axis=axis, tiled=True)


def _scatter(axis: int, dtype: Any, _: None, gradient: Array) -> tuple[Array]:
    # JAX's own rule would add hundreds of devices' gradients in bfloat16.
    return (jax.lax.psum_scatter(gradient.astype(jnp.float32), AXIS, scatter_dimension=axis, tiled=True),)


_gather.defvjp(lambda share, axis, dtype: (_gather(share, axis, dtype), None), _scatter)
