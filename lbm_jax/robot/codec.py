"""The one path between a robot's values and the model's arrays, for training and inference alike."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import cykooz_resizer as resizer
import numpy as np
import pydantic
from jaxtyping import Bool, Float, Shaped, UInt8

from lbm_jax.io.schema import Schema
from lbm_jax.robot import representation
from lbm_jax.robot.batch import Images, Proprioception
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.statistics import Statistics

RgbImage = UInt8[np.ndarray, "height width 3"]
# `padded` keeps an image's proportions, with black above or to its left, and interpolates without antialiasing.
ImageFilter = Literal["bilinear", "bicubic", "padded"]


class CodecSettings(Schema):
    """Sets the action horizon, image preprocessing, clipping and observation history that a codec uses."""

    horizon: int = pydantic.Field(gt=0)
    image_size: int = pydantic.Field(gt=0)
    image_crop: float = pydantic.Field(default=1.0, gt=0, le=1)  # The central share of each side that is kept.
    clip: float = pydantic.Field(default=1.5, ge=1)  # The knee of `Scaling`, where its linear part ends.
    image_filter: ImageFilter = "bilinear"
    history: int = pydantic.Field(default=0, ge=0)  # The number of earlier observations.
    history_seconds: float = pydantic.Field(default=0.1, gt=0)  # The time between them.
    history_images: bool = True
    normalisation: Literal["percentiles", "mean_std"] = "percentiles"
    padded_columns: int = pydantic.Field(default=0, ge=0)  # As in `Layout`.

    @property
    def image_frames(self) -> int:
        """Counts the observations whose images the model sees: now, and any earlier ones."""
        return 1 + self.history * self.history_images


@dataclasses.dataclass(frozen=True)
class Codec:
    """Normalises and pads a robot's states, actions and images for the model, and decodes its action chunks."""

    layout: Layout
    statistics: Mapping[str, Statistics]
    settings: CodecSettings

    def steps(self, name: str) -> int:
        """Returns the length of the action chunk of the embodiment `name`."""
        return self.layout.embodiment(name).chunk_steps(self.settings.horizon)

    def history_steps(self, name: str) -> list[int]:
        """Returns how many of the embodiment's steps each earlier observation lies in the past."""
        spacing = max(1, round(self.settings.history_seconds * self.layout.embodiment(name).rate_hz))
        return [spacing * (1 + number) for number in range(self.settings.history)]

    def encode_state(
        self,
        name: str,
        states: Float[np.ndarray, "batch given state"],
        known: Bool[np.ndarray, "batch given"] | None = None,
    ) -> Proprioception:
        """Normalises and pads `states`, which has the current frame and then the history, newest first.

        Frames that are not given or not `known` are masked.
        """
        embodiment = self.layout.embodiment(name)
        statistics = self.statistics[name]
        (count, given, _) = states.shape
        values = representation.represent_state(embodiment, states)
        width = self.layout.width("state")
        frames = 1 + self.settings.history
        frame_mask = np.zeros((count, frames), bool)
        frame_mask[:, :given] = True if known is None else known

        def leading(used: int, total: int) -> np.ndarray:
            return np.tile(np.arange(total) < used, (count, 1))

        return Proprioception(
            embodiment=np.full(count, self.layout.names.index(name), np.int32),
            rate_hz=np.full(count, embodiment.rate_hz, np.float32),
            state=_padded(statistics.state.normalise(values, self.settings.clip), frames, width),
            frame_mask=frame_mask,
            state_mask=leading(values.shape[-1], width),
            step_mask=leading(self.steps(name), self.settings.horizon),
            column_mask=leading(self.layout.columns(embodiment, "action"), self.layout.width("action")),
        )

    def statistics_arrays(self) -> dict[str, np.ndarray]:
        """Returns the statistics as a policy stores them. Runs hold a digest of them in this order."""
        return {
            key: array for name, each in self.statistics.items() for key, array in each.to_arrays(f"{name}/").items()
        }

    def encode_actions(
        self, name: str, actions: Float[np.ndarray, "batch steps action"], state: Float[np.ndarray, "batch state"]
    ) -> Float[np.ndarray, "batch horizon padded"]:
        """Normalises and pads an action chunk, or the start of one. Relative fields are relative to `state`."""
        values = representation.represent_actions(self.layout.embodiment(name), actions, state)
        scaled = self.statistics[name].action.first_steps(actions.shape[1]).normalise(values, self.settings.clip)
        return _padded(scaled, self.settings.horizon, self.layout.width("action"))

    def decode_actions(
        self, name: str, encoded: Float[np.ndarray, "batch horizon padded"], state: Float[np.ndarray, "batch state"]
    ) -> Float[np.ndarray, "batch steps action"]:
        """Inverts `encode_actions`: returns a whole action chunk in the robot's own units and conventions."""
        scaling = self.statistics[name].action
        steps, width = scaling.centre.shape
        values = scaling.restore(np.asarray(encoded)[:, :steps, :width], self.settings.clip)
        return representation.restore_actions(self.layout.embodiment(name), values, state).astype(np.float32)

    def encode_images(self, samples: Sequence[Mapping[str, RgbImage]], *, capacity: int, cameras: int) -> Images:
        """Resizes and packs the images of one shard. The arguments are those of `pack_images`."""
        images, places = self.pack_images(samples, shards=1, capacity=capacity, cameras=cameras)
        for place, image in zip(places, (each for sample in samples for each in sample.values()), strict=True):
            images.pixels[place] = resize(image, self.settings)
        return images

    def pack_images(
        self,
        samples: Sequence[Collection[str]],
        *,
        shards: int,
        capacity: int,
        cameras: int,
        pixels: np.ndarray | None = None,
    ) -> tuple[Images, list[tuple[int, int]]]:
        """Gives each image one of its shard's `capacity` places. The caller then writes its pixels there.

        `samples` has the cameras of each frame of each sample, in the order of the states, and at most `cameras` of
        them. `pixels` is an array to use in place of a new one. The places are returned in the order of `samples`.
        """
        size = self.settings.image_size
        frames = 1 + self.settings.history
        per_shard = len(samples) // frames // shards
        images = Images(
            pixels=np.empty((shards, capacity, size, size, 3), np.uint8) if pixels is None else pixels,
            camera=np.zeros((shards, capacity), np.int32),
            owner=np.zeros((shards, capacity), np.int32),
            place=np.full((len(samples) // frames, frames, cameras), -1, np.int32),
        )
        used = [0] * shards
        places = []
        for number, sample in enumerate(samples):
            row, frame = divmod(number, frames)
            shard, owner = divmod(row, per_shard)
            for column, camera in enumerate(sample):
                place = images.place[row, frame, column] = used[shard]
                places.append((shard, place))
                images.camera[shard, place] = self.layout.cameras.index(camera)
                images.owner[shard, place] = owner
                used[shard] += 1
        for shard, count in enumerate(used):
            images.pixels[shard, count:] = 0
        return images, places


def _padded(values: Float[np.ndarray, "batch *shape"], *shape: int) -> Float[np.ndarray, "batch *padded"]:
    padded = np.zeros((len(values), *shape), np.float32)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def resize(image: RgbImage, settings: CodecSettings) -> UInt8[np.ndarray, "size size 3"]:
    """Resizes to the model's size, with antialiasing. It is within a level of Pillow's, and thrice as fast."""
    (height, width, _) = image.shape
    size = settings.image_size
    crop = settings.image_crop
    if (height, width, crop) == (size, size, 1):
        return image
    if settings.image_filter == "padded":
        top = round((1 - crop) / 2 * height)
        left = round((1 - crop) / 2 * width)
        return _resize_with_pad(image[top : max(top + 1, height - top), left : max(left + 1, width - left)], size)
    stored = resizer.ImageData(width, height, resizer.PixelType.U8x3, image.tobytes())
    resized = resizer.ImageData(size, size, resizer.PixelType.U8x3)
    resizer.Resizer().resize(stored, resized, _resize_options(height, width, crop, settings.image_filter))
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(size, size, 3)


def _resize_with_pad(image: RgbImage, size: int) -> UInt8[np.ndarray, "size size 3"]:
    """Resizes as LeRobot's SmolVLA does, and rounds to whole levels."""
    ratio = max(image.shape[:2]) / size
    height, width = (max(1, int(side / ratio)) for side in image.shape[:2])
    rows = _interpolate(image, height)
    resized = _interpolate(np.ascontiguousarray(rows.swapaxes(0, 1)), width).swapaxes(0, 1)
    return np.pad(np.rint(resized).astype(np.uint8), ((size - height, 0), (size - width, 0), (0, 0)))


def _interpolate(pixels: Shaped[np.ndarray, "before side 3"], after: int) -> Float[np.ndarray, "after side 3"]:
    """Resizes the first axis, from the two rows that are nearest to each new row's centre."""
    last = len(pixels) - 1
    wanted = np.clip((np.arange(after) + 0.5) * len(pixels) / after - 0.5, 0, last)
    first = wanted.astype(int)
    share = (wanted - first).astype(np.float32)[:, None, None]
    return (1 - share) * pixels[first] + share * pixels[np.minimum(first + 1, last)]


@functools.lru_cache(maxsize=256)
def _resize_options(height: int, width: int, crop: float, name: str) -> resizer.ResizeOptions:
    kind = resizer.FilterType.catmull_rom if name == "bicubic" else resizer.FilterType.bilinear
    box = resizer.CropBox((1 - crop) / 2 * width, (1 - crop) / 2 * height, crop * width, crop * height)
    return resizer.ResizeOptions(resizer.ResizeAlg.convolution(kind), False, box)
