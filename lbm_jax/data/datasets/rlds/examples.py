"""Decodes values from one stored episode, a `tf.train.Example` in which each step feature is one flat list."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from lbm_jax.data.datasets.base import EpisodeColumns, Feature, Split
from lbm_jax.data.datasets.image_reader import Located, checksum, damaged
from lbm_jax.data.datasets.images import decode_stored_image
from lbm_jax.data.datasets.rlds.tfrecord import Record
from lbm_jax.io.storage import Location

FEATURES_FILE = "features.json"
STEPS = "steps/"

# A sequence inside a step is stored as all the episode's items, and the number of them in each step.
_ITEMS = "/ragged_flat_values"
_LENGTHS = "/ragged_row_lengths_0"
_PACKED = "bytes", "zlib"  # The encodings of a tensor that is no list of numbers.


class StoredEpisode:
    """Parses one record, and decodes its features on request."""

    def __init__(self, split: Split, shard: Location, record: bytes) -> None:
        self._split = split
        self._shard = shard
        try:
            self._example = tf_example_pb2.Example.FromString(record)
        except DecodeError:
            raise damaged(shard, "holds a record that is not an episode") from None
        self._lists = self._example.features.feature
        counts = {
            len(self._list(STEPS + key, feature)) / (1 if _is_blob(feature) else feature.size)
            for key, feature in split.step_features.items()
            if feature.kind != "unsupported" and not feature.ragged and (_is_blob(feature) or feature.size)
        }
        if len(counts) != 1 or max(counts) % 1:
            raise damaged(shard, f"holds an episode that does not match {FEATURES_FILE}")
        self.steps = int(counts.pop())

    def values(self, key: str, feature: Feature) -> np.ndarray:
        """Returns a step feature decoded, with a first axis of steps. A ragged feature holds one array per step."""
        if not feature.ragged:
            return self._decode(key, feature)
        items = self._decode(key + _ITEMS, feature)
        lengths = self._lists[key + _LENGTHS].int64_list.value
        if len(lengths) != self.steps or sum(lengths) != len(items):
            raise damaged(self._shard, f"holds a '{key}' whose lengths do not match its items")
        return np.fromiter(np.split(items, np.cumsum(lengths, dtype=int))[:-1], object)

    def own_value(self, key: str, feature: Feature) -> np.ndarray:
        """Returns a feature of the episode as a whole, with a first axis of one."""
        if len(values := self._decode(key, feature)) != 1:
            raise damaged(self._shard, f"holds a '{key}' that does not match {FEATURES_FILE}")
        return values

    def columns(self, record: Record) -> EpisodeColumns:
        """Returns what the index keeps of the episode."""
        steps: dict[str, Any] = {}
        for key, feature in self._split.step_features.items():
            if feature.kind == "image" and feature.is_indexed and not feature.encoding:
                steps[key] = self._locate(STEPS + key, record)
            elif feature.is_indexed:
                steps[key] = _as_stored(self.values(STEPS + key, feature), feature)
        own = {
            key: each for key, each in self._split.episode_features.items() if each.is_indexed and each.kind != "image"
        }
        metadata = {key: _as_stored(self.own_value(key, each), each)[0] for key, each in own.items()}
        return EpisodeColumns(steps, metadata, record.chunk)

    def blobs(self, key: str) -> Sequence[bytes]:
        """Returns a feature's stored byte strings, undecoded."""
        blobs: Sequence[bytes] = self._lists[key].bytes_list.value
        return blobs

    def with_blobs(self, blobs: Mapping[str, Sequence[bytes]]) -> bytes:
        """Replaces these features' byte strings, and returns the new record."""
        for key, values in blobs.items():
            self._lists[key].bytes_list.value[:] = values
        return bytes(self._example.SerializeToString(deterministic=True))

    def _locate(self, key: str, record: Record) -> Located:
        """Finds each image's offset in the record by searching, since protobuf stores bytes verbatim and in order."""
        places = []
        start = 0
        for blob in self.blobs(key):
            found = start + 1 + max(1, -(-len(blob).bit_length() // 7))  # After a tag and the length, if it comes next.
            if not record.content.startswith(blob, found):
                found = record.content.find(blob)
            places.append((record.offset + found, len(blob), checksum(blob)))
            start = found + len(blob)
        return Located(np.array(places, np.int64).reshape(-1, 3))

    def _decode(self, key: str, feature: Feature) -> np.ndarray:
        stored = self._list(key, feature)
        if feature.kind == "text" and feature.shape:
            codes = self._decode(key, dataclasses.replace(feature, kind="tensor")).astype(np.uint8)
            stored = [row.tobytes().rstrip(b"\0") for row in codes]
        if feature.kind == "text":
            return np.array([text.decode(errors="replace") for text in stored], object)
        try:
            if feature.kind == "image" and not feature.encoding:
                images = [decode_stored_image(blob, feature.shape[-1] or 3, feature.dtype) for blob in stored]
                alike = len({image.shape for image in images}) <= 1
                return np.array(images) if alike else np.fromiter(images, object)
            if feature.encoding in _PACKED:
                numbers = np.array([_unpack(blob, feature) for blob in stored], feature.dtype)
            else:  # Every float is stored as float32, and everything else as int64.
                numbers = np.array(stored, np.float32 if _is_float(feature) else np.int64).astype(feature.dtype)
            return numbers.reshape(-1, *(length or 0 for length in feature.shape))
        except (OSError, ValueError, zlib.error):
            raise damaged(self._shard, f"holds an unreadable '{key}'") from None

    def _list(self, key: str, feature: Feature) -> Sequence[Any]:
        if _is_blob(feature):
            return self.blobs(key)
        stored = self._lists[key]
        values: Sequence[Any] = (stored.float_list if _is_float(feature) else stored.int64_list).value
        return values


def _is_blob(feature: Feature) -> bool:
    """Tells whether a value is stored as one string of bytes."""
    if feature.encoding:
        return feature.encoding in _PACKED
    return feature.kind == "image" or (feature.kind == "text" and not feature.shape)


def _as_stored(values: np.ndarray, feature: Feature) -> np.ndarray:
    return values.astype(np.float32) if feature.dtype == "float64" and not feature.encoding else values


def _is_float(feature: Feature) -> bool:
    return feature.dtype.startswith("float")


def _unpack(blob: bytes, feature: Feature) -> np.ndarray:
    if feature.encoding == "zlib":  # One byte more than belongs there is enough to refuse it.
        blob = zlib.decompressobj().decompress(blob, feature.size * np.dtype(feature.dtype).itemsize + 1)
    return np.frombuffer(blob, feature.dtype).reshape(feature.size)
