"""The vision transformer of SigLIP and CLIP, without their pooling: every patch keeps its features."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8
from pydantic import PositiveFloat, PositiveInt

from lbm_jax.files.documents import Schema
from lbm_jax.model import hardware
from lbm_jax.model.config import ImageConfig
from lbm_jax.model.projection import Projection
from lbm_jax.model.stack import Compute
from lbm_jax.model.transformer import Transformer, TransformerSpec, make_norm
from lbm_jax.model.vision import to_patches

# From scratch, a large part that all patches share keeps the last norm nearly linear, so that an object stands out from
# the bare table as it does in the pixels.
_COMMON = nnx.initializers.normal(2.0)


def _by_colour(key: Array, shape: Sequence[int], dtype: Any = jnp.float32) -> Float[Array, "pixels_and_colours width"]:
    """Mostly the same for every pixel of a patch, so that an object looks alike wherever in one it lies."""
    pixels, (common, own) = shape[0] // 3, jax.random.split(key)
    mix = jax.random.normal(common, (3, shape[1]), dtype)
    return (jnp.tile(mix - 0.7 * mix.mean(axis=0), (pixels, 1)) * 4 + jax.random.normal(own, shape, dtype)) / pixels


class VitSpec(Schema):
    transformer: TransformerSpec
    patch: PositiveInt
    clip: bool = False  # A class token, a norm before the first layer, and no bias on the patches.
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    filter: Literal["bilinear", "bicubic"] = "bilinear"

    @classmethod
    def from_scratch(cls, config: ImageConfig) -> Self:
        width, heads = config.channels, config.heads
        layers = TransformerSpec(
            width=width, depth=config.depth, heads=heads, head_width=width // heads, hidden=4 * width
        )
        return cls(transformer=layers, patch=config.patch)


class Vit(nnx.Module):
    def __init__(self, spec: VitSpec, size: int, compute: Compute, *, rngs: nnx.Rngs) -> None:
        self.spec, width = spec, spec.transformer.width
        self.embed = Projection(
            3 * spec.patch**2,
            width,
            use_bias=not spec.clip,
            kernel_init=_by_colour,
            bias_init=_COMMON,
            dtype=compute.dtype,
            rngs=rngs,
        )
        self.positions = nnx.Param(0.02 * rngs.params.normal(((size // spec.patch) ** 2, width)))
        self.class_token = nnx.Param(jnp.zeros(width)) if spec.clip else None
        self.first_norm = make_norm(spec.transformer, compute.dtype, rngs) if spec.clip else None
        if hardware.platform() == "cpu":  # A scan copies all that the gradient needs, and there that adds a third.
            compute = dataclasses.replace(compute, scan=False)
        self.transformer = Transformer(spec.transformer, compute, rngs=rngs)

    def __call__(self, pixels: UInt8[Array, "images size size 3"]) -> Float[Array, "images rows columns width"]:
        spec = self.spec
        scaled = (pixels.astype(jnp.float32) / 255 - np.array(spec.mean, "f")) / np.array(spec.std, "f")
        patches = self.embed(to_patches(scaled, spec.patch))
        count, rows, columns, width = patches.shape
        x = patches.reshape(count, -1, width) + self.positions[...]
        if self.class_token is not None and self.first_norm is not None:
            x = self.first_norm(
                jnp.concatenate([jnp.broadcast_to(self.class_token[...], (count, 1, width)), x], axis=1)
            )
        return self.transformer(x)[:, -rows * columns :].reshape(patches.shape)
