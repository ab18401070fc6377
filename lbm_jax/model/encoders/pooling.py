"""Pools the encoders' features: an image's into a few tokens, and an instruction's into one vector."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from lbm_jax.model.config import ImageConfig
from lbm_jax.model.layers.linear import Projection, rms_norm
from lbm_jax.robot.batch import Text

# The output is normalised, so weights eight times the usual size compute the same, and Adam turns them more slowly.
# At full speed they would erase the differences between instructions before the policy had found a use for them.
_LARGE = nnx.initializers.variance_scaling(8**2, "fan_in", "truncated_normal")


class KeypointPooling(nnx.Module):
    """Pools an image's features into tokens by a spatial softmax that the instruction and the camera steer.

    Averaging the features would lose positions.
    """

    def __init__(self, config: ImageConfig, channels: int, width: int, dtype: str, *, rngs: nnx.Rngs) -> None:
        self.tokens = config.tokens
        keypoints = config.keypoints
        self.detectors = nnx.Param(rngs.params.normal((channels, keypoints)) / channels**0.5)
        self.steer = Projection(width, channels * keypoints, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.log_sharpness = nnx.Param(jnp.zeros(keypoints))
        self.embed = nnx.Linear(keypoints // config.tokens * 2 + channels, width, dtype=dtype, rngs=rngs)
        self.token_embedding = nnx.Param(jnp.zeros((config.tokens, width)))
        self.modulate = nnx.Linear(width, 2 * width, dtype=dtype, rngs=rngs)
        self.project = nnx.Linear(width, width, dtype=dtype, rngs=rngs)

    def multiply_adds(self, places: int) -> int:
        """Counts the multiply-adds for one image whose feature map has `places` positions."""
        channels, keypoints = self.detectors.shape
        per_image = self.steer.kernel.size + self.modulate.kernel.size
        per_token = places * channels + self.embed.kernel.size + self.project.kernel.size
        return places * channels * keypoints + per_image + self.tokens * per_token

    def __call__(
        self,
        features: Float[Array, "images rows columns channels"],
        text: Float[Array, "images width"],
        camera: Float[Array, "images width"],
    ) -> Float[Array, "images tokens width"]:
        count, rows, columns, channels = features.shape
        features = features.reshape(count, -1, channels)
        steering = self.steer(text + camera).reshape(count, channels, -1) / channels**0.5
        logits = jnp.einsum("ipc,ick->ikp", features, (self.detectors[...] + steering).astype(features.dtype))
        # Standardised over the image, a small object stands many deviations out, so keypoints find objects at once.
        logits = jax.nn.standardize(logits.astype(jnp.float32), axis=-1, epsilon=1e-4)
        attention = nnx.softmax(logits * jnp.exp(self.log_sharpness[...])[:, None], axis=-1)
        grid = np.stack(np.meshgrid(np.linspace(-2, 2, columns), np.linspace(-2, 2, rows)), axis=-1).reshape(-1, 2)
        places = jnp.matmul(attention, grid.astype(np.float32), precision="highest").reshape(count, self.tokens, -1)
        looks = attention.reshape(count, self.tokens, -1, rows * columns).mean(axis=2).astype(features.dtype) @ features
        hidden = self.embed(jnp.concatenate([places, looks], axis=-1)) + self.token_embedding[...]
        scale, shift = jnp.split(self.modulate(camera)[:, None], 2, axis=-1)
        return self.project(nnx.silu(hidden * (1 + scale) + shift))


class WordPooling(nnx.Module):
    """Max-pools an instruction's tokens into one vector.

    The maximum finds a word wherever it stands; a mean would dilute it in a longer sentence.
    """

    def __init__(self, features: int, hidden: int, width: int, dtype: str, *, rngs: nnx.Rngs) -> None:
        self.detect = nnx.Linear(features, hidden, kernel_init=_LARGE, dtype=dtype, rngs=rngs)
        self.project = nnx.Linear(hidden, width, kernel_init=_LARGE, dtype=dtype, rngs=rngs)

    def __call__(self, text: Text) -> Float[Array, "batch width"]:
        mask = text.mask[..., None]
        words = nnx.relu(self.detect(_normalised(text)))
        found = jnp.where(mask, words, 0).max(axis=1)
        # Maxima are all positive, and most of their size is common to every instruction.
        pooled = self.project(found - found.mean(axis=-1, keepdims=True))
        return jnp.where(mask.any(axis=1), rms_norm(pooled), 0)


class WordTokens(nnx.Module):
    """Projects each instruction token for the DiT. Pooling loses the word order, which tells what goes on what."""

    def __init__(self, features: int, width: int, dtype: str, *, rngs: nnx.Rngs) -> None:
        self.project = nnx.Linear(features, width, kernel_init=_LARGE, dtype=dtype, rngs=rngs)

    def __call__(self, text: Text) -> Float[Array, "batch length width"]:
        return rms_norm(self.project(_normalised(text)))


def _normalised(text: Text) -> Float[Array, "batch length features"]:
    return rms_norm(jnp.where(text.mask[..., None], text.tokens, 0).astype(jnp.float32))
