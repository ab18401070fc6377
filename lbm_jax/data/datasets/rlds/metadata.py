"""A TFDS folder's description of itself: its shards and its features."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf import json_format
from tensorflow_datasets.core import naming
from tensorflow_datasets.core.proto import dataset_info_pb2

from lbm_jax.data.datasets.base import Dataset, EpisodeColumns, Feature, Shard, Split, distinct_ids
from lbm_jax.data.datasets.image_reader import FileImages, ImageReader, damaged
from lbm_jax.data.datasets.provenance import (
    IMPORT_FILE,
    IMPORT_SPLIT,
    RESIZE_FILE,
    TELEOP_FILE,
    read_import_note,
    read_teleop_note,
)
from lbm_jax.data.datasets.rlds.examples import FEATURES_FILE, StoredEpisode
from lbm_jax.data.datasets.rlds.tfrecord import Record, RecordFile, TfRecordFile
from lbm_jax.errors import LbmError
from lbm_jax.io import storage
from lbm_jax.io.schema import read_json
from lbm_jax.io.storage import Location

INFO_FILE = "dataset_info.json"

_FORMATS = ("tfrecord", "array_record")  # The first is the faster one to read single images from.


_UNSUPPORTED = Feature("unsupported")


@dataclasses.dataclass(frozen=True)
class RldsShard(Shard):
    """Describes one TFRecord or ArrayRecord file."""

    format: str

    def read_episodes(self, split: Split, entry: Path) -> Iterator[EpisodeColumns]:
        for record in self.records():
            yield StoredEpisode(split, self.path, record.content).columns(record)

    def image_reader(self, key: str, feature: Feature, entry: Callable[[], Path]) -> ImageReader:
        if feature.encoding:  # It is stored as a tensor.
            return super().image_reader(key, feature, entry)
        if self.format == "tfrecord":
            return FileImages(self.path)
        from lbm_jax.data.datasets.rlds.arrayrecord import ChunkImages

        return ChunkImages(self.path)

    def open(self) -> RecordFile:
        """Opens the file for random access, and checks its number of episodes."""
        file = self._file()
        self._check_count(len(file))
        return file

    def records(self) -> Iterator[Record]:
        """Yields the records, reading the file once from start to end."""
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


def rlds_shards(split: Split) -> list[RldsShard]:
    """Returns a split's shards, and raises if it is not RLDS."""
    shards = [shard for shard in split.shards if isinstance(shard, RldsShard)]
    if len(shards) < len(split.shards):
        raise LbmError(f"{split.folder} is not RLDS. Convert it with `lbm data import`, which also takes --size.")
    return shards


def _unfinished(folder: Location, missing: Sequence[Location], listed: int, awaited: int) -> str:
    if missing:
        others = f", with {len(missing) - 1} more" if missing[1:] else ""
        is_copy = storage.has_file(folder, RESIZE_FILE)
        remedy = "Finish this copy by repeating its `lbm data resize`" if is_copy else "Download it"
        return f"The shard {missing[0]} is missing{others}. {remedy}, or pass --partial to use those present."
    if awaited:
        return (
            f"{folder} is an unfinished import, with {listed} of {listed + awaited} episodes. "
            "Repeat its `lbm data import` to finish it, or pass --partial to use those present."
        )
    return ""


def find_version_folder(path: Location, preferred: str | None = None) -> tuple[Location, storage.Listing]:
    """Returns a version folder and its listing. `path` may be its parent, if that has one version or `preferred`."""
    listing = storage.list_folder(path)
    if listing is None:
        raise LbmError(f"{path} is not a folder, or does not exist. Give the folder of an RLDS or LeRobot dataset.")
    if INFO_FILE in listing.files:
        return path, listing
    found = {name: storage.list_folder(path / name) for name in sorted(listing.folders) if not name.startswith(".")}
    versions = {name: inner for name, inner in found.items() if inner and INFO_FILE in inner.files}
    if not versions and IMPORT_FILE in listing.files:
        raise LbmError(f"{path} is an unfinished import, with no episodes. Repeat its `lbm data import` to finish it.")
    if not versions:
        raise LbmError(f"{path} has no {INFO_FILE}. Give the folder of an RLDS or LeRobot dataset.")
    if preferred not in versions and len(versions) > 1:
        raise LbmError(f"{path} holds {', '.join(versions)}. Name one of these folders.")
    version = preferred if preferred in versions else next(iter(versions))
    return path / version, versions[version]


def read_rlds(path: Location, preferred_version: str | None = None) -> Dataset:
    """Lists an RLDS dataset's splits, shards and features from its metadata."""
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
    teleop = read_teleop_note(folder) if TELEOP_FILE in listing.files else None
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
            RldsShard(folder / name, listing.files[name], split.name, first, episodes, kind)
            for name, first, episodes in listed
            if name in listing.files
        )
        missing = tuple(folder / name for name, _, _ in listed if name not in listing.files)
        awaited = max(0, len(note.episodes) - firsts[-1]) if note and split.name == IMPORT_SPLIT else 0
        splits[split.name] = Split(
            folder,
            shards,
            *features,
            listed=firsts[-1],
            missing=missing,
            awaited=awaited,
            unfinished=_unfinished(folder, missing, firsts[-1], awaited),
            rate_hz=note.rate_hz if note else teleop.rate_hz if teleop else None,
            column_names=note.column_names if note else {},
            origin_ids=distinct_ids(list(note.episodes)) if note and split.name == IMPORT_SPLIT else (),
            action_shift=note.action_shift if note else 0,
        )
    return Dataset(folder, splits, info.version)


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
        image = Feature("image", shape, dtype.name)
        return image if image.is_indexed or shape[-1] == 1 else _UNSUPPORTED
    if dtype.kind in "OSU" and not shape:
        return Feature("text")
    if dtype.kind in "biuf" and None not in shape:
        encoding = getattr(feature.to_json_content(), "encoding", "")
        return Feature("tensor", shape, dtype.name, "" if encoding == "none" else encoding)
    return _UNSUPPORTED
