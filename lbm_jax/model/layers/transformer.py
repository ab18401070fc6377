"""The pre-norm encoder layers that SigLIP, CLIP, DINOv2 and T5 all use."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float
from pydantic import PositiveFloat, PositiveInt

from lbm_jax.io.schema import Schema
from lbm_jax.model.layers.attention import attend
from lbm_jax.model.layers.linear import Projection, activate
from lbm_jax.model.layers.stack import Compute, run_stack, scan_stack, stack

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {  # By their names in transformers.
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


class TransformerSpec(Schema):
    """Describes a transformer encoder's sizes and its variant."""

    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    head_width: PositiveInt
    hidden: PositiveInt
    activation: Literal["relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu"] = "gelu_pytorch_tanh"
    epsilon: PositiveFloat = 1e-6
    t5: bool = False  # No biases, no centring in the norms, and no scaling of the attention logits.
    gated: bool = False
    layer_scale: bool = False  # Each branch is multiplied by a learned factor for every feature.


def make_norm(spec: TransformerSpec, dtype: str, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
    """Returns the norm that `spec` uses: RMSNorm for T5, and otherwise LayerNorm."""
    kind = nnx.RMSNorm if spec.t5 else nnx.LayerNorm
    return kind(spec.width, epsilon=spec.epsilon, use_fast_variance=False, dtype=dtype, rngs=rngs)


def _recomputed(function: Callable[[Array], Array], x: Array) -> Array:
    """Applies an element-wise function, and recomputes it in the backward pass.

    A scan would keep its every intermediate, which is two thirds of a layer's memory.
    """
    return jax.checkpoint(lambda x: function(x), prevent_cse=False)(x)


def _scaled(x: Float[Array, "*batch width"], scale: nnx.Param | None) -> Float[Array, "*batch width"]:
    return x if scale is None else x * scale[...].astype(x.dtype)


class _Layer(nnx.Module):
    def __init__(self, spec: TransformerSpec, compute: Compute, rngs: nnx.Rngs) -> None:
        linear = functools.partial(Projection, use_bias=not spec.t5, dtype=compute.dtype, rngs=rngs)
        closed = functools.partial(linear, kernel_init=nnx.initializers.zeros)  # From scratch, a layer adds nothing.

        self.spec = spec
        self.cudnn = compute.cudnn
        width = spec.width
        inner = spec.heads * spec.head_width
        self.attention_norm = make_norm(spec, compute.dtype, rngs)
        self.mlp_norm = make_norm(spec, compute.dtype, rngs)
        self.qkv = linear(width, 3 * inner)
        self.attention_out = closed(inner, width)
        self.mlp_in = linear(width, spec.hidden)
        self.mlp_out = closed(spec.hidden, width)
        self.gate = linear(width, spec.hidden) if spec.gated else None
        self.attention_scale = nnx.Param(jnp.ones(width)) if spec.layer_scale else None
        self.mlp_scale = nnx.Param(jnp.ones(width)) if spec.layer_scale else None

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        mask: Bool[Array, "batch length"] | None,
        bias: Float[Array, "#heads length length"] | None,
    ) -> Float[Array, "batch length width"]:
        spec = self.spec
        rows = x.shape[:2]
        parts = jnp.split(self.qkv(_recomputed(self.attention_norm, x)), 3, axis=-1)
        query, key, value = (part.reshape(*rows, spec.heads, -1) for part in parts)
        attended = attend(query, key, value, mask, bias=bias, scale=1.0 if spec.t5 else None, cudnn=self.cudnn)
        x += _scaled(self.attention_out(attended.reshape(*rows, -1)), self.attention_scale)
        normed = _recomputed(self.mlp_norm, x)
        hidden = _recomputed(functools.partial(activate, _ACTIVATIONS[spec.activation]), self.mlp_in(normed))
        return x + _scaled(self.mlp_out(hidden * self.gate(normed) if self.gate else hidden), self.mlp_scale)


class Transformer(nnx.Module):
    """Applies a stack of pre-norm encoder layers, and a final norm."""

    def __init__(self, spec: TransformerSpec, compute: Compute, *, rngs: nnx.Rngs) -> None:
        self.compute = compute
        self.layers = stack(spec.depth, functools.partial(_Layer, spec, compute), rngs)
        self.norm = make_norm(spec, compute.dtype, rngs)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        mask: Bool[Array, "batch length"] | None = None,
        bias: Float[Array, "#heads length length"] | None = None,
    ) -> Float[Array, "batch length width"]:
        x = x.astype(self.compute.dtype)
        return self.norm(run_stack(self.layers, self.compute, lambda layer, x, _: layer(x, mask, bias), x))

    def with_early(
        self, x: Float[Array, "batch length width"], number: int
    ) -> tuple[Float[Array, "batch length width"], Float[Array, "batch length width"]]:
        """Returns the usual output, and also that of the layer `number`, counted from 1."""

        def advance(layer: _Layer, outputs: tuple[Array, Array], is_chosen: Array) -> tuple[tuple[Array, Array], None]:
            x = layer(outputs[0], None, None)
            return (x, jnp.where(is_chosen, x, outputs[1])), None

        x = x.astype(self.compute.dtype)
        chosen = np.arange(1, self.layers.spec.depth + 1) == number
        (last, early), _ = scan_stack(self.layers, self.compute, advance, (x, x), chosen)
        return self.norm(last), early
