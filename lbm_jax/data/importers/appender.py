"""Adds encoded episodes to a dataset whose first episode fixes the features."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lbm_jax.data.importers.encoding import EncodedEpisode
from lbm_jax.data.metadata import FEATURES_FILE, Feature, read_dataset
from lbm_jax.data.writer import FLAGS, DatasetWriter, read_info, sole_writer
from lbm_jax.errors import LbmError

BYTES_PER_SHARD = 256 * 2**20
_NAME = "episodes"


class Appender:
    def __init__(self, folder: Path, split: str, closing: contextlib.ExitStack) -> None:
        self._folder, self._split, self._closing = folder, split, closing
        self._writer: DatasetWriter | None = None
        if info := read_info(folder):
            stored = read_dataset(folder).split(info.splits[0].name, partial=True)
            self._start(
                {key: each for key, each in stored.step_features.items() if key not in FLAGS}, stored.episode_features
            )

    @property
    def episodes(self) -> int:
        return self._writer.episodes if self._writer else 0

    def add(self, where: str, episode: EncodedEpisode, remedy: str) -> None:
        """`remedy` ends the error for an episode that is unlike the first."""
        writer = self._writer or self._start(episode.step_features, episode.episode_features)
        difference = _difference(self._step_features, episode.step_features, episode.steps)
        if difference := difference or _difference(self._episode_features, episode.episode_features, episode.metadata):
            raise LbmError(f"{where}: {difference}. {remedy}")
        writer.add(episode.steps, episode.metadata)

    def _start(self, step_features: dict[str, Feature], episode_features: dict[str, Feature]) -> DatasetWriter:
        self._step_features, self._episode_features = step_features, episode_features
        self._writer = DatasetWriter(
            self._folder,
            _NAME,
            step_features,
            episode_features,
            split=self._split,
            bytes_per_shard=BYTES_PER_SHARD,
            locked=True,
        )
        self._closing.enter_context(self._writer)
        self._closing.callback(self._writer.finish_shard)  # After an exception too: episodes may be all there is.
        return self._writer


@contextlib.contextmanager
def appending(folder: Path, split: str = "train") -> Iterator[Appender]:
    with sole_writer(folder), contextlib.ExitStack() as closing:
        yield Appender(folder, split, closing)


def foreign_files(folder: Path) -> list[str]:
    """The files that show the folder to be someone else's."""
    info = read_info(folder) if folder.is_dir() else None
    if info and info.name == _NAME:
        return []
    # A kill between the first shard and the list of shards leaves these.
    own = {folder / FEATURES_FILE, *folder.glob(f"{_NAME}-*.tfrecord-00000")}
    return sorted(path.name for path in folder.glob("[!.]*") if path not in own)


def _difference(expected: Mapping[str, Feature], found: Mapping[str, Feature], values: Mapping[str, Any]) -> str | None:
    for key in sorted(found.keys() ^ expected.keys()):
        return f"'{key}' is {'new' if key in found else 'absent'}, unlike in the first episode"
    for key, feature in expected.items():
        if found[key] != feature and not _fits(values[key], found[key], feature):
            return f"'{key}' is {_describe(found[key])}, and was {_describe(feature)} in the first episode"
    return None


def _fits(values: Any, found: Feature, expected: Feature) -> bool:
    """Whether numbers of another type keep their values in the dataset's."""
    if (found.kind, expected.kind, found.shape) != ("tensor", "tensor", expected.shape):
        return False
    with np.errstate(invalid="ignore"):
        return bool(np.array_equal(np.asarray(values).astype(expected.dtype), values))


def _describe(feature: Feature) -> str:
    return "text" if feature.kind == "text" else f"{feature.dtype} {list(feature.shape)}"
