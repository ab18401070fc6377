"""Validates one episode's arrays and encodes them for storage."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.images import (
    channels_last,
    decode_camera_image,
    encode_jpeg,
    encode_png,
    shrink,
    shrunk_size,
)
from lbm_jax.data.datasets.rlds.writer import FLAGS, Column
from lbm_jax.errors import LbmError
from lbm_jax.robot.codec import RgbImage

MAX_STEP_VALUES = 10_000
MAX_EPISODE_BYTES = 2_000_000_000  # An episode is one protocol buffer, and those end at 2 GiB.
_LOSSLESS_PIXELS = 128 * 128  # Up to here JPEG's blocks cost much detail, and PNG little space.
_KEY = re.compile(r"\w[\w.-]*(/\w[\w.-]*){0,7}", re.ASCII)
_SIGNATURES = {"png": b"\x89PNG", "jpeg": b"\xff\xd8"}

Images = Literal["auto", "jpeg", "png"]


@dataclasses.dataclass(frozen=True)
class Frames:
    """Holds a camera's images, as pixels or as PNG or JPEG files. They are read one at a time."""

    images: Iterable[RgbImage | bytes]
    any_size: bool = False  # The size may differ between episodes.


@dataclasses.dataclass(frozen=True)
class EncodedEpisode:
    """Holds a validated episode, ready to write: its features and their values."""

    step_features: dict[str, Feature]
    episode_features: dict[str, Feature]
    steps: dict[str, Column]
    metadata: dict[str, Any]


