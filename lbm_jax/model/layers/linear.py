"""The linear layer, the activations and the parameter-free norm of the transformers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lbm_jax.runtime import cpu, devices


class Projection(nnx.Linear):
    """Computes `nnx.Linear` as one two-dimensional matmul, so that the kernel's gradient needs no transposed copy."""

    def __call__(self, inputs: Float[Array, "*rows inputs"], out_sharding: Any = None) -> Float[Array, "*rows outputs"]:
        rows = inputs.reshape(-1, self.in_features)
        outputs = cpu.matmul(rows, self.kernel.get_value(), self.dtype)
        if outputs is None:
            outputs = super().__call__(rows, out_sharding)
        elif self.bias is not None:
            outputs += self.bias[...].astype(outputs.dtype)
        return outputs.astype(self.dtype or outputs.dtype).reshape(*inputs.shape[:-1], -1)


def activate(activation: Callable[[Array], Array], x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Applies an activation. A CPU rounds only its result, since rounding after each operation takes thrice as long."""
    return activation(x.astype(jnp.float32)).astype(x.dtype) if devices.platform() == "cpu" else activation(x)


def rms_norm(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """Scales each vector to a root mean square of 1, in float32."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype)
