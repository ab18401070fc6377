"""Writes episodes from NumPy arrays as RLDS. The first episode of a dataset fixes its features."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.encoding import EncodedEpisode, encode_episode
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.provenance import IMPORT_FILE
from lbm_jax.data.datasets.rlds.examples import FEATURES_FILE
from lbm_jax.data.datasets.rlds.writer import FLAGS, DatasetWriter, read_info, sole_writer
from lbm_jax.errors import LbmError
from lbm_jax.io.storage import local_path

BYTES_PER_SHARD = 256 * 2**20
_NAME = "episodes"


class Appender:
    """Appends encoded episodes to a split, and checks that each has the first one's features."""

    def __init__(self, folder: Path, split: str, closing: contextlib.ExitStack) -> None:
        self._folder = folder
        self._split = split
        self._closing = closing
        self._writer: DatasetWriter | None = None
        if info := read_info(folder):
            stored = read_dataset(folder).split(info.splits[0].name, partial=True)
            self._start(
                {key: each for key, each in stored.step_features.items() if key not in FLAGS}, stored.episode_features
            )

    @property
    def episodes(self) -> int:
        """Returns the number of episodes in the split."""
        return self._writer.episodes if self._writer else 0

    def add(self, where: str, episode: EncodedEpisode, remedy: str) -> None:
        """Appends an episode. If it is unlike the first, the error starts with `where` and ends with `remedy`."""
        writer = self._writer or self._start(episode.step_features, episode.episode_features)
        difference = _difference(self._step_features, episode.step_features, episode.steps)
        if difference := difference or _difference(self._episode_features, episode.episode_features, episode.metadata):
            raise LbmError(f"{where}: {difference}. {remedy}")
        writer.add(episode.steps, episode.metadata)

    def _start(self, step_features: dict[str, Feature], episode_features: dict[str, Feature]) -> DatasetWriter:
        self._step_features = step_features
        self._episode_features = episode_features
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
    """Locks the folder and yields an appender, whose last shard is finished on exit."""
    with sole_writer(folder), contextlib.ExitStack() as closing:
        yield Appender(folder, split, closing)


def foreign_files(folder: Path) -> list[str]:
    """Returns the names of the files that show the folder to belong to another writer."""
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
    """Tells whether numbers of another dtype keep their values when cast to the dataset's."""
    if (found.kind, expected.kind, found.shape) != ("tensor", "tensor", expected.shape):
        return False
    with np.errstate(invalid="ignore"):
        return bool(np.array_equal(np.asarray(values).astype(expected.dtype), values))


def _describe(feature: Feature) -> str:
    return "text" if feature.kind == "text" else f"{feature.dtype} {list(feature.shape)}"


class EpisodeWriter:
    """Appends to one split of the dataset at `path`, or starts the dataset. Use it as a context manager.

    The first episode fixes the keys, shapes and types. Episodes that were added are kept if the block ends by an
    exception; a killed process loses those of its unfinished shard.
    """

    def __init__(
        self, path: str | os.PathLike[str], split: str = "train", *, images: Literal["png", "jpeg"] = "png"
    ) -> None:
        self._folder = local_path(path)
        self._split = split
        self._images = images
        if not isinstance(split, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", split, re.ASCII) or split == "all":
            raise LbmError(f"{path}: TFDS allows no split named {split!r:.80}. Use a word such as 'train' or 'val'.")
        if images not in ("png", "jpeg"):
            raise LbmError(f"{path}: images is {images!r:.80}. Choose from: jpeg, png.")
        self._closing = contextlib.ExitStack()
        self._appender: Appender | None = None
        self._closed_with: int | None = None

    @property
    def episodes(self) -> int:
        """Returns the split's number of episodes, including earlier runs', so that a script can resume from there."""
        return self._opened().episodes if self._closed_with is None else self._closed_with

    def add(self, steps: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> None:
        """Adds one episode. One that is refused leaves the dataset as it was.

        A value of `steps` is uint8 images `[steps, height, width, 3]`, numbers `[steps, ...]`, one str for the whole
        episode, or a str a step. A value of `metadata` is a str, a number or an array.
        """
        appender = self._opened()
        metadata = {} if metadata is None else metadata
        where = f"{self._folder}, episode {appender.episodes}"
        if not isinstance(steps, Mapping) or not isinstance(metadata, Mapping):
            raise LbmError(f"{where}: steps and metadata are dicts. Give the steps as {{key: array [steps, ...]}}.")
        episode = encode_episode(where, steps.items(), metadata, self._images)
        appender.add(where, episode, "Make them agree, or write to a new folder.")

    def __enter__(self) -> Self:
        if (self._folder / IMPORT_FILE).exists():
            raise LbmError(f"{self._folder} holds an import, which only `lbm data import` adds to. Name a new folder.")
        if others := foreign_files(self._folder):
            raise LbmError(f"{self._folder} already holds other files, such as {others[0]}. Name a new folder.")
        self._appender = self._closing.enter_context(appending(self._folder, self._split))
        self._closed_with = None
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        appender = self._opened()
        self._appender = None
        try:
            self._closing.__exit__(kind, error, trace)
        finally:
            self._closed_with = appender.episodes

    def _opened(self) -> Appender:
        if self._appender is None:
            raise LbmError(f"{self._folder}: the writer is not open. Use it as `with EpisodeWriter(path) as writer:`.")
        return self._appender
