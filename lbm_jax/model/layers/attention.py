"""Attention through each back end's own kernel: cuDNN's on a GPU, and XLA's fusions elsewhere."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from lbm_jax.runtime import devices

_BLOCK = 256  # Queries.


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
    blocks, rest = divmod(query.shape[2], _BLOCK)
    if blocks > 1 and not rest and mask is None and bias is None and devices.platform() == "cpu":
        attended = _in_blocks(query, key, value)
    else:
        attended = _softmax_attention(query, key, value, mask, bias)
    return attended.astype(value.dtype).swapaxes(1, 2)


def _in_blocks(query: Array, key: Array, value: Array) -> Float[Array, "batch heads queries size"]:
    """Takes a few queries of one head at a time. All the logits would leave a CPU's cache, and fault in every call."""

    def one_head(parts: list[Array]) -> Float[Array, "queries size"]:
        blocks = parts[0].reshape(-1, _BLOCK, query.shape[-1])
        return jax.lax.map(lambda block: _softmax_attention(block, *parts[1:]), blocks)

    heads = [part.reshape(-1, *part.shape[2:]) for part in (query, key, value)]
    return jax.lax.map(one_head, heads).reshape(query.shape)


def _softmax_attention(
    query: Float[Array, "*heads queries size"],
    key: Float[Array, "*heads keys size"],
    value: Float[Array, "*heads keys size"],
    mask: Bool[Array, "batch keys"] | None = None,
    bias: Float[Array, "heads queries keys"] | None = None,
) -> Float[Array, "*heads queries size"]:
    logits = jnp.einsum("...qs,...ks->...qk", query, key, preferred_element_type=jnp.float32)
    logits = logits if bias is None else logits + bias
    logits = logits if mask is None else jnp.where(mask[:, None, None], logits, -1e30)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))).astype(value.dtype)
    total = jnp.einsum("...qk,...ks->...qs", weights, value, preferred_element_type=jnp.float32)
    return total / weights.sum(axis=-1, keepdims=True, dtype=jnp.float32)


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
