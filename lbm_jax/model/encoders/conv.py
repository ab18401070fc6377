"""A patch embedding and a few residual convolutions: the encoder that a CPU can train."""

from typing import Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, UInt8
from pydantic import NonNegativeInt, PositiveInt

from lbm_jax.model.config import ImageConfig
from lbm_jax.model.encoders.base import ImageEncoder, to_patches
from lbm_jax.model.layers.stack import Compute
from lbm_jax.runtime import cpu


class ConvSpec(ImageEncoder):
    """Describes the convolutional stem's sizes."""

    scope = "stem"

    patch: PositiveInt
    channels: PositiveInt
    convolutions: NonNegativeInt

    @classmethod
    def from_config(cls, config: ImageConfig) -> Self:
        """Returns the stem with the config's sizes."""
        return cls(patch=config.patch, channels=config.channels, convolutions=config.convolutions)

    def build(self, size: int, compute: Compute, rngs: nnx.Rngs) -> "ConvStem":
        return ConvStem(self, compute.dtype, rngs=rngs)

    def feature_shape(self, size: int) -> tuple[int, int]:
        return size // self.patch, self.channels

    def multiply_adds(self, size: int) -> int:
        return (size // self.patch) ** 2 * self.channels * (3 * self.patch**2 + self.convolutions * 9 * self.channels)

    @property
    def size_multiple(self) -> int:
        return self.patch


class ConvStem(nnx.Module):
    """Embeds an image's patches, and applies residual 3x3 convolutions."""

    def __init__(self, spec: ConvSpec, dtype: str, *, rngs: nnx.Rngs) -> None:
        self.patch = spec.patch
        self.embed = nnx.Linear(3 * spec.patch**2, spec.channels, dtype=dtype, rngs=rngs)
        self.convolutions = nnx.List(
            nnx.Conv(spec.channels, spec.channels, (3, 3), dtype=dtype, rngs=rngs) for _ in range(spec.convolutions)
        )

    def __call__(self, pixels: UInt8[Array, "images size size 3"]) -> Float[Array, "images rows columns channels"]:
        dtype = self.embed.dtype
        patches = to_patches(pixels, self.patch).astype(jnp.float32) / 64 - 2
        rows = patches.reshape(len(pixels), -1, patches.shape[-1]).astype(dtype)
        features = cpu.matmul_by_image(rows, self.embed.kernel[...].astype(dtype))
        assert self.embed.bias is not None
        features = nnx.relu(features + self.embed.bias[...].astype(dtype)).reshape(*patches.shape[:-1], -1)
        for convolution in self.convolutions:
            features += nnx.relu(convolution(features))
        return features
