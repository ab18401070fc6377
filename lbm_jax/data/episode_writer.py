"""Writes episodes from NumPy arrays as RLDS, for data in a format that has no importer."""

import contextlib
import os
import re
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Literal, Self

from lbm_jax.data.importers.appender import Appender, appending, foreign_files
from lbm_jax.data.importers.encoding import encode_episode
from lbm_jax.data.provenance import IMPORT_FILE
from lbm_jax.errors import LbmError
from lbm_jax.files.paths import local_path


class EpisodeWriter:
    """A context manager that appends to one split of the dataset at `path`, or starts the dataset.

    The first episode fixes the keys, shapes and types. Episodes that were added are kept if the block ends by an
    exception; a killed process loses those of its unfinished shard.
    """

    def __init__(
        self, path: str | os.PathLike[str], split: str = "train", *, images: Literal["png", "jpeg"] = "png"
    ) -> None:
        self._folder, self._split, self._images = local_path(path), split, images
        if not isinstance(split, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", split, re.ASCII) or split == "all":
            raise LbmError(f"{path}: TFDS allows no split named {split!r:.80}. Use a word such as 'train' or 'val'.")
        if images not in ("png", "jpeg"):
            raise LbmError(f"{path}: images is {images!r:.80}. Choose from: jpeg, png.")
        self._closing = contextlib.ExitStack()
        self._appender: Appender | None = None
        self._closed_with: int | None = None

    @property
    def episodes(self) -> int:
        """How many the split holds, with those from earlier runs: where a script should go on from."""
        return self._opened().episodes if self._closed_with is None else self._closed_with

    def add(self, steps: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> None:
        """Adds one episode. One that is refused leaves the dataset as it was.

        A value of `steps` is uint8 pictures `[steps, height, width, 3]`, numbers `[steps, ...]`, one str for the whole
        episode, or a str a step. A value of `metadata` is a str, a number or an array.
        """
        appender, metadata = self._opened(), {} if metadata is None else metadata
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
        self._appender, self._closed_with = self._closing.enter_context(appending(self._folder, self._split)), None
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        appender, self._appender = self._opened(), None
        try:
            self._closing.__exit__(kind, error, trace)
        finally:
            self._closed_with = appender.episodes

    def _opened(self) -> Appender:
        if self._appender is None:
            raise LbmError(f"{self._folder}: the writer is not open. Use it as `with EpisodeWriter(path) as writer:`.")
        return self._appender
