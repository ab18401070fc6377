"""Values out of one stored episode, a `tf.train.Example` in which each step feature is one flat list."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from lbm_jax.data.datasets.images import decode_stored_image
from lbm_jax.data.datasets.rlds.metadata import FEATURES_FILE, STEPS, Feature, Split
from lbm_jax.data.datasets.rlds.tfrecord import damaged
from lbm_jax.io.storage import Location

# A sequence inside a step is stored as all the episode's items, and the number of them in each step.
_ITEMS = "/ragged_flat_values"
_LENGTHS = "/ragged_row_lengths_0"


class StoredEpisode:
    def __init__(self, split: Split, shard: Location, record: bytes) -> None:
        self._shard = shard
        try:
            self._example = tf_example_pb2.Example.FromString(record)
        except DecodeError:
            raise damaged(shard, "holds a record that is not an episode") from None
        self._lists = self._example.features.feature
        counts = {
            len(self._list(STEPS + key, feature)) / (1 if feature.is_blob else feature.size)
            for key, feature in split.step_features.items()
            if feature.kind != "unsupported" and not feature.ragged and (feature.is_blob or feature.size)
        }
        if len(counts) != 1 or max(counts) % 1:
            raise damaged(shard, f"holds an episode that does not match {FEATURES_FILE}")
        self.steps = int(counts.pop())

    def values(self, key: str, feature: Feature) -> np.ndarray:
        """Decoded, with a first axis of steps. A ragged feature holds one array for each step."""
        if not feature.ragged:
            return self._decode(key, feature)
        items = self._decode(key + _ITEMS, feature)
        lengths = self._lists[key + _LENGTHS].int64_list.value
        if len(lengths) != self.steps or sum(lengths) != len(items):
            raise damaged(self._shard, f"holds a '{key}' whose lengths do not match its items")
        return np.fromiter(np.split(items, np.cumsum(lengths, dtype=int))[:-1], object)

    def own_value(self, key: str, feature: Feature) -> np.ndarray:
        """A feature of the episode as a whole, with a first axis of one."""
        if len(values := self._decode(key, feature)) != 1:
            raise damaged(self._shard, f"holds a '{key}' that does not match {FEATURES_FILE}")
        return values

    def blobs(self, key: str) -> Sequence[bytes]:
        blobs: Sequence[bytes] = self._lists[key].bytes_list.value
        return blobs

    def with_blobs(self, blobs: Mapping[str, Sequence[bytes]]) -> bytes:
        """Replaces these features, and returns the new record."""
        for key, values in blobs.items():
            self._lists[key].bytes_list.value[:] = values
        return bytes(self._example.SerializeToString(deterministic=True))

    def _decode(self, key: str, feature: Feature) -> np.ndarray:
        stored = self._list(key, feature)
        if feature.kind == "text" and feature.shape:
            codes = self._decode(key, dataclasses.replace(feature, kind="tensor")).astype(np.uint8)
            stored = [row.tobytes().rstrip(b"\0") for row in codes]
        if feature.kind == "text":
            return np.array([text.decode(errors="replace") for text in stored], object)
        try:
            if feature.kind == "image":
                images = [decode_stored_image(blob, feature.shape[-1] or 3, feature.dtype) for blob in stored]
                alike = len({image.shape for image in images}) <= 1
                return np.array(images) if alike else np.fromiter(images, object)
            if feature.encoding:
                numbers = np.array([_unpack(blob, feature) for blob in stored], feature.dtype)
            else:  # Every float is stored as float32, and everything else as int64.
                numbers = np.array(stored, np.float32 if _is_float(feature) else np.int64).astype(feature.dtype)
            return numbers.reshape(-1, *(length or 0 for length in feature.shape))
        except (OSError, ValueError, zlib.error):
            raise damaged(self._shard, f"holds an unreadable '{key}'") from None

    def _list(self, key: str, feature: Feature) -> Sequence[Any]:
        if feature.is_blob:
            return self.blobs(key)
        stored = self._lists[key]
        values: Sequence[Any] = (stored.float_list if _is_float(feature) else stored.int64_list).value
        return values


def _is_float(feature: Feature) -> bool:
    return feature.dtype.startswith("float")


def _unpack(blob: bytes, feature: Feature) -> np.ndarray:
    if feature.encoding == "zlib":  # One byte more than belongs there is enough to refuse it.
        blob = zlib.decompressobj().decompress(blob, feature.size * np.dtype(feature.dtype).itemsize + 1)
    return np.frombuffer(blob, feature.dtype).reshape(feature.size)
