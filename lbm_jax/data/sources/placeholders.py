"""Finds the all-black images that datasets store in place of an absent camera."""

from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Bool, Int

from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.datasets.index import Index
from lbm_jax.data.datasets.table import Rows, Table
from lbm_jax.data.sources.filters import BLOCK_FRAMES
from lbm_jax.robot.letterbox import is_placeholder

_VERSION = 1
_SMALLEST = 4  # Of each block's distinct images.
_DECODED_AT_ONCE = 64
_LEAST_SHARE = 0.01  # Of the frames. Fewer do not teach a policy to do with a set of cameras.


class Placeholders:
    """Tells from the index which cameras a frame really has. `keys` are the features, by camera."""

    def __init__(self, index: Index, keys: Mapping[str, str]) -> None:
        self._index = index
        self._keys = dict(keys)
        self._black = {camera: _black_images(index, key) for camera, key in keys.items()}

    @property
    def cameras(self) -> tuple[str, ...]:
        """Returns the cameras that have a placeholder in some frame."""
        return tuple(camera for camera, black in self._black.items() if len(black))

    def absent(self, camera: str, frames: Int[np.ndarray, " batch"]) -> Bool[np.ndarray, " batch"]:
        """Tells at which frames the camera's image is a placeholder."""
        return np.isin(_identities(self._index, self._keys[camera], frames), self._black[camera])

    def camera_sets(self, frames: Int[np.ndarray, " batch"]) -> tuple[tuple[str, ...], ...]:
        """Lists the sets of real cameras that are common in these frames, the most common first."""
        present = np.column_stack([~self.absent(camera, frames) for camera in self._keys])
        rows, counts = np.unique(present, axis=0, return_counts=True)
        sets = [tuple(camera for camera, has in zip(self._keys, row, strict=True) if has) for row in rows]
        # A robot that sends no image at all has a fault, unless the data has no image either.
        ranked = [row for row in np.argsort(-counts, kind="stable") if sets[row]]
        common = [row for row in ranked if counts[row] >= _LEAST_SHARE * len(frames)]
        return tuple(sets[row] for row in common or ranked[:1]) or ((),)


def _identities(index: Index, key: str, frames: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
    """Joins each image's length and checksum into one number, which sorts by length."""
    _, lengths, checksums = index.column(key)[frames].T
    return lengths << 32 | checksums


def _black_images(index: Index, key: str) -> Int[np.ndarray, " images"]:
    """Returns the identities of a camera's all-black images.

    It decodes only the likely ones: an image that fills a whole episode, and those that take the fewest bytes.
    """

    def find() -> Iterator[Rows]:
        starts = index.episode_starts
        likely: dict[int, int] = {}  # A frame of each image.
        for first, end in index.blocks(BLOCK_FRAMES):
            frames = np.arange(starts[first], starts[end])
            if not len(frames):
                continue
            identities = _identities(index, key, frames)
            begins = np.unique(starts[first : end + 1])[:-1] - starts[first]
            still = np.minimum.reduceat(identities, begins) == np.maximum.reduceat(identities, begins)
            rows = np.append(begins[still], np.unique(identities, return_index=True)[1][:_SMALLEST])
            likely |= dict(zip(identities[rows].tolist(), frames[rows].tolist(), strict=True))
        pairs = np.array(list(likely.items()), np.int64)
        for start in range(0, len(pairs), _DECODED_AT_ONCE):
            identities, frames = pairs[start : start + _DECODED_AT_ONCE].T
            samples = read_samples([{key: image} for image in index.images(key, frames)])
            yield {"black": identities[[is_placeholder(sample[key]) for sample in samples]]}

    return np.array(Table.cached("placeholders", [_VERSION, index.key, key], find)["black"])
