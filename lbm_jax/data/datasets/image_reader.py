"""Reads indexed images out of their files: the bytes of a whole batch at once, and then one image at a time."""

import abc
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
from jaxtyping import Int

from lbm_jax.data.datasets.images import decode_camera_image
from lbm_jax.errors import LbmError
from lbm_jax.io import storage
from lbm_jax.io.storage import Location
from lbm_jax.robot.codec import RgbImage

_BYTES_AT_ONCE = 2**28

ByteRange = tuple[Location, int, int]  # A file, an offset and a length.


class Located(NamedTuple):
    """Locates a camera's stored images. Two images with the same length and checksum are the same image."""

    rows: Int[np.ndarray, "steps 3"]  # The offset, length and checksum of each.


class StoredImage(NamedTuple):
    """Refers to an image that has not been read yet."""

    reader: "ImageReader"
    key: str
    offset: int
    length: int
    checksum: int
    chunk: tuple[int, ...]  # Its episode's `EpisodeColumns.chunk`.
    view: Callable[[np.ndarray], RgbImage] | None = None  # What the source does to the decoded pixels.
    read: Callable[[ByteRange], bytes] | None = None  # Gives its bytes, where this host has a copy of them.


class ImageReader(abc.ABC):
    """Turns one shard's stored images into pixels. Images of one group come from one read."""

    is_video = False

    def group(self, image: StoredImage) -> Hashable:
        """Returns a key that is equal for images that come from one read."""
        return image.offset

    @abc.abstractmethod
    def byte_range(self, group: Sequence[StoredImage]) -> ByteRange:
        """Returns the file, offset and length to read for a group."""

    @abc.abstractmethod
    def decode(self, group: Sequence[StoredImage], content: bytes) -> Iterable[tuple[int, np.ndarray]]:
        """Yields each image's place in the group and its RGB pixels, in any order."""


class FileImages(ImageReader):
    """Reads PNG or JPEG files that are stored whole within a larger file."""

    def __init__(self, path: Location) -> None:
        self.path = path

    def byte_range(self, group: Sequence[StoredImage]) -> ByteRange:
        return self.path, group[0].offset, group[0].length

    def decode(self, group: Sequence[StoredImage], content: bytes) -> Iterable[tuple[int, np.ndarray]]:
        return enumerate([self.decode_one(group[0], content)] * len(group))

    def decode_one(self, image: StoredImage, content: bytes) -> np.ndarray:
        """Verifies an image's checksum and decodes it."""
        where = f"at byte {image.chunk[0] or image.offset}"
        if checksum(content) != image.checksum:
            raise damaged(self.path, f"has changed {where} since it was indexed")
        try:
            return decode_camera_image(content)
        except OSError:
            raise damaged(self.path, f"holds an unreadable '{image.key}' {where}") from None


def read_images(images: Sequence[StoredImage]) -> Iterator[tuple[int, RgbImage]]:
    """Yields each image's place in `images` and its pixels, in any order. Use each at once, while it is in cache."""
    groups = _groups(images)
    members = [[images[place] for place in places] for places in groups]
    ranges = [group[0].reader.byte_range(group) for group in members]
    uncopied = _contents([each for each, group in zip(ranges, members, strict=True) if not group[0].read])
    for places, group, wanted in zip(groups, members, ranges, strict=True):
        content = group[0].read(wanted) if group[0].read else next(uncopied)
        for number, pixels in group[0].reader.decode(group, content):
            view = group[number].view
            yield places[number], view(pixels) if view else pixels


def byte_ranges(images: Sequence[StoredImage]) -> list[ByteRange]:
    """Returns the ranges that `read_images` would read. For some of the images, it reads only within those."""
    return [images[places[0]].reader.byte_range([images[each] for each in places]) for places in _groups(images)]


def _groups(images: Sequence[StoredImage]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for place, image in enumerate(images):
        groups.setdefault((image.reader, image.reader.group(image), image.read), []).append(place)
    return list(groups.values())


def read_samples(samples: Sequence[Mapping[str, StoredImage]]) -> list[dict[str, RgbImage]]:
    """Returns each sample's decoded images, by camera."""
    decoded = dict(read_images([image for sample in samples for image in sample.values()]))
    pixels = map(decoded.__getitem__, range(len(decoded)))
    return [{camera: next(pixels) for camera in sample} for sample in samples]


def checksum(data: bytes) -> int:
    """Returns the CRC32C, masked as TFRecord stores it."""
    crc = google_crc32c.value(data)
    return int((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def damaged(shard: Location, how: str) -> LbmError:
    """Returns the error for a damaged shard. `how` completes the sentence "The shard PATH ..."."""
    return LbmError(f"The shard {shard} {how}. Download or record it again.")


def _contents(ranges: Sequence[ByteRange]) -> Iterator[bytes]:
    count = max(1, _BYTES_AT_ONCE // max((length + 1 for _, _, length in ranges), default=1))
    for first in range(0, len(ranges), count):
        try:
            contents = storage.read_ranges(ranges[first : first + count])
        except FileNotFoundError as error:
            raise damaged(error.filename, "is missing") from None
        yield from contents
