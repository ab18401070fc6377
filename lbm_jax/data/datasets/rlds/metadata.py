"""A TFDS folder's description of itself: its shards and its features."""

import dataclasses
import itertools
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

from lbm_jax.data.datasets.provenance import IMPORT_FILE, IMPORT_SPLIT, RESIZE_FILE, read_import_note
from lbm_jax.data.datasets.rlds.tfrecord import Record, RecordFile, TfRecordFile, damaged
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import storage
from lbm_jax.io.schema import read_json
from lbm_jax.io.storage import Location

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
STEPS = "steps/"

_FORMATS = ("tfrecord", "array_record")  # The first is the faster one to read single images from.


@dataclasses.dataclass(frozen=True)
class Feature:
    """One leaf. `shape` is that of one step's value. Text with a shape is stored as a tensor of its bytes."""

    kind: Literal["tensor", "text", "image", "unsupported"]
    shape: tuple[int | None, ...] = ()
    dtype: str = ""
    encoding: str = ""  # Of a tensor that is stored as its raw `bytes`, or as those under `zlib`.
    ragged: bool = False  # A step holds any number of such values.

    @property
    def is_blob(self) -> bool:
        """Whether a value is stored as one string of bytes."""
        return self.kind == "image" or (self.kind == "text" and not self.shape) or bool(self.encoding)

    @property
    def size(self) -> int:
        return math.prod(length or 0 for length in self.shape)


_UNSUPPORTED = Feature("unsupported")


@dataclasses.dataclass(frozen=True)
class Shard:
    path: Location
    stamp: storage.Stamp
    format: str
    split: str
    first: int  # The number of its first episode in the split.
    episodes: int

    def open(self) -> RecordFile:
        file = self._file()
        self._check_count(len(file))
        return file

    def records(self) -> Iterator[Record]:
        """In one pass."""
        count = 0
        for record in self._file():
            count += 1
            yield record
        self._check_count(count)

    def _file(self) -> RecordFile:
        if self.format == "tfrecord":
            return TfRecordFile(self.path, self.stamp.size)
        from lbm_jax.data.datasets.rlds.arrayrecord import ArrayRecordFile

        return ArrayRecordFile(self.path, self.stamp.size)

    def _check_count(self, count: int) -> None:
        if count != self.episodes:
            raise damaged(self.path, f"holds {count} episodes, but {INFO_FILE} lists {self.episodes}")


@dataclasses.dataclass(frozen=True)
class Split:
    folder: Location
    shards: tuple[Shard, ...]  # Those that are present and hold episodes.
    step_features: dict[str, Feature]
    episode_features: dict[str, Feature]
    listed: int = 0  # Episodes, with those of the missing shards.
    missing: tuple[Location, ...] = ()
    awaited: int = 0  # Episodes that an import set out to write, and has not.


@dataclasses.dataclass(frozen=True)
class Dataset:
    folder: Location
    version: str
    splits: dict[str, Split]

    @property
    def main_split(self) -> str:
        return "train" if "train" in self.splits else next(iter(self.splits), "train")

    def split(self, name: str, *, partial: bool = False) -> Split:
        if name not in self.splits:
            raise LbmError(f"{self.folder / INFO_FILE} has no split '{name}'. {suggest(name, self.splits)}")
        if not partial and (error := incompleteness(self.splits[name])):
            raise error
        return self.splits[name]


def incompleteness(split: Split) -> LbmError | None:
    """Returns the error for a split that a download, an import or a resize has not finished."""
    if split.missing:
        others = f", with {len(split.missing) - 1} more" if split.missing[1:] else ""
        is_copy = storage.has_file(split.folder, RESIZE_FILE)
        remedy = "Finish this copy by repeating its `lbm data resize`" if is_copy else "Download it"
        return LbmError(
            f"The shard {split.missing[0]} is missing{others}. {remedy}, or pass --partial to use those present."
        )
    if split.awaited:
        return LbmError(
            f"{split.folder} is an unfinished import, with {split.listed} of {split.listed + split.awaited} episodes. "
            "Repeat its `lbm data import` to finish it, or pass --partial to use those present."
        )
    return None


