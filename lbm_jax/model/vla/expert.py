"""SmolVLA's action expert: a narrower Llama, each of whose layers reads the VLM's layer of the same depth."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from lbm_jax.model.layers.decoder import CrossAttentionLayer, DecoderSpec, SelfAttentionLayer
from lbm_jax.model.layers.linear import Projection
from lbm_jax.model.layers.stack import Compute, run_stack, scan_stack, stack

_HIDDEN_MULTIPLE = 256


class _Pair(nnx.Module):
    def __init__(self, spec: DecoderSpec, compute: Compute, rngs: nnx.Rngs) -> None:
        self.causal = SelfAttentionLayer(spec, compute, rngs)
        self.cross = CrossAttentionLayer(spec, compute, rngs)


class _ContextProjection(nnx.Module):
    def __init__(self, width: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.key = Projection(width, width, use_bias=False, dtype=dtype, rngs=rngs)
        self.value = Projection(width, width, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, keys_values: Float[Array, "batch context both"]) -> Float[Array, "batch context both"]:
        key, value = jnp.split(keys_values, 2, axis=-1)
        return jnp.concatenate([self.key(key), self.value(value)], axis=-1)


class Expert(nnx.Module):
    """Runs pairs of layers over the action steps.

    In the first of a pair, a step attends to the context and to the steps up to itself. In the second it attends only
    to the context, through projections of its keys and values.
    """

    def __init__(self, vlm: DecoderSpec, width: int, compute: Compute, *, rngs: nnx.Rngs) -> None:
        hidden = _HIDDEN_MULTIPLE * math.ceil(4 * (2 * width // 3) / _HIDDEN_MULTIPLE)  # Llama's rule for SwiGLU.
        pairs = vlm.depth // 2
        self.spec = vlm.model_copy(update={"width": width, "hidden": hidden})
        self.compute = compute
        self.context = stack(pairs, functools.partial(_ContextProjection, vlm.key_width, compute.dtype), rngs)
        self.pairs = stack(pairs, functools.partial(_Pair, self.spec, compute), rngs)
        self.norm = nnx.RMSNorm(width, epsilon=vlm.epsilon, rngs=rngs)

    def context_kv(self, vlm: Float[Array, "depth batch context both"]) -> Float[Array, "2 pairs batch context both"]:
        """Returns the context's keys and values for the first and second layers of the pairs, from those of the VLM."""
        first, second = jnp.unstack(vlm.reshape(-1, 2, *vlm.shape[1:]), axis=1)
        _, projected = scan_stack(self.context, self.compute, lambda layer, x, own: (x, layer(own)), (), second)
        return jnp.stack([first, projected])

    def __call__(
        self,
        x: Float[Array, "chunks steps width"],
        context_kv: Float[Array, "2 pairs batch context both"],
        mask: Bool[Array, "batch context"],
    ) -> Float[Array, "chunks steps width"]:
        """Updates the steps. `chunks` is `batch` times the noise draws, which share their sample's context."""
        chunks, steps, _ = x.shape
        for_each_draw = functools.partial(jnp.repeat, repeats=chunks // len(mask), axis=0)
        mask = for_each_draw(mask)
        with_steps = jnp.concatenate([mask, jnp.ones((chunks, steps), bool)], axis=1)
        causal = np.triu(np.full((steps, with_steps.shape[1]), -1e30, np.float32), mask.shape[1] + 1)
        # The steps follow the context in self-attention, and count from 0 in cross-attention.
        after_context = self.spec.rotation(mask.sum(axis=1, keepdims=True) + jnp.arange(steps))
        from_zero = self.spec.rotation(jnp.arange(steps)[None])

        def apply(pair: _Pair, x: Array, own: tuple[Array, Array]) -> Array:
            x, _ = pair.causal(x, after_context, with_steps, for_each_draw(own[0]), causal)
            return pair.cross(x, from_zero, mask, for_each_draw(own[1]))

        return self.norm(run_stack(self.pairs, self.compute, apply, x, jnp.unstack(context_kv)))
