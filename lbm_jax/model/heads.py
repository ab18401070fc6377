"""The heads: a projection shared through slots, plus each embodiment's `own` residual."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

# The names of a head's weights. The first has a row for each slot, and the others one for each embodiment.
SHARED = "shared"
RESIDUAL = "residual"
BIAS = "residual_bias"

IndexMap = tuple[tuple[int, ...], ...]


class _Head(nnx.Module):
    def __init__(self, index_map: IndexMap, features: int, outputs: int, own: bool, scale: float, rngs: nnx.Rngs):
        self.index_map = index_map
        self.columns = len(index_map[0])
        slots = max(1, 1 + max(map(max, index_map)))
        self.shared = nnx.Param(scale * rngs.params.normal((slots, features)))
        self.residual = nnx.Param(jnp.zeros((len(index_map), len(index_map[0]), features))) if own else None
        self.residual_bias = nnx.Param(jnp.zeros((len(index_map), outputs))) if own else None

    def kernels(self, embodiment: Int[Array, " batch"]) -> Float[Array, "batch columns features"]:
        rows = np.array(self.index_map)
        every = self.shared[...][np.maximum(rows, 0)]
        every = every if self.residual is None else every + self.residual[...]
        return jnp.where(rows[..., None] >= 0, every, 0)[embodiment]

    def biased(
        self, outputs: Float[Array, "batch items outputs"], embodiment: Int[Array, " batch"]
    ) -> Float[Array, "batch items outputs"]:
        return outputs if self.residual_bias is None else outputs + self.residual_bias[...][embodiment, None]


class InputHead(_Head):
    """Projects each embodiment's padded state or action columns to features."""

    def __init__(self, index_map: IndexMap, features: int, own: bool, *, rngs: nnx.Rngs) -> None:
        super().__init__(index_map, features, features, own, len(index_map[0]) ** -0.5, rngs)

    def __call__(
        self, values: Float[Array, "batch items columns"], embodiment: Int[Array, " batch"]
    ) -> Float[Array, "batch items features"]:
        return self.biased(values @ self.kernels(embodiment), embodiment)


class OutputHead(_Head):
    """Projects features to each embodiment's action columns.

    It starts at zero, and computes in float32: bfloat16 would round a 30 cm reach to the millimetre. A TPU
    would round even float32 inputs so, at its default precision.
    """

    def __init__(self, index_map: IndexMap, features: int, own: bool, *, rngs: nnx.Rngs) -> None:
        super().__init__(index_map, features, len(index_map[0]), own, 0.0, rngs)

    def __call__(
        self, features: Float[Array, "batch items features"], embodiment: Int[Array, " batch"]
    ) -> Float[Array, "batch items columns"]:
        projected = jnp.einsum(
            "bif,bcf->bic", features.astype(jnp.float32), self.kernels(embodiment), precision="highest"
        )
        return self.biased(projected, embodiment)