def find_version_folder(path: Location, preferred: str | None = None) -> tuple[Location, storage.Listing]:
    """Takes a version folder, or its parent where that has one version or the preferred one."""
    listing = storage.list_folder(path)
    if listing is None:
        raise LbmError(f"{path} is not a folder, or does not exist. Give the folder of an RLDS dataset.")
    if INFO_FILE in listing.files:
        return path, listing
    found = {name: storage.list_folder(path / name) for name in sorted(listing.folders) if not name.startswith(".")}
    versions = {name: inner for name, inner in found.items() if inner and INFO_FILE in inner.files}
    if not versions and IMPORT_FILE in listing.files:
        raise LbmError(f"{path} is an unfinished import, with no episodes. Repeat its `lbm data import` to finish it.")
    if not versions:
        raise LbmError(f"{path} has no {INFO_FILE}. Give the folder of an RLDS dataset.")
    if preferred not in versions and len(versions) > 1:
        raise LbmError(f"{path} holds {', '.join(versions)}. Name one of these folders.")
    version = preferred if preferred in versions else next(iter(versions))
    return path / version, versions[version]


def read_dataset(path: Location, preferred_version: str | None = None) -> Dataset:
    folder, listing = find_version_folder(path, preferred_version)
    description = read_json(folder / INFO_FILE)
    features = _read_features(folder / FEATURES_FILE)
    try:
        info = json_format.Parse(json.dumps(description), dataset_info_pb2.DatasetInfo(), ignore_unknown_fields=True)
        names = {split.name: {kind: _shard_names(info.name, split, kind) for kind in _FORMATS} for split in info.splits}
    except (json_format.ParseError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise LbmError(
            f"{folder / INFO_FILE} is not TFDS metadata: {cause:.200}. Restore it from its origin."
        ) from None
    note = read_import_note(folder) if IMPORT_FILE in listing.files else None
    splits = {}
    for split in info.splits:
        # The files decide: a dataset may come in both formats, and copies of the metadata often name the other one.
        present = [kind for kind in _FORMATS if listing.files.keys() & names[split.name][kind]]
        kind = present[0] if present else info.file_format or "tfrecord"
        if kind not in _FORMATS:
            raise LbmError(f"{folder / INFO_FILE}: fileFormat is {kind}. Use a tfrecord or array_record copy.")
        firsts = [0, *itertools.accumulate(split.shard_lengths)]
        listed = [each for each in zip(names[split.name][kind], firsts, split.shard_lengths, strict=False) if each[2]]
        shards = tuple(
            Shard(folder / name, listing.files[name], kind, split.name, first, episodes)
            for name, first, episodes in listed
            if name in listing.files
        )
        missing = tuple(folder / name for name, _, _ in listed if name not in listing.files)
        awaited = max(0, len(note.episodes) - firsts[-1]) if note and split.name == IMPORT_SPLIT else 0
        splits[split.name] = Split(folder, shards, *features, firsts[-1], missing, awaited)
    return Dataset(folder, info.version, splits)


def _shard_names(dataset: str, split: Any, kind: str) -> list[str]:
    if min(split.shard_lengths, default=0) < 0:
        raise ValueError("shardLengths has a negative number")
    template = naming.ShardedFileTemplate(
        data_dir=Path("."),
        template=split.filepath_template or naming.DEFAULT_FILENAME_TEMPLATE,
        dataset_name=dataset,
        split=split.name,
        filetype_suffix=kind,
    )
    return [path.name for path in template.sharded_filepaths(len(split.shard_lengths))]


def _read_features(path: Location) -> tuple[dict[str, Feature], dict[str, Feature]]:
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
    shape = tuple(feature.shape)
    dtype = np.dtype(feature.np_dtype)
    if isinstance(feature, tfds.features.Image):
        # Pillow would cut 16-bit colour to 8 bits.
        return Feature("image", shape, dtype.name) if dtype == np.uint8 or shape[-1] == 1 else _UNSUPPORTED
    if dtype.kind in "OSU" and not shape:
        return Feature("text")
    if dtype.kind in "biuf" and None not in shape:
        encoding = getattr(feature.to_json_content(), "encoding", "")
        return Feature("tensor", shape, dtype.name, "" if encoding == "none" else encoding)
    return _UNSUPPORTED
