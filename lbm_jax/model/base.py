"""What an objective, the train step and inference need of a network."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Shaped

from lbm_jax.model.config import ModelConfig
from lbm_jax.model.encoders.base import ImageEncoder
from lbm_jax.model.params import Weights
from lbm_jax.robot.batch import Images, Observation, Text
from lbm_jax.robot.layout import Part


class MultiplyAdds(NamedTuple):
    """Holds the forward pass's multiply-adds per image, state, word and sample."""

    image: int
    state: int
    word: int
    sample: int


class BaseNetwork(nnx.Module):
    """Predicts clean action chunks from noisy ones. An objective calls `encode` once, then `modulation` and `predict`.

    Padding is replaced by zeros on the way in, never multiplied by a mask, so even NaN there changes nothing.
    """

    HEADS: ClassVar[dict[str, Part]] = {"state_in": "state", "action_in": "action", "action_out": "action"}
    OUTPUT_HEAD: ClassVar[str] = "action_out"
    CAMERAS: ClassVar[str] = "cameras"  # If the network has it, it has a row for each of the layout's cameras.
    AGES: ClassVar[str] = "ages"  # Likewise, with a row for each earlier observation.
    DENOISER: ClassVar[str]  # Inference reads its weights at every Euler step, for only a few rows.
    WIDE_INPUTS: ClassVar[tuple[str, ...]] = ()  # The groups whose kernels' inputs grow with `config.width`.

    config: ModelConfig
    image_encoder: ImageEncoder

    @abc.abstractmethod
    def encode(self, observation: Observation, text: Text) -> Any:
        """Encodes the images, states and instruction. Every noise draw and Euler step shares this context."""

    @abc.abstractmethod
    def summarise(self, observation: Observation, text: Text) -> Float[Array, "batch features"]:
        """Returns one vector for each observation and instruction, from which practice learns its value."""

    @abc.abstractmethod
    def modulation(self, context: Any, level: Float[Array, "batch draws"]) -> Any:
        """Encodes each noise `level`, from 0, pure noise, to 1. The draws are every array's last axis but one."""

    @abc.abstractmethod
    def predict(
        self,
        context: Any,
        noisy: Float[Array, "batch draws time action"],
        modulation: Any,
        committed: Bool[Array, "batch draws time"],
    ) -> Float[Array, "batch draws time action"]:
        """Predicts the clean action chunk. The `committed` steps of `noisy` are given clean, for real-time chunking."""

    @abc.abstractmethod
    def multiply_adds(self, draws: int, encoder_share: float = 1.0) -> MultiplyAdds:
        """Counts the multiply-adds of the matmuls, with `draws` noisy action chunks for each sample.

        Those of the image encoder are multiplied by `encoder_share`.
        """

    def resize_weights(self, trained: Weights, before: ModelConfig) -> Weights:
        """Adapts weights that were trained with another image size to this network's."""
        encoder = self.image_encoder
        size = self.config.image.size
        if size == before.image.size:
            return dict(trained)
        own = {path.partition("/")[2]: each for path, each in trained.items() if encoder.owns(path)}
        return trained | {f"{encoder.scope}/{path}": each for path, each in encoder.resize_weights(own, size).items()}

    def image_features(self, images: Images) -> Float[Array, "images side side channels"]:
        """Returns the image encoder's features for every place of the packs, unless they hold those already."""
        packed = images.pixels.reshape(-1, *images.pixels.shape[2:])
        return getattr(self, self.image_encoder.scope)(packed) if packed.dtype == jnp.uint8 else packed


def flow_time(level: Float[Array, "*shape"], shift: float) -> Float[Array, "*shape"]:
    """Maps a noise level to flow time, dividing the signal-to-noise ratio by `shift` (Esser et al., 2024)."""
    return level / (level + shift * (1 - level))


def by_sample(images: Images, packed: Shaped[Array, "images *shape"]) -> Shaped[Array, "batch frames cameras *shape"]:
    """Takes values from the places of the packs to their samples. An absent image gets those of some other.

    The gather stays within its shard, so that no image crosses between devices.
    """
    shards, capacity = images.camera.shape
    places = jnp.maximum(images.place, 0).reshape(shards, -1)
    gathered = jax.vmap(lambda rows, chosen: rows[chosen])(packed.reshape(shards, capacity, -1), places)
    return gathered.reshape(*images.place.shape, *packed.shape[1:])
