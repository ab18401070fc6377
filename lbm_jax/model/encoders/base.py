"""What the rest of the model needs of an image encoder."""

import abc
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Shaped, UInt8
from pydantic import PositiveFloat

from lbm_jax.io.schema import Schema, read_json
from lbm_jax.model.encoders.hub import PREPROCESSOR_FILE, Pretrained
from lbm_jax.model.layers.stack import Compute
from lbm_jax.model.params import Weights
from lbm_jax.robot.codec import ImageFilter

_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


class ImageEncoder(Schema, abc.ABC):
    """Describes an encoder's sizes and preprocessing. It holds no weights: `build` makes the module that does."""

    scope: ClassVar[str] = "encoder"  # The first part of its weights' paths.

    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)  # Per colour channel, on a scale of 0 to 1.
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    filter: ImageFilter = "bilinear"  # The codec resizes images with it.

    @abc.abstractmethod
    def build(self, size: int, compute: Compute, rngs: nnx.Rngs) -> nnx.Module:
        """Returns a module that maps uint8 images of `size` pixels a side to (images, side, side, channels)."""

    @abc.abstractmethod
    def feature_shape(self, size: int) -> tuple[int, int]:
        """Returns the side and the channels of an image's features."""

    @abc.abstractmethod
    def multiply_adds(self, size: int) -> int:
        """Counts the multiply-adds of one image's forward pass."""

    @property
    def size_multiple(self) -> int:
        """Returns the number that an image's side must be a multiple of."""
        return 1

    def for_depth(self, depth: int) -> Self:
        """Returns the part of the encoder that a network of this depth uses. Only a VLM has layers to spare."""
        return self

    def resize_weights(self, weights: Weights, size: int) -> Weights:
        """Adapts the module's trained weights to images of another size."""
        return weights

    def owns(self, path: str) -> bool:
        """Tells whether a path of the whole network is one of this encoder's weights."""
        return path.startswith(f"{self.scope}/")

    def standardise(self, pixels: UInt8[Array, "*shape 3"]) -> Float[Array, "*shape 3"]:
        """Scales pixels to [0, 1], and then normalises them by `mean` and `std`."""
        return (pixels.astype(jnp.float32) / 255 - np.array(self.mean, "f")) / np.array(self.std, "f")


class HubEncoder(ImageEncoder):
    """Describes an image encoder that can also be read from a pretrained checkpoint."""

    @classmethod
    @abc.abstractmethod
    def from_checkpoint(cls, pretrained: Pretrained, config: dict[str, Any]) -> Self | None:
        """Returns the encoder that `config`, a checkpoint's config.json, describes, or None for another kind."""

    @abc.abstractmethod
    def load_weights(self, pretrained: Pretrained, size: int) -> Weights:
        """Reads the module's weights, for images of `size` pixels a side whatever they were trained at."""

    def with_skip(self, layer: int) -> Self:
        """Returns the encoder with `model.image.skip` applied, which only a ViT has."""
        return self

    def for_random_weights(self) -> Self:
        """Returns the same architecture, in the form that trains from scratch."""
        return self


def read_preprocessing(pretrained: Pretrained) -> dict[str, Any]:
    """Returns `mean`, `std` and `filter` of a checkpoint that transformers saved."""
    steps = read_json(pretrained.folder / PREPROCESSOR_FILE)
    normalises = steps.get("do_normalize", True)
    return {
        "mean": steps["image_mean"] if normalises else (0, 0, 0),
        "std": steps["image_std"] if normalises else (1, 1, 1),
        "filter": _FILTERS.get(steps.get("resample"), "bicubic"),
    }


def to_patches(pixels: Shaped[Array, "images size size _"], patch: int) -> Shaped[Array, "images side side values"]:
    """Cuts images into squares of `patch` pixels a side, and flattens each into a vector."""
    count = len(pixels)
    side = pixels.shape[1] // patch
    return pixels.reshape(count, side, patch, side, -1).swapaxes(2, 3).reshape(count, side, side, -1)
