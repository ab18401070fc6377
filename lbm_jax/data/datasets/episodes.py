"""Whole episodes of an RLDS dataset, for reading from Python. It needs no index and no TensorFlow."""

import bisect
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import overload

import numpy as np

from lbm_jax.data.datasets.base import Split
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.rlds.examples import STEPS, StoredEpisode
from lbm_jax.data.datasets.rlds.metadata import rlds_shards
from lbm_jax.data.datasets.rlds.tfrecord import RecordFile
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io.storage import location


class Episode(Mapping[str, np.ndarray]):
    """Maps step feature keys to `[steps, ...]` arrays, which are decoded on access."""

    def __init__(self, split: Split, stored: StoredEpisode) -> None:
        self._split = split
        self._stored = stored

    @property
    def metadata(self) -> dict[str, object]:
        """Returns the features of the episode as a whole."""
        features = self._split.episode_features.items()
        return {key: self._stored.own_value(key, each)[0] for key, each in features if each.kind != "unsupported"}

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self:
            raise KeyError(f"{self._split.folder} has no step feature '{key}'. {suggest(str(key), self)}")
        if (feature := self._split.step_features[key]).kind == "unsupported":
            raise LbmError(f"{self._split.folder}: '{key}' is of a kind that is not supported. Read it with TFDS.")
        return self._stored.values(STEPS + key, feature)

    def __contains__(self, key: object) -> bool:
        return key in self._split.step_features

    def __iter__(self) -> Iterator[str]:
        return iter(self._split.step_features)

    def __len__(self) -> int:
        return len(self._split.step_features)


class Episodes(Sequence[Episode]):
    """Gives random access to a split's episodes, and keeps the latest shard open."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._shards = rlds_shards(split)
        self._starts = [0, *itertools.accumulate(shard.episodes for shard in split.shards)]
        self._latest: dict[int, RecordFile] = {}

    def __reduce__(self) -> tuple[type, tuple[Split]]:
        return type(self), (self._split,)

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | Sequence[Episode]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self._split.folder} has {len(self)} episodes, so none at {index}.")
        index %= len(self)
        number = bisect.bisect_right(self._starts, index) - 1
        shard = self._shards[number]
        self._latest = latest = {number: self._latest.get(number) or shard.open()}
        record = latest[number].read(index - self._starts[number])
        return Episode(self._split, StoredEpisode(self._split, shard.path, record))


def open_dataset(path: str | os.PathLike[str], split: str = "train", *, partial: bool = False) -> Sequence[Episode]:
    """Returns the episodes of one split, in file order.

    `path` is a TFDS version folder, or its parent if it has only one.

    It may be in a `gs://` or `s3://` bucket. `partial` leaves out the shards that are missing.
    """
    return Episodes(read_dataset(location(path)).split(split, partial=partial))
