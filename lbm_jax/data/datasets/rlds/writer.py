"""Writes RLDS that stock TFDS opens, one episode at a time."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

import filelock
import numpy as np
import tensorflow_datasets as tfds
from google.protobuf import json_format
from tensorflow_datasets.core.proto import dataset_info_pb2
from tensorflow_datasets.proto import tf_example_pb2

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.provenance import RESIZE_FILE
from lbm_jax.data.datasets.rlds import tfrecord
from lbm_jax.data.datasets.rlds.examples import FEATURES_FILE, STEPS
from lbm_jax.data.datasets.rlds.metadata import INFO_FILE
from lbm_jax.errors import LbmError
from lbm_jax.io import atomic
from lbm_jax.io.schema import read_json

# Shard names carry no total, so that a dataset can grow without renaming them.
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
FLAGS = {name: Feature("tensor", (), "bool") for name in ("is_first", "is_last", "is_terminal")}

Column = np.ndarray | Sequence[str] | Sequence[bytes]


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Keeps other writers out of the folder. The system drops the lock if the process is killed."""
    if folder.exists() and not folder.is_dir():
        raise LbmError(f"{folder} is a file. Name a new folder.")
    if (folder / RESIZE_FILE).exists():
        raise LbmError(f"{folder} is a resized copy. Add to its origin, and resize that again.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".writer.lock", thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise LbmError(f"{folder} is open in another writer. Let that one finish, or name another folder.") from None
    with held:
        for left_by_a_kill in folder.glob(".*.tfrecord-*.partial"):
            left_by_a_kill.unlink()
        yield


def read_info(folder: Path) -> Any:
    """Returns the folder's `DatasetInfo`, or None before its first shard."""
    if not (folder / INFO_FILE).exists():
        return None
    try:
        info = json_format.Parse(json.dumps(read_json(folder / INFO_FILE)), dataset_info_pb2.DatasetInfo())
        if info.splits and all(split.filepath_template == _TEMPLATE for split in info.splits):
            return info
    except json_format.ParseError:
        pass
    raise LbmError(f"{folder} holds a dataset that another program wrote, which cannot grow. Name a new folder.")


class DatasetWriter:
    """Appends to one split. After every finished shard the folder is a whole dataset.

    Leaving the `with` block by an exception discards the unfinished shard only.
    """

    def __init__(
        self,
        folder: Path,
        name: str,
        step_features: Mapping[str, Feature],
        episode_features: Mapping[str, Feature],
        *,
        description: str = "",
        split: str = "train",
        episodes_per_shard: int = 50,
        bytes_per_shard: float = math.inf,
        locked: bool = False,  # The caller is already the folder's `sole_writer`.
    ) -> None:
        self._folder = folder
        self._episodes_per_shard = episodes_per_shard
        self._bytes_per_shard = bytes_per_shard
        self._step_features = {**step_features, **FLAGS}
        self._episode_features = episode_features
        with contextlib.ExitStack() as lock:
            if not locked:
                lock.enter_context(sole_writer(folder))
            self._info = read_info(folder)
            if self._info is None:
                self._info = dataset_info_pb2.DatasetInfo(
                    name=name, version="1.0.0", description=description, file_format="tfrecord"
                )
                steps = tfds.features.Dataset(_nested(self._step_features))
                schema = tfds.features.FeaturesDict({"steps": steps, **_nested(episode_features)})
                atomic.write_json(folder / FEATURES_FILE, json_format.MessageToDict(schema.to_proto()))
            self._lock = lock.pop_all()
        splits = {each.name: each for each in self._info.splits}
        self._split = splits.get(split) or self._info.splits.add(name=split, filepath_template=_TEMPLATE)
        self._open = contextlib.ExitStack()
        self._file: BinaryIO | None = None
        self._pending: list[tuple[int, int]] = []  # Each whole record's size, and where it ends in the open shard.

    @property
    def episodes(self) -> int:
        """Returns the number of episodes in the split, including those of the unfinished shard."""
        return int(sum(self._split.shard_lengths)) + len(self._pending)

    def add(self, steps: Mapping[str, Column], episode: Mapping[str, Any]) -> None:
        """Adds an episode.

        Tensors are `[steps, ...]` arrays, text is a str per step, and images are PNG or JPEG bytes.
        """
        count = len(next(iter(steps.values())))
        first = np.arange(count) == 0
        last = np.arange(count) == count - 1
        columns = {"is_first": first, "is_last": last, "is_terminal": last, **steps}
        example = tf_example_pb2.Example()
        for key, feature in self._step_features.items():
            _store(example, STEPS + key, feature, columns[key], count)
        for key, feature in self._episode_features.items():
            _store(example, key, feature, [episode[key]], 1)
        if self._file is None:
            shard = f"{self._info.name}-{self._split.name}.tfrecord-{len(self._split.shard_lengths):05d}"
            scratch = self._open.enter_context(atomic.replacing(self._folder / shard))
            self._file = self._open.enter_context(scratch.open("wb"))
        record = example.SerializeToString(deterministic=True)
        self._file.seek(self._pending[-1][1] if self._pending else 0)  # Over what an interrupted call left.
        tfrecord.write_record(self._file, record)
        self._pending.append((len(record), self._file.tell()))
        if len(self._pending) >= self._episodes_per_shard or self._file.tell() >= self._bytes_per_shard:
            self.finish_shard()

    def finish_shard(self) -> None:
        """Makes the episodes so far part of the dataset."""
        if not self._pending or self._file is None:
            return
        file = self._file
        pending = self._pending
        self._file = None
        self._pending = []
        with self._open:
            file.truncate(pending[-1][1])
        self._split.shard_lengths.append(len(pending))
        self._split.num_bytes += sum(size for size, _ in pending)
        atomic.write_json(self._folder / INFO_FILE, json_format.MessageToDict(self._info))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._lock:
            if error is None and self._pending:
                self.finish_shard()
            else:  # Only an exception stops a scratch file from becoming a shard.
                self._open.__exit__(kind or GeneratorExit, error or GeneratorExit(), trace)


def _store(example: Any, key: str, feature: Feature, column: Any, count: int) -> None:
    stored = example.features.feature[key]
    shape, expected = (np.shape(column), (count, *feature.shape)) if feature.kind == "tensor" else (len(column), count)
    if shape != expected:
        raise ValueError(f"{key} has shape {shape}, not {expected}")
    if feature.kind != "tensor":
        stored.bytes_list.value.extend(value.encode() if isinstance(value, str) else value for value in column)
    elif feature.dtype.startswith("float"):
        stored.float_list.value.extend(np.ravel(column).tolist())
    else:
        stored.int64_list.value.extend(np.ravel(column).astype(np.int64).tolist())


def _nested(features: Mapping[str, Feature]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, feature in features.items():
        *parents, leaf = key.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        if feature.kind == "image":
            branch[leaf] = tfds.features.Image(shape=feature.shape, dtype=np.dtype(feature.dtype or "uint8").type)
        elif feature.kind == "text":
            branch[leaf] = tfds.features.Text()
        else:
            branch[leaf] = tfds.features.Tensor(shape=feature.shape, dtype=np.dtype(feature.dtype).type)
    return tree
