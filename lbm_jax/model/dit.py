"""The diffusion transformer. Action tokens attend to each other and to the context, under adaLN-zero."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from lbm_jax.model.config import ModelConfig


def normalise(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.dtype
        self.heads = config.heads
        self.modulate = nnx.Linear(width, 6 * width, kernel_init=nnx.initializers.zeros, dtype=dtype, rngs=rngs)
        self.attend = nnx.Linear(width, 3 * width, use_bias=False, dtype=dtype, rngs=rngs)
        self.remember = nnx.Linear(width, 2 * width, use_bias=False, dtype=dtype, rngs=rngs)
        self.merge = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.expand = nnx.Linear(width, config.mlp_ratio * width, dtype=dtype, rngs=rngs)
        self.contract = nnx.Linear(config.mlp_ratio * width, width, dtype=dtype, rngs=rngs)

    def __call__(
        self,
        x: Float[Array, "chunks tokens width"],
        condition: Float[Array, "chunks width"],
        memory: Float[Array, "batch context keys_and_values"],
        mask: Bool[Array, "chunks context_and_tokens"],
    ) -> Float[Array, "chunks tokens width"]:
        """`chunks` is `batch` times the number of noise draws, which share their sample's memory."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.split(self.modulate(condition)[:, None], 6, axis=-1)
        query, own = jnp.split(self.attend(normalise(x) * (1 + scale) + shift), [x.shape[-1]], axis=-1)
        key, value = jnp.split(jnp.concatenate([jnp.repeat(memory, len(x) // len(memory), 0), own], axis=1), 2, axis=-1)
        query, key, value = (part.reshape(*part.shape[:2], self.heads, -1) for part in (query, key, value))
        attended = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None, None])
        x += gate * self.merge(attended.reshape(x.shape))
        return x + mlp_gate * self.contract(nnx.silu(self.expand(normalise(x) * (1 + mlp_scale) + mlp_shift)))


class DiT(nnx.Module):
    """The blocks' weights are stacked on a leading axis, so that a scan compiles one block whatever the depth."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.scan = config.scan
        keys = jax.random.split(rngs.params(), config.depth)
        self.blocks = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)

    def remember(self, context: Float[Array, "batch context width"]) -> Float[Array, "depth batch context both"]:
        """Every block's keys and values for the context. They do not depend on the flow time."""
        graph, weights = nnx.split(self.blocks)
        return jax.vmap(lambda layer: nnx.merge(graph, layer).remember(normalise(context)))(weights)

    def __call__(
        self,
        x: Float[Array, "chunks tokens width"],
        condition: Float[Array, "chunks width"],
        memory: Float[Array, "depth batch context both"],
        mask: Bool[Array, "chunks context_and_tokens"],
    ) -> Float[Array, "chunks tokens width"]:
        graph, weights = nnx.split(self.blocks)

        def apply(x: Array, layer: tuple[nnx.State, Array]) -> tuple[Array, None]:
            return nnx.merge(graph, layer[0])(x, condition, layer[1], mask), None

        return jax.lax.scan(apply, x, (weights, memory), unroll=not self.scan)[0]
