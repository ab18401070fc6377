"""Equal layers, with their weights stacked on a leading axis so that a scan compiles one of them whatever the depth."""

import dataclasses
import fnmatch
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from lbm_jax.model.layers import fsdp
from lbm_jax.model.params import KERNELS, Skeleton

M = TypeVar("M", bound=nnx.Module)
X = TypeVar("X")

_SAVED = {
    "products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


@dataclasses.dataclass(frozen=True)
class Compute:
    """Sets how layers are computed, which changes their results only by rounding."""

    dtype: str = "float32"
    scan: bool = True
    remat: Literal["none", "products", "full"] = "none"
    cudnn: bool = True


class Apart(tuple[Any, ...]):
    """Holds a stacked weight with each layer in its own buffer, which spares inference a copy in every call."""


jax.tree_util.register_pytree_node(Apart, lambda layers: (tuple(layers), None), lambda _, layers: Apart(layers))


def stack(depth: int, build: Callable[[nnx.Rngs], M], rngs: nnx.Rngs) -> M:
    """Builds `depth` layers as one module, for `run_stack`."""
    layers: Any = nnx.vmap(lambda key: build(nnx.Rngs(key)))(jax.random.split(rngs.params(), depth))
    layers.is_stack = True
    return cast(M, layers)


def stacked_kernels(skeleton: Skeleton[Any]) -> set[str]:
    """Returns the paths of the matrices in the module's stacks, which are nearly all of a large model."""
    stacks = [path for path, each in nnx.iter_modules(skeleton.module) if hasattr(each, "is_stack")]
    starts = tuple("".join(f"{key}/" for key in path) for path in stacks)
    return {path for path in skeleton.shapes if path.startswith(starts) and fnmatch.fnmatchcase(path, KERNELS)}


def map_stack(layers: nnx.Linear, compute: Compute, x: Array) -> Array:
    """Returns each layer's output for the same `x`. As one matmul, XLA would first transpose all the weights."""
    graph, weights = nnx.split(layers)
    apart = _take_apart(weights, compute)

    def apply(layer: nnx.State) -> Array:
        return nnx.merge(graph, fsdp.gather_all(layer, compute.dtype))(x)

    if _has_shares(weights):
        apply = jax.checkpoint(apply, prevent_cse=bool(apart))
    return jnp.stack(list(map(apply, apart))) if apart else jax.lax.map(apply, weights)


def run_stack(layers: M, compute: Compute, apply: Callable[[M, Array, Any], Array], x: Array, own: Any = None) -> Array:
    """Passes `x` through the layers. Each gets its slice of the arrays in `own`."""
    return scan_stack(layers, compute, lambda layer, x, own: (apply(layer, x, own), None), x, own)[0]


def scan_stack(
    layers: M, compute: Compute, apply: Callable[[M, X, Any], tuple[X, Any]], x: X, own: Any = None
) -> tuple[X, Any]:
    """Does what `run_stack` does, for layers that have a second result. It returns those too, stacked."""
    graph, weights = nnx.split(layers)
    apart = _take_apart((weights, own), compute)

    def advance(x: X, layer: tuple[nnx.State, Any]) -> tuple[X, Any]:
        return apply(nnx.merge(graph, fsdp.gather_all(layer[0], compute.dtype)), x, layer[1])

    if compute.remat != "none" or _has_shares(weights):
        policy = _SAVED["full" if compute.remat == "full" else "products"]
        advance = jax.checkpoint(advance, prevent_cse=bool(apart), policy=policy)
    if not apart:
        return jax.lax.scan(advance, x, (weights, own))
    results = []
    for layer in apart:
        x, result = advance(x, layer)
        results.append(result)
    return x, jax.tree.map(lambda *each: jnp.stack(each), *results)


def _has_shares(weights: nnx.State) -> bool:
    """Tells whether FSDP splits any of them. The backward pass must then gather each layer again, and not keep all."""
    return any(map(fsdp.is_split, jax.tree.leaves(weights, is_leaf=fsdp.is_split)))


def _take_apart(tree: Any, compute: Compute) -> list[Any]:
    """Splits a stacked tree into one tree for each layer, or returns [] if the layers are to be scanned."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda each: isinstance(each, Apart))
    if compute.scan and not any(isinstance(leaf, Apart) for leaf in leaves):
        return []
    layers = zip(*(leaf if isinstance(leaf, Apart) else jnp.unstack(leaf) for leaf in leaves), strict=True)
    return [jax.tree.unflatten(structure, layer) for layer in layers]
