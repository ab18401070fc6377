"""Per-embodiment heads: a projection shared through slots, plus each embodiment's own residual."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

IndexMap = tuple[tuple[int, ...], ...]


class _Head(nnx.Module):
    def __init__(self, index_map: IndexMap, features: int, scale: float, rngs: nnx.Rngs) -> None:
        self.index_map = index_map
        slots = max(1, 1 + max(map(max, index_map)))
        self.shared = nnx.Param(scale * rngs.params.normal((slots, features)))
        self.residual = nnx.Param(jnp.zeros((len(index_map), len(index_map[0]), features)))

    def kernels(self, embodiment: Int[Array, " batch"]) -> Float[Array, "batch columns features"]:
        rows = np.array(self.index_map)
        every = jnp.where(rows[..., None] >= 0, self.shared[...][np.maximum(rows, 0)] + self.residual[...], 0)
        return every[embodiment]


class InputHead(_Head):
    def __init__(self, index_map: IndexMap, features: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(index_map, features, len(index_map[0]) ** -0.5, rngs)
        self.residual_bias = nnx.Param(jnp.zeros((len(index_map), features)))

    def __call__(
        self, values: Float[Array, "batch items columns"], embodiment: Int[Array, " batch"]
    ) -> Float[Array, "batch items features"]:
        return values @ self.kernels(embodiment) + self.residual_bias[...][embodiment, None]


class OutputHead(_Head):
    """Starts at zero, and computes in float32: bfloat16 would round a 30 cm reach to the millimetre."""

    def __init__(self, index_map: IndexMap, features: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(index_map, features, 0.0, rngs)
        self.residual_bias = nnx.Param(jnp.zeros((len(index_map), len(index_map[0]))))

    def __call__(
        self, features: Float[Array, "batch items features"], embodiment: Int[Array, " batch"]
    ) -> Float[Array, "batch items columns"]:
        projected = jnp.einsum("bif,bcf->bic", features.astype(jnp.float32), self.kernels(embodiment))
        return projected + self.residual_bias[...][embodiment, None]
