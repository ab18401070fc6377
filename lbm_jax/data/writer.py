"""Writes RLDS that stock TFDS opens, one episode at a time."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf import json_format
from tensorflow_datasets.core.proto import dataset_info_pb2
from tensorflow_datasets.proto import tf_example_pb2

from lbm_jax.data import tfrecord
from lbm_jax.data.metadata import FEATURES_FILE, INFO_FILE, STEPS, Feature
from lbm_jax.files import atomic
from lbm_jax.files.documents import read_json

# Shard names carry no total, so that a dataset can grow without renaming them.
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
_FLAGS = {name: Feature("tensor", (), "bool") for name in ("is_first", "is_last", "is_terminal")}

Column = np.ndarray | Sequence[str] | Sequence[bytes]


class DatasetWriter:
    """Appends to the `train` split. After every finished shard the folder is a whole dataset.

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
        episodes_per_shard: int = 50,
    ) -> None:
        self._folder, self._episodes_per_shard = folder, episodes_per_shard
        self._step_features, self._episode_features = {**step_features, **_FLAGS}, episode_features
        self._info = dataset_info_pb2.DatasetInfo(
            name=name, version="1.0.0", description=description, file_format="tfrecord"
        )
        if (folder / INFO_FILE).exists():
            json_format.ParseDict(read_json(folder / INFO_FILE), self._info)
        else:
            self._info.splits.add(name="train", filepath_template=_TEMPLATE)
            steps = tfds.features.Dataset(_nested(self._step_features))
            schema = tfds.features.FeaturesDict({"steps": steps, **_nested(episode_features)})
            atomic.write_json(folder / FEATURES_FILE, json_format.MessageToDict(schema.to_proto()))
        self._split = self._info.splits[0]
        self._open = contextlib.ExitStack()
        self._file: BinaryIO | None = None
        self._pending = 0

    @property
    def episodes(self) -> int:
        return int(sum(self._split.shard_lengths)) + self._pending

    def add(self, steps: Mapping[str, Column], episode: Mapping[str, Any]) -> None:
        """Tensors are `[steps, ...]` arrays, text is a string a step, and images are PNG or JPEG bytes a step."""
        count = len(next(iter(steps.values())))
        first, last = np.arange(count) == 0, np.arange(count) == count - 1
        columns = {"is_first": first, "is_last": last, "is_terminal": last, **steps}
        example = tf_example_pb2.Example()
        for key, feature in self._step_features.items():
            _store(example, STEPS + key, feature, columns[key], count)
        for key, feature in self._episode_features.items():
            _store(example, key, feature, [episode[key]], 1)
        if self._file is None:
            shard = self._folder / f"{self._info.name}-train.tfrecord-{len(self._split.shard_lengths):05d}"
            self._file = self._open.enter_context(self._open.enter_context(atomic.replacing(shard)).open("wb"))
        record = example.SerializeToString(deterministic=True)
        tfrecord.write_record(self._file, record)
        self._split.num_bytes += len(record)
        self._pending += 1
        if self._pending == self._episodes_per_shard:
            self._finish_shard()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error:
            self._open.__exit__(kind, error, trace)
        elif self._pending:
            self._finish_shard()

    def _finish_shard(self) -> None:
        self._open.close()
        self._split.shard_lengths.append(self._pending)
        self._file, self._pending = None, 0
        atomic.write_json(self._folder / INFO_FILE, json_format.MessageToDict(self._info))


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
            branch[leaf] = tfds.features.Image(shape=feature.shape)
        elif feature.kind == "text":
            branch[leaf] = tfds.features.Text()
        else:
            branch[leaf] = tfds.features.Tensor(shape=feature.shape, dtype=np.dtype(feature.dtype).type)
    return tree
