"""Values out of one stored episode, a `tf.train.Example` in which each step feature is one flat list."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from lbm_jax.data import tfrecord
from lbm_jax.data.metadata import FEATURES_FILE, STEPS, Feature, Split


class StoredEpisode:
    def __init__(self, split: Split, shard: Path, record: bytes) -> None:
        try:
            self._lists = tf_example_pb2.Example.FromString(record).features.feature
        except DecodeError:
            raise tfrecord.damaged(shard, "holds a record that is not an episode") from None
        counts = {
            len(self._list(STEPS + key, feature)) / (feature.size if feature.kind == "tensor" else 1)
            for key, feature in split.step_features.items()
            if feature.kind in ("image", "text") or (feature.kind == "tensor" and feature.size)
        }
        if len(counts) != 1 or max(counts) % 1:
            raise tfrecord.damaged(shard, f"holds an episode that does not match {FEATURES_FILE}")
        self.steps = int(counts.pop())

    def numbers(self, key: str, feature: Feature) -> np.ndarray:
        values = self._list(key, feature)
        stored = np.array(values, np.float32 if feature.dtype.startswith("float") else np.int64)
        return stored.astype(feature.dtype).reshape(-1, *(length or 0 for length in feature.shape))

    def texts(self, key: str) -> list[str]:
        return [text.decode(errors="replace") for text in self.blobs(key)]

    def blobs(self, key: str) -> Sequence[bytes]:
        blobs: Sequence[bytes] = self._lists[key].bytes_list.value
        return blobs

    def _list(self, key: str, feature: Feature) -> Sequence[object]:
        if feature.kind != "tensor":
            return self.blobs(key)
        stored = self._lists[key]
        values: Sequence[object] = (stored.float_list if feature.dtype.startswith("float") else stored.int64_list).value
        return values
