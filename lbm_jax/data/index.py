"""The offset index: random access to any frame of a split, with the shards left where they are.

It holds the low-dimensional columns as memory-mapped arrays, and for each image its place and checksum.
"""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from lbm_jax.data import tfrecord
from lbm_jax.data.examples import StoredEpisode
from lbm_jax.data.metadata import STEPS, Feature, Split
from lbm_jax.data.pictures import decode_picture
from lbm_jax.files import cache
from lbm_jax.progress import progress_bar

MAX_COLUMN_VALUES = 500  # A step. Larger tensors are embeddings or depth maps, and would swell the index.

_VERSION = 1
_IMAGE_PLACE = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("length", "<u4"), ("checksum", "<u4")])


def is_indexed(feature: Feature) -> bool:
    if feature.ragged:
        return False
    if feature.kind == "tensor":
        return 0 < feature.size <= MAX_COLUMN_VALUES
    return feature.kind == "text" or (feature.kind, feature.dtype) == ("image", "uint8")


class Index:
    """Frames are numbered through the split in file order. A copy sent to a worker maps the files anew."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self._features = {key: feature for key, feature in split.step_features.items() if is_indexed(feature)}
        shards = [(shard.path.name, (stat := shard.path.stat()).st_size, stat.st_mtime_ns) for shard in split.shards]
        features = {key: dataclasses.astuple(feature) for key, feature in self._features.items()}
        self.key = cache.digest([_VERSION, str(split.folder.resolve()), shards, features])
        self._folder = cache.entry("index", self.key, self._build)
        self._columns: dict[str, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_columns": {}}

    @functools.cached_property
    def episode_starts(self) -> Int[np.ndarray, " episodes_plus_one"]:
        return np.load(self._folder / "episode_starts.npy", allow_pickle=False)

    def texts(self) -> list[str]:
        """A text feature's column holds rows of this table."""
        return list(json.loads((self._folder / "texts.json").read_bytes()))

    def column(self, key: str) -> np.ndarray:
        """A tensor as `[frames, values]`; text as `[frames]`."""
        if key not in self._columns:
            feature = self._features[key]
            dtype: Any = {"image": _IMAGE_PLACE, "text": np.int32, "tensor": feature.dtype}[feature.kind]
            mapped = np.asarray(np.memmap(self._column_file(self._folder, key), dtype, "r"))
            self._columns[key] = mapped.reshape(-1, feature.size) if feature.kind == "tensor" else mapped
        return self._columns[key]

    def picture(self, key: str, frame: int) -> UInt8[np.ndarray, "height width 3"]:
        number, offset, length, checksum = self.column(key)[frame].item()
        shard = self.split.shards[number].path
        with open(shard, "rb", buffering=0) as file:
            file.seek(offset)
            content = file.read(length)
        if tfrecord.checksum(content) != checksum:
            raise tfrecord.damaged(shard, f"has changed at byte {offset} since it was indexed")
        try:
            return decode_picture(content)
        except OSError:
            raise tfrecord.damaged(shard, f"holds an unreadable '{key}' at byte {offset}") from None

    def _column_file(self, folder: Path, key: str) -> Path:
        return folder / f"column_{list(self._features).index(key)}.bin"

    def _build(self, folder: Path) -> None:
        texts: dict[str, int] = {}
        lengths = [0]
        with contextlib.ExitStack() as stack:
            files = {key: stack.enter_context(self._column_file(folder, key).open("wb")) for key in self._features}
            episodes = sum(shard.episodes for shard in self.split.shards)
            update = stack.enter_context(progress_bar(f"Indexing {self.split.folder}", episodes))
            for number, shard in enumerate(self.split.shards):
                for span in shard.spans():
                    record = tfrecord.read_record(shard.path, span)
                    episode = StoredEpisode(self.split, shard.path, record)
                    lengths.append(episode.steps)
                    for key, feature in self._features.items():
                        if feature.kind == "tensor":
                            values = episode.values(STEPS + key, feature)
                        elif feature.kind == "text":
                            rows = [texts.setdefault(text, len(texts)) for text in episode.values(STEPS + key, feature)]
                            values = np.array(rows, np.int32)
                        else:
                            values = _locate(episode, STEPS + key, record, number, span.offset)
                        files[key].write(values.tobytes())
                    update(len(lengths) - 1)
        np.save(folder / "episode_starts.npy", np.cumsum(lengths))
        (folder / "texts.json").write_text(json.dumps(list(texts)))


def _locate(episode: StoredEpisode, key: str, record: bytes, shard: int, record_offset: int) -> np.ndarray:
    """Protobuf stores bytes verbatim and in order, so searching the record for each image finds its offset."""
    places, start = [], max(record.find(key.encode()), 0)
    for blob in episode.blobs(key):
        found = record.find(blob, start)
        found = found if found >= 0 else record.find(blob)  # A writer may put a map entry's key after its value.
        places.append((shard, record_offset + found, len(blob), tfrecord.checksum(blob)))
        start = found + len(blob)
    return np.array(places, _IMAGE_PLACE)
