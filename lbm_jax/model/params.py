"""A module's weights as a flat dictionary from path to array: the form that checkpoints and policies store."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import jax
from flax import nnx

KERNELS = "*/kernel"  # The pattern of the layers' matrices, as Flax names them.

Weights = dict[str, Any]
M = TypeVar("M", bound=nnx.Module)


class Skeleton(Generic[M]):
    """Holds a module's structure without its weights. Making one allocates nothing."""

    def __init__(self, build: Callable[[nnx.Rngs], M]) -> None:
        self._build = build
        self.module: M = nnx.eval_shape(lambda: build(nnx.Rngs(0)))  # Its weights have only shapes.
        self._graph, state = nnx.split(self.module)
        self._tree = jax.tree.structure(state)
        self.shapes = {path: leaf.shape for path, leaf in _flatten(state).items()}

    def initial_weights(self, key: jax.Array) -> Weights:
        """Returns random weights."""
        return _flatten(nnx.state(self._build(nnx.Rngs(key))))

    def bind(self, weights: Mapping[str, Any]) -> M:
        """Returns the module with these weights. It is cheap, and may be called under `jax.jit` and `jax.grad`."""
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, (weights[path] for path in self.shapes)))

    def first_misfit(self, weights: Mapping[str, Any]) -> str | None:
        """Returns the path of the first weight that is missing or has the wrong shape, or None."""
        return next(
            (path for path, shape in self.shapes.items() if getattr(weights.get(path), "shape", None) != shape), None
        )


def is_by_path(part: object) -> bool:
    """Tells the weights, their EMA and the optimizer's moments from the other parts of a train state."""
    return isinstance(part, dict) and any("/" in key for key in part)


def count_kernels(*modules: nnx.Module | None) -> int:
    """Counts the values in the modules' matrices, which is their multiply-adds for one row."""
    weights = (_flatten(nnx.state(module)) for module in modules if module is not None)
    return sum(each.size for flat in weights for path, each in flat.items() if path.split("/")[-1] == "kernel")


def _flatten(state: nnx.State) -> Weights:
    # The last key is the variable's own `value`.
    return {
        jax.tree_util.keystr(path[:-1], simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
