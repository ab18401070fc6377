"""Attention through each back end's own kernel: cuDNN's on a GPU, and XLA's fusions elsewhere."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from lbm_jax.runtime import devices


def attend(
    query: Float[Array, "batch queries heads size"],
    key: Float[Array, "batch keys heads size"],
    value: Float[Array, "batch keys heads size"],
    mask: Bool[Array, "batch keys"] | None = None,
    *,
    bias: Float[Array, "heads queries keys"] | None = None,
    scale: float | None = None,
    cudnn: bool = True,
) -> Float[Array, "batch queries heads size"]:
    """Computes multi-head attention over the keys that `mask` keeps, with cuDNN if it is allowed and supported."""
    size = query.shape[-1]
    scale = size**-0.5 if scale is None else scale
    if cudnn and bias is None and uses_cudnn(query.dtype, size):
        return _with_cudnn(query, key, value, mask, scale)
    # The heads go first, and the softmax's division comes last. jax.nn's own order takes a CPU twice as long.
    query, key, value = (part.swapaxes(1, 2) for part in (query * scale, key, value))
    logits = jnp.einsum("bhqs,bhks->bhqk", query, key, preferred_element_type=jnp.float32)
    logits = logits if bias is None else logits + bias
    logits = logits if mask is None else jnp.where(mask[:, None, None], logits, -1e30)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    total = jnp.einsum("bhqk,bhks->bhqs", weights.astype(value.dtype), value, preferred_element_type=jnp.float32)
    return (total / weights.sum(axis=-1, keepdims=True)).astype(value.dtype).swapaxes(1, 2)


def uses_cudnn(dtype: DTypeLike, size: int) -> bool:
    """Tells whether this device has cuDNN's kernel for heads of this type and size."""
    return dtype == jnp.bfloat16 and size % 8 == 0 and size <= 128 and devices.is_ampere_or_later()


def _with_cudnn(query: Array, key: Array, value: Array, mask: Array | None, scale: float) -> Array:
    queries = query.shape[1]
    if mask is not None:  # cuDNN takes a mask only at full size, and has its gradient only at even lengths.
        query, key, value, mask = (_to_even(part) for part in (query, key, value, mask))
        mask = jnp.repeat(mask[:, None, None], query.shape[1], axis=2)
    return jax.nn.dot_product_attention(query, key, value, mask=mask, scale=scale, implementation="cudnn")[:, :queries]


def _to_even(array: Array) -> Array:
    return jnp.pad(array, [(0, length % 2 * (axis == 1)) for axis, length in enumerate(array.shape)])
