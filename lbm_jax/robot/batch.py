"""The padded arrays that the model takes. NumPy on the host, JAX arrays of the same shapes on devices."""

from typing import Any, NamedTuple, TypeAlias

from jaxtyping import Bool, Float, Int, UInt8

Array: TypeAlias = Any


class Images(NamedTuple):
    """Holds only the images that exist, packed separately for each of the batch's `shards` equal slices."""

    pixels: UInt8[Array, "shards capacity height width 3"]  # With `feature_cache_gb`, a step gets their features.
    camera: Int[Array, "shards capacity"]  # The row of the layout's camera table.
    owner: Int[Array, "shards capacity"]  # The sample, counted within its shard.
    place: Int[Array, "batch frames cameras"]  # Where a sample's images lie in its shard's pack, or -1.


class Proprioception(NamedTuple):
    """Holds each sample's embodiment and state, and the masks that give its action chunk's shape."""

    embodiment: Int[Array, " batch"]
    rate_hz: Float[Array, " batch"]
    state: Float[Array, "batch frames state"]  # The current frame, then the history, newest first.
    frame_mask: Bool[Array, "batch frames"]
    state_mask: Bool[Array, "batch state"]
    step_mask: Bool[Array, "batch time"]
    column_mask: Bool[Array, "batch action"]

    @property
    def chunk_mask(self) -> Bool[Array, "batch time action"]:
        return self.step_mask[:, :, None] & self.column_mask[:, None]


class Text(NamedTuple):
    """Holds the frozen text encoder's features for each instruction token, and the mask of real tokens."""

    tokens: Float[Array, "batch length features"]
    mask: Bool[Array, "batch length"]


class Observation(NamedTuple):
    body: Proprioception
    images: Images


class Batch(NamedTuple):
    """Holds a training batch: observations, target action chunks, and where each sample came from."""

    observation: Observation
    instruction: Int[Array, " batch"]  # The row of the mixture's instruction table; 0 is no text.
    actions: Float[Array, "batch time action"]
    recorded: Bool[Array, "batch time"]  # False past the episode's end. For the loss only.
    draw: Int[Array, " batch"]  # The index in the global batch. It keys the noise, whatever the device.
    source: Int[Array, " batch"]
    frame: Int[Array, " batch"]

    def with_pixels(self, pixels: Array) -> "Batch":
        """Returns a copy of the batch with its images' pixels replaced."""
        images = self.observation.images._replace(pixels=pixels)
        return self._replace(observation=self.observation._replace(images=images))