def holds_images(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Tells whether an array has an 8-bit RGB image for each step, or plainly any other colour image."""
    is_rgb = len(shape) == 4 and shape[-1] == 3 and dtype == np.uint8
    return is_rgb or Feature("tensor", shape[1:], dtype.name).is_plainly_an_image


def encode_episode(
    where: str, steps: Iterable[tuple[str, Any]], metadata: Mapping[str, Any], images: Images, size: int | None = None
) -> EncodedEpisode:
    """Encodes an episode. `where` starts an error's message, and `size` caps the shorter side of its images."""
    episode = EncodedEpisode({}, {}, {}, {})
    bytes_left = MAX_EPISODE_BYTES
    for key, values in steps:
        _check_key(where, key, episode.step_features)
        if isinstance(values, str):
            episode.step_features[key] = Feature("text")
            episode.steps[key] = values
            continue
        feature, column = _encode(f"{where}: '{key}'", values, images, size, bytes_left)
        episode.step_features[key] = feature
        episode.steps[key] = column
        bytes_left -= _stored_bytes(column)
    lengths = {key: len(column) for key, column in episode.steps.items() if not isinstance(column, str)}
    if not any(lengths.values()):
        raise LbmError(f"{where} has no steps. Give at least one array whose first axis is the steps.")
    first, count = next(iter(lengths.items()))
    for key, column in episode.steps.items():
        if isinstance(column, str):
            episode.steps[key] = [column] * count
            bytes_left -= count * _stored_bytes([column])
        elif len(column) != count:
            raise LbmError(f"{where}: '{key}' has {len(column)} steps, and '{first}' has {count}. Make them equal.")
    for key, value in metadata.items():
        _check_key(where, key, {**episode.episode_features, "steps": Feature("unsupported")})
        episode.episode_features[key], column = _plain(f"{where}: '{key}'", [value])
        episode.metadata[key] = column[0]
        bytes_left -= _stored_bytes(column)
    if bytes_left < 0:
        raise _too_large(where)
    for key, flag in FLAGS.items():
        if key not in episode.step_features:
            _check_key(where, key, episode.step_features)
        elif episode.step_features.pop(key) != flag:
            raise LbmError(f"{where}: '{key}' is one bool a step in RLDS. Give that, or leave it out.")
    return episode


def _check_key(where: str, key: Any, taken: Mapping[str, Feature]) -> None:
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        raise LbmError(f"{where}: {key!r:.80} is not a valid key. Join names of a-z, A-Z, 0-9, '_', '.', '-' with '/'.")
    for other in taken:
        if f"{key}/".startswith(f"{other}/") or other.startswith(f"{key}/"):
            raise LbmError(f"{where}: the key '{key}' clashes with '{other}'. Rename it, or leave one out.")


def _encode(where: str, values: Any, images: Images, size: int | None, bytes_left: int) -> tuple[Feature, Column]:
    if not isinstance(values, Frames):
        if not isinstance(values, list | tuple) or not all(isinstance(value, str | bytes) for value in values):
            values = _array(where, values)
        if not isinstance(values, np.ndarray) or not holds_images(values.shape, values.dtype):
            return _plain(where, values)
        values = Frames(values)
    stored: list[bytes] = []
    shape = None
    dtype = "uint8"
    for image in values.images:
        pixels = _decode(f"{where}, step {len(stored)}", image) if isinstance(image, bytes) else channels_last(image)
        if pixels.shape != (shape := shape or pixels.shape) or not 0 < min(shape) <= max(shape) <= 16384:
            raise LbmError(f"{where} is {pixels.shape} at step {len(stored)}. Keep one size, of 1 to 16384 a side.")
        dtype = pixels.dtype.name
        if size and min(pixels.shape[:2]) > size:
            image = pixels = shrink(pixels, size)
        stored.append(_store_image(image, pixels, images))
        if (bytes_left := bytes_left - len(stored[-1])) < 0:
            raise _too_large(where)
    if size and shape:
        shape = (*shrunk_size(shape[0], shape[1], size), 3)
    return Feature("image", (None, None, 3) if values.any_size or not shape else shape, dtype), stored


def _decode(where: str, content: bytes) -> RgbImage:
    try:
        return decode_camera_image(content)
    except Exception:  # Pillow raises many kinds, by the place of the damage.
        raise LbmError(f"{where} is not a whole PNG or JPEG image. Restore it from its origin.") from None


def _store_image(image: RgbImage | bytes, pixels: RgbImage, images: Images) -> bytes:
    if pixels.dtype == np.uint16:  # JPEG has only eight bits.
        return encode_png(pixels)
    kept = tuple(signature for name, signature in _SIGNATURES.items() if images in (name, "auto"))
    if isinstance(image, bytes) and image.startswith(kept):
        return image
    lossless = images == "png" or (images == "auto" and math.prod(pixels.shape[:2]) <= _LOSSLESS_PIXELS)
    return encode_png(pixels) if lossless else encode_jpeg(pixels)


def _array(where: str, values: Any) -> np.ndarray:
    if isinstance(values, Mapping):
        raise LbmError(f"{where} is a dict. Flatten it, with keys such as 'observation/state'.")
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise LbmError(f"{where} is not one array. Give every step the same shape.") from None
    if not array.ndim:
        raise LbmError(f"{where} is a single value. Give one for each step, or put it in the metadata.")
    return array


def _plain(where: str, values: Any) -> tuple[Feature, Column]:
    if len(values) and all(isinstance(value, str | bytes) for value in values):
        texts = [value.encode(errors="replace") if isinstance(value, str) else value for value in values]
        try:
            return Feature("text"), [text.decode() for text in texts]
        except UnicodeDecodeError:
            raise LbmError(f"{where} holds bytes that are not UTF-8 text. Give images as arrays.") from None
    array = _array(where, values)
    if array.dtype.kind not in "biuf":
        raise LbmError(f"{where} holds values that are empty or of no one type. Give numbers, or one text a step.")
    if not 0 < math.prod(array.shape[1:]) <= MAX_STEP_VALUES:
        raise LbmError(
            f"{where} is {array.dtype} {list(array.shape[1:])}, and a tensor has 1 to {MAX_STEP_VALUES} values. "
            "Give images as uint8 [steps, height, width, 3]."
        )
    if array.dtype.kind == "f":
        array = array.astype(np.float32)  # All that a TFRecord's list of floats can hold.
    return Feature("tensor", array.shape[1:], array.dtype.name), array


def _stored_bytes(column: Column) -> int:
    """Returns an upper bound on the bytes that a column takes in a record."""
    if isinstance(column, np.ndarray):
        return column.size * (4 if column.dtype.kind == "f" else 10)
    return sum(6 + len(value) * (4 if isinstance(value, str) else 1) for value in column)


def _too_large(where: str) -> LbmError:
    limit = f"{MAX_EPISODE_BYTES / 1e9:g} GB"
    return LbmError(f"{where} passes the limit of {limit} an episode. Use JPEG images, or fewer cameras or steps.")
