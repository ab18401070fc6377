"""Values out of one stored episode, a `tf.train.Example` in which each step feature is one flat list."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from lbm_jax.data import tfrecord
from lbm_jax.data.metadata import FEATURES_FILE, STEPS, Feature, Split
from lbm_jax.data.pictures import decode_stored_image

# A sequence inside a step is stored as all the episode's items, and the number of them in each step.
_ITEMS, _LENGTHS = "/ragged_flat_values", "/ragged_row_lengths_0"


class StoredEpisode:
    def __init__(self, split: Split, shard: Path, record: bytes) -> None:
        self._shard = shard
        try:
            self._lists = tf_example_pb2.Example.FromString(record).features.feature
        except DecodeError:
            raise tfrecord.damaged(shard, "holds a record that is not an episode") from None
        counts = {
            len(self._list(STEPS + key, feature)) / (1 if feature.is_blob else feature.size)
            for key, feature in split.step_features.items()
            if feature.kind != "unsupported" and not feature.ragged and (feature.is_blob or feature.size)
        }
        if len(counts) != 1 or max(counts) % 1:
            raise tfrecord.damaged(shard, f"holds an episode that does not match {FEATURES_FILE}")
        self.steps = int(counts.pop())

    def values(self, key: str, feature: Feature) -> np.ndarray:
        """Decoded, with a first axis of steps. A ragged feature holds one array for each step."""
        if not feature.ragged:
            return self._decode(key, feature)
        items, lengths = self._decode(key + _ITEMS, feature), self._lists[key + _LENGTHS].int64_list.value
        if len(lengths) != self.steps or sum(lengths) != len(items):
            raise tfrecord.damaged(self._shard, f"holds a '{key}' whose lengths do not match its items")
        return np.fromiter(np.split(items, np.cumsum(lengths, dtype=int))[:-1], object)

    def blobs(self, key: str) -> Sequence[bytes]:
        blobs: Sequence[bytes] = self._lists[key].bytes_list.value
        return blobs

    def _decode(self, key: str, feature: Feature) -> np.ndarray:
        stored = self._list(key, feature)
        if feature.kind == "text":
            return np.array([text.decode(errors="replace") for text in stored], object)
        try:
            if feature.kind == "image":
                return np.array([decode_stored_image(blob, feature.shape[-1] or 3, feature.dtype) for blob in stored])
            if feature.encoding:
                numbers = np.array([_unpack(blob, feature) for blob in stored], feature.dtype)
            else:  # Every float is stored as float32, and everything else as int64.
                numbers = np.array(stored, np.float32 if _is_float(feature) else np.int64).astype(feature.dtype)
            return numbers.reshape(-1, *(length or 0 for length in feature.shape))
        except (OSError, ValueError, zlib.error):
            raise tfrecord.damaged(self._shard, f"holds an unreadable '{key}'") from None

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
