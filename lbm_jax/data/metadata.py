"""A TFDS folder's description of itself: its shards and its features."""

import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf import json_format
from tensorflow_datasets.core import naming
from tensorflow_datasets.core.proto import dataset_info_pb2

from lbm_jax.data import tfrecord
from lbm_jax.errors import LbmError, suggest
from lbm_jax.files.documents import read_json

INFO_FILE, FEATURES_FILE = "dataset_info.json", "features.json"
STEPS = "steps/"


@dataclasses.dataclass(frozen=True)
class Feature:
    """One leaf. `shape` is that of one step's value."""

    kind: Literal["tensor", "text", "image", "unsupported"]
    shape: tuple[int | None, ...] = ()
    dtype: str = ""
    encoding: str = ""  # Of a tensor that is stored as its raw `bytes`, or as those under `zlib`.
    ragged: bool = False  # A step holds any number of such values.

    @property
    def is_blob(self) -> bool:
        """Whether a value is stored as one string of bytes."""
        return self.kind != "tensor" or bool(self.encoding)

    @property
    def size(self) -> int:
        return math.prod(length or 0 for length in self.shape)


_UNSUPPORTED = Feature("unsupported")


@dataclasses.dataclass(frozen=True)
class Shard:
    path: Path
    episodes: int

    def spans(self) -> list[tfrecord.Span]:
        spans = list(tfrecord.scan(self.path))
        if len(spans) != self.episodes:
            raise tfrecord.damaged(self.path, f"holds {len(spans)} episodes, but {INFO_FILE} lists {self.episodes}")
        return spans


@dataclasses.dataclass(frozen=True)
class Split:
    folder: Path
    shards: tuple[Shard, ...]
    step_features: dict[str, Feature]
    episode_features: dict[str, Feature]


def find_version_folder(path: Path) -> Path:
    """Takes a version folder, or its parent where that has one version."""
    if (path / INFO_FILE).is_file():
        return path
    versions = sorted(found.parent for found in path.glob(f"*/{INFO_FILE}"))
    if len(versions) == 1:
        return versions[0]
    if versions:
        raise LbmError(f"{path} holds {', '.join(version.name for version in versions)}. Name one of these folders.")
    problem = f"has no {INFO_FILE}" if path.exists() else "does not exist"
    raise LbmError(f"{path} {problem}. Give the folder of an RLDS dataset.")


def read_split(path: Path, name: str) -> Split:
    folder = find_version_folder(path)
    try:
        info = json_format.Parse(
            json.dumps(read_json(folder / INFO_FILE)), dataset_info_pb2.DatasetInfo(), ignore_unknown_fields=True
        )
    except json_format.ParseError as error:
        raise LbmError(f"{folder / INFO_FILE} is not TFDS metadata: {error} Restore it from its origin.") from None
    if info.file_format not in ("", "tfrecord"):
        raise LbmError(f"{folder / INFO_FILE}: fileFormat is {info.file_format}. Use a tfrecord copy of the dataset.")
    splits = {split.name: split for split in info.splits}
    if name not in splits:
        raise LbmError(f"{folder / INFO_FILE} has no split '{name}'. {suggest(name, splits)}")
    lengths = splits[name].shard_lengths
    template = naming.ShardedFileTemplate(
        data_dir=folder,
        template=splits[name].filepath_template or naming.DEFAULT_FILENAME_TEMPLATE,
        dataset_name=info.name,
        split=name,
        filetype_suffix="tfrecord",
    )
    shards = tuple(map(Shard, map(Path, template.sharded_filepaths(len(lengths))), lengths))
    for shard in shards:
        if not shard.path.is_file():
            raise tfrecord.damaged(shard.path, "is missing")
    return Split(folder, shards, *_read_features(folder / FEATURES_FILE))


def _read_features(path: Path) -> tuple[dict[str, Feature], dict[str, Feature]]:
    description = read_json(path)
    try:
        top = dict(tfds.features.FeatureConnector.from_json(description).items())
        steps = top.pop("steps").feature
    except (AttributeError, KeyError, TypeError, ValueError, json_format.ParseError):
        raise LbmError(f"{path} does not describe RLDS episodes. It needs a sequence named 'steps'.") from None
    # A sequence outside the steps is stored in another way, and no Open X-Embodiment dataset has one.
    about = {key: _UNSUPPORTED if feature.ragged else feature for key, feature in _leaves(top, "")}
    return dict(_leaves(steps, "")), about


def _leaves(features: Any, prefix: str) -> Iterator[tuple[str, Feature]]:
    for name, feature in sorted(features.items()):
        if isinstance(feature, tfds.features.FeaturesDict):
            yield from _leaves(feature, f"{prefix}{name}/")
        else:
            yield prefix + name, _describe(feature)


def _describe(feature: Any) -> Feature:
    if isinstance(feature, tfds.features.Sequence):
        item = _describe(feature.feature)
        return _UNSUPPORTED if item.ragged else dataclasses.replace(item, ragged=True)
    if not isinstance(feature, tfds.features.Image | tfds.features.Tensor):
        return _UNSUPPORTED
    shape, dtype = tuple(feature.shape), np.dtype(feature.np_dtype)
    if isinstance(feature, tfds.features.Image):
        # Pillow would cut 16-bit colour to 8 bits.
        return Feature("image", shape, dtype.name) if dtype == np.uint8 or shape[-1] == 1 else _UNSUPPORTED
    if dtype.kind in "OSU" and not shape:
        return Feature("text")
    if dtype.kind in "biuf" and None not in shape:
        encoding = getattr(feature.to_json_content(), "encoding", "")
        return Feature("tensor", shape, dtype.name, "" if encoding == "none" else encoding)
    return _UNSUPPORTED
