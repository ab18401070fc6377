"""Llama's layer: RMSNorm, grouped-query attention with rotary positions (RoPE), and a SwiGLU MLP."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from pydantic import PositiveFloat, PositiveInt

from lbm_jax.io.schema import Schema
from lbm_jax.model.layers.attention import attend
from lbm_jax.model.layers.linear import Projection, activate
from lbm_jax.model.layers.stack import Compute

# The modules of transformers' Llama that each of a self-attention layer's is read from.
LLAMA_LAYER: Mapping[str, list[str]] = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention_out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp_in": ["mlp.gate_proj"],
    "gate": ["mlp.up_proj"],
    "mlp_out": ["mlp.down_proj"],
}


class Rotation(NamedTuple):
    """Holds the cosine and sine of RoPE's angles, which every layer shares."""

    cos: Float[Array, "#batch length 1 half"]
    sin: Float[Array, "#batch length 1 half"]

    def __call__(self, x: Float[Array, "batch length features"]) -> Float[Array, "batch length features"]:
        """Rotates the first half of each head against its second half."""
        first, second = jnp.split(x.reshape(*x.shape[:2], -1, 2 * self.cos.shape[-1]), 2, axis=-1)
        rotated = jnp.concatenate([first * self.cos - second * self.sin, second * self.cos + first * self.sin], axis=-1)
        return rotated.astype(x.dtype).reshape(x.shape)


class DecoderSpec(Schema):
    """Describes the sizes of a stack of Llama's layers."""

    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_width: PositiveInt
    hidden: PositiveInt
    epsilon: PositiveFloat
    rope_base: PositiveFloat

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_width

    def rotation(self, positions: Int[Array, "#batch length"]) -> Rotation:
        """Returns RoPE's rotation for these positions."""
        frequencies = self.rope_base ** -(np.arange(0, self.head_width, 2) / self.head_width)
        angles = positions[:, :, None, None].astype(jnp.float32) * frequencies.astype(np.float32)
        return Rotation(jnp.cos(angles), jnp.sin(angles))


class _Layer(nnx.Module):
    def __init__(self, spec: DecoderSpec, compute: Compute, rngs: nnx.Rngs) -> None:
        linear = functools.partial(Projection, use_bias=False, dtype=compute.dtype, rngs=rngs)
        self.spec = spec
        self.cudnn = compute.cudnn
        self.attention_norm = nnx.RMSNorm(spec.width, epsilon=spec.epsilon, dtype=compute.dtype, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(spec.width, epsilon=spec.epsilon, dtype=compute.dtype, rngs=rngs)
        self.attention_out = linear(spec.query_width, spec.width)
        self.mlp_in = linear(spec.width, spec.hidden)
        self.gate = linear(spec.width, spec.hidden)
        self.mlp_out = linear(spec.hidden, spec.width)

    def _update(
        self,
        x: Float[Array, "batch length width"],
        query: Float[Array, "batch length queries"],
        keys_values: Float[Array, "batch keys both"],
        mask: Bool[Array, "batch keys"],
        bias: Float[np.ndarray, "length keys"] | None = None,
    ) -> Float[Array, "batch length width"]:
        """Adds the attention and then the MLP to `x`."""
        spec = self.spec
        batch, length, _ = x.shape
        group = spec.heads // spec.kv_heads
        # The heads that share a key count as more queries of one head, so that no key is repeated.
        grouped = query.reshape(batch, length, spec.kv_heads, group, -1).swapaxes(2, 3)
        key, value = (part.reshape(batch, -1, spec.kv_heads, spec.head_width) for part in jnp.split(keys_values, 2, -1))
        attended = attend(
            grouped.reshape(batch, length * group, spec.kv_heads, -1),
            key,
            value,
            mask,
            bias=None if bias is None else jnp.asarray(np.repeat(bias, group, axis=0)[None]),
            cudnn=self.cudnn,
        )
        x += self.attention_out(attended.reshape(grouped.shape).swapaxes(2, 3).reshape(query.shape))
        normed = self.mlp_norm(x)
        return x + self.mlp_out(activate(nnx.silu, self.mlp_in(normed)) * self.gate(normed))


class SelfAttentionLayer(_Layer):
    """Lets tokens attend to each other, and to the keys and values of any earlier tokens."""

    def __init__(self, spec: DecoderSpec, compute: Compute, rngs: nnx.Rngs) -> None:
        super().__init__(spec, compute, rngs)
        outputs = spec.query_width + 2 * spec.key_width
        self.qkv = Projection(spec.width, outputs, use_bias=False, dtype=compute.dtype, rngs=rngs)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        rotation: Rotation,
        mask: Bool[Array, "batch keys"],
        earlier: Float[Array, "batch earlier both"] | None = None,
        bias: Float[np.ndarray, "length keys"] | None = None,
    ) -> tuple[Float[Array, "batch length width"], Float[Array, "batch keys both"]]:
        """Returns the updated tokens, and the keys and values of the earlier tokens followed by their own."""
        ends = [self.spec.query_width, self.spec.query_width + self.spec.key_width]
        query, key, value = jnp.split(self.qkv(self.attention_norm(x)), ends, axis=-1)
        keys_values = jnp.concatenate([rotation(key), value], axis=-1)
        if earlier is not None:
            keys_values = jnp.concatenate([earlier, keys_values], axis=1)
        return self._update(x, rotation(query), keys_values, mask, bias), keys_values


class CrossAttentionLayer(_Layer):
    """Lets tokens attend only to keys and values that it is given."""

    def __init__(self, spec: DecoderSpec, compute: Compute, rngs: nnx.Rngs) -> None:
        super().__init__(spec, compute, rngs)
        self.query = Projection(spec.width, spec.query_width, use_bias=False, dtype=compute.dtype, rngs=rngs)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        rotation: Rotation,
        mask: Bool[Array, "batch keys"],
        keys_values: Float[Array, "batch keys both"],
    ) -> Float[Array, "batch length width"]:
        return self._update(x, rotation(self.query(self.attention_norm(x))), keys_values, mask)
