"""The diffusion transformer. Action tokens attend to each other and to the context, under adaLN-zero."""

import functools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from lbm_jax.model.config import ModelConfig
from lbm_jax.model.layers.attention import attend
from lbm_jax.model.layers.linear import Projection, rms_norm
from lbm_jax.model.layers.stack import Compute, map_stack, run_stack, stack


class Block(nnx.Module):
    """Applies attention and an MLP to the action tokens, both modulated by adaLN-zero."""

    def __init__(self, config: ModelConfig, compute: Compute, rngs: nnx.Rngs) -> None:
        width = config.width
        dtype = compute.dtype
        self.heads = config.heads
        self.cudnn = compute.cudnn
        self.modulate = Projection(width, 6 * width, kernel_init=nnx.initializers.zeros, dtype=dtype, rngs=rngs)
        self.qkv = Projection(width, 3 * width, use_bias=False, dtype=dtype, rngs=rngs)
        self.context_kv = Projection(width, 2 * width, use_bias=False, dtype=dtype, rngs=rngs)
        self.attention_out = Projection(width, width, dtype=dtype, rngs=rngs)
        self.mlp_in = Projection(width, config.mlp_ratio * width, dtype=dtype, rngs=rngs)
        self.mlp_out = Projection(config.mlp_ratio * width, width, dtype=dtype, rngs=rngs)

    def __call__(
        self,
        x: Float[Array, "chunks tokens width"],
        modulation: Float[Array, "chunks six_widths"],
        context_kv: Float[Array, "batch context keys_and_values"],
        mask: Bool[Array, "chunks context_and_tokens"],
    ) -> Float[Array, "chunks tokens width"]:
        """Updates the action tokens. `chunks` is `batch` times the noise draws, which share their sample's context."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.split(modulation[:, None], 6, axis=-1)
        query, own = jnp.split(self.qkv(rms_norm(x) * (1 + scale) + shift), [x.shape[-1]], axis=-1)
        key, value = jnp.split(
            jnp.concatenate([jnp.repeat(context_kv, len(x) // len(context_kv), 0), own], axis=1), 2, axis=-1
        )
        query, key, value = (part.reshape(*part.shape[:2], self.heads, -1) for part in (query, key, value))
        attended = attend(query, key, value, mask, cudnn=self.cudnn)
        x += gate * self.attention_out(attended.reshape(x.shape))
        return x + mlp_gate * self.mlp_out(nnx.silu(self.mlp_in(rms_norm(x) * (1 + mlp_scale) + mlp_shift)))


class DiT(nnx.Module):
    """Runs the stack of blocks over the action tokens.

    What does not depend on the action chunk is computed separately, so that sampling reads those weights only once.
    """

    def __init__(self, config: ModelConfig, compute: Compute, *, rngs: nnx.Rngs) -> None:
        self.compute = compute
        self.blocks = stack(config.depth, functools.partial(Block, config, compute), rngs)

    def context_kv(self, context: Float[Array, "batch context width"]) -> Float[Array, "depth batch context both"]:
        """Returns every block's keys and values for the context."""
        return map_stack(self.blocks.context_kv, self.compute, rms_norm(context))

    def modulate(self, condition: Float[Array, "chunks width"]) -> Float[Array, "depth chunks six_widths"]:
        """Returns every block's adaLN shifts, scales and gates for the condition."""
        return map_stack(self.blocks.modulate, self.compute, condition)

    def __call__(
        self,
        x: Float[Array, "chunks tokens width"],
        modulation: Float[Array, "depth chunks six_widths"],
        context_kv: Float[Array, "depth batch context both"],
        mask: Bool[Array, "chunks context_and_tokens"],
    ) -> Float[Array, "chunks tokens width"]:
        return run_stack(
            self.blocks, self.compute, lambda block, x, own: block(x, own[0], own[1], mask), x, (modulation, context_kv)
        )
