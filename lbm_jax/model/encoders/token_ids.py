"""Carries an instruction's token ids in the place of text features, to a network that embeds them itself."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

FEATURES = 2
_BASE = 1024  # Text features are stored in half precision, which is exact for whole numbers up to 2,048.


class TokenIds(nnx.Module):
    """Stands in for a text encoder. It has no weights, and writes each id as two digits."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        pass

    def __call__(
        self, ids: Int[Array, "batch length"], mask: Bool[Array, "batch length"]
    ) -> Float[Array, "batch length 2"]:
        numbers = ids.astype(jnp.float32)
        high = jnp.floor(numbers / _BASE)
        return jnp.stack([high, numbers - _BASE * high], axis=-1)


def from_features(features: Float[Array, "batch length 2"]) -> Int[Array, "batch length"]:
    """Inverts `TokenIds`."""
    digits = features.astype(jnp.int32)
    return _BASE * digits[..., 0] + digits[..., 1]
