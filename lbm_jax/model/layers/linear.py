"""The linear layer of the transformers, in the forms that XLA runs fastest."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, BFloat16, Float, Float32

from lbm_jax.runtime import devices


class OutputFirst(NamedTuple):
    """A kernel for few rows on a CPU, where XLA streams a matmul's left side and repacks its right one."""

    matrix: Float[Array, "outputs inputs"]


class Projection(nnx.Linear):
    def __call__(self, inputs: Float[Array, "*rows inputs"], out_sharding: Any = None) -> Float[Array, "*rows outputs"]:
        # With more than two axes, the kernel's gradient would begin with a transposed copy of the inputs.
        kernel = self.kernel.get_value()
        rows = inputs.reshape(-1, self.in_features)
        if isinstance(kernel, OutputFirst):  # The barriers keep XLA from exchanging the sides again.
            columns = jax.lax.optimization_barrier(rows.T.astype(kernel.matrix.dtype))
            outputs = self._biased(jax.lax.optimization_barrier(kernel.matrix @ columns).T)
        elif self.dtype == "bfloat16" and devices.platform() == "cpu":
            outputs = self._biased(_bfloat16_matmul(rows.astype(jnp.bfloat16), kernel)).astype(jnp.bfloat16)
        else:
            outputs = super().__call__(rows, out_sharding)
        return outputs.reshape(*inputs.shape[:-1], -1)

    def _biased(self, outputs: Float[Array, "rows outputs"]) -> Float[Array, "rows outputs"]:
        return outputs if self.bias is None else outputs + self.bias[...].astype(outputs.dtype)


@jax.custom_vjp
def _bfloat16_matmul(
    rows: BFloat16[Array, "rows inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float32[Array, "rows outputs"]:
    """XLA uses a CPU's bfloat16 instructions only for a float32 result, and a left side that is not transposed.

    JAX's own gradient of this matmul would have neither.
    """
    return _matmul("ri,io->ro", rows, kernel)


def _bfloat16_matmul_gradients(factors: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    rows, kernel = factors
    columns = jnp.concatenate([half.T for half in jnp.array_split(rows, 2, axis=1)])  # XLA folds a plain `.T` back in.
    for_rows = _matmul("ro,io->ri", gradient, kernel)
    for_kernel = _matmul("ir,ro->io", columns, gradient)
    return for_rows.astype(rows.dtype), for_kernel.astype(kernel.dtype)


def _matmul(axes: str, left: Array, right: Array) -> Float32[Array, "first second"]:
    return jnp.einsum(axes, left.astype(jnp.bfloat16), right.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


_bfloat16_matmul.defvjp(
    lambda rows, kernel: (_bfloat16_matmul(rows, kernel), (rows, kernel)), _bfloat16_matmul_gradients
)
