"""The offset index: random access to any frame of a split, with the shards left where they are.

It holds the low-dimensional columns as memory-mapped arrays, and for each image its place and checksum.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from lbm_jax.data import indexing
from lbm_jax.data.fetching import StoredPicture
from lbm_jax.data.metadata import STEPS, Split
from lbm_jax.data.table import Rows, Table, pack_texts, unpack_texts

_DIGEST_ROWS = 2**16


class Index:
    """Frames and episodes are counted through the shards that are present, in file order."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self._table = Table.cached("index", indexing.shard_keys(split), self._join_shards)
        self._shard_starts = np.cumsum([0, *(shard.episodes for shard in split.shards)])

    @property
    def key(self) -> str:
        return self._table.key

    @property
    def episode_starts(self) -> Int[np.ndarray, " episodes_plus_one"]:
        return self._table["episode_starts"]

    def episode_of(self, frames: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
        return np.searchsorted(self.episode_starts, frames, side="right") - 1

    def frames_of(self, episode: int) -> Int[np.ndarray, " steps"]:
        return np.arange(self.episode_starts[episode], self.episode_starts[episode + 1])

    def shard_of(self, episodes: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
        return np.searchsorted(self._shard_starts, episodes, side="right") - 1

    def episode_numbers(self, episodes: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
        """Their places in the whole of their split, which stay the same while a download goes on."""
        shards = self.shard_of(episodes)
        return np.array([shard.first for shard in self.split.shards])[shards] + episodes - self._shard_starts[shards]

    def in_split(self, episodes: Int[np.ndarray, " batch"], name: str) -> Bool[np.ndarray, " batch"]:
        """A source's held-out split follows its training split in the same index."""
        return np.array([shard.split == name for shard in self.split.shards])[self.shard_of(episodes)]

    def name_of(self, key: str) -> str:
        """A key names a feature of the steps, or else one of the episode."""
        return (STEPS if key in self.split.step_features else indexing.EPISODE) + key

    def column(self, key: str) -> np.ndarray:
        """A row for each frame or episode: a tensor's values, a row of `texts`, or an image's place and checksum."""
        return self._table[self.name_of(key)]

    def texts(self, key: str) -> list[str]:
        return unpack_texts(self._table[indexing.text_table(self.name_of(key))])

    def used_texts(self, key: str) -> Int[np.ndarray, " rows"]:
        return self._table[f"used/{self.name_of(key)}"]

    def pictures(self, key: str, frames: Int[np.ndarray, " batch"], bgr: bool = False) -> list[StoredPicture]:
        episodes = self.episode_of(frames)
        columns = self.shard_of(episodes), self._table["chunks"][episodes], self.column(key)[frames]
        return [
            StoredPicture(self.split.shards[shard].path, tuple(chunk), offset, length, checksum, key, bgr)
            for shard, chunk, (offset, length, checksum) in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def digest(self) -> str:
        """Of the indexed values and the images' checksums. Unlike `key`, it is the same for every copy of the data."""

        def compute() -> Iterator[Rows]:
            digest = hashlib.sha256(self.episode_starts.tobytes())
            for name, feature in sorted(indexing.indexed_features(self.split).items()):
                if feature.kind == "text":
                    digest.update(self._table[indexing.text_table(name)].tobytes())
                for start in range(0, len(column := self._table[name]), _DIGEST_ROWS):
                    rows = column[start : start + _DIGEST_ROWS]
                    digest.update((rows[:, 1:] if feature.kind == "image" else rows).tobytes())  # Less the offset.
            yield {"digest": np.frombuffer(digest.digest(), np.uint8)}

        return Table.cached("digest", self.key, compute)["digest"].tobytes().hex()[:16]

    def blocks(self, frames: int) -> Iterator[tuple[int, int]]:
        """Runs of whole episodes with about that many frames, to go through a split in bounded memory."""
        starts = self.episode_starts
        cuts = np.searchsorted(starts, np.arange(0, starts[-1], frames))
        return itertools.pairwise(np.unique([0, *cuts, len(starts) - 1]).tolist())

    def _join_shards(self) -> Iterator[Rows]:
        with contextlib.closing(indexing.index_shards(self.split)) as errors:
            for error in errors:
                raise error
        features = indexing.indexed_features(self.split)
        used: dict[str, set[int]] = {name: set() for name, feature in features.items() if feature.kind == "text"}
        texts: dict[str, dict[str, int]] = {indexing.text_table(name): {} for name in used}
        yield {"episode_starts": (ends := np.zeros(1, np.int64))}
        for key in indexing.shard_keys(self.split):
            with indexing.open_shard_index(key) as shard:
                yield {"episode_starts": (ends := ends[-1] + np.cumsum(shard["lengths"])), "chunks": shard["chunks"]}
                joined = {
                    table: np.array([rows.setdefault(text, len(rows)) for text in unpack_texts(shard[table])], np.int32)
                    for table, rows in texts.items()
                }
                for name in features:
                    values = shard[name]
                    if name in used:
                        rows = joined[indexing.text_table(name)]
                        used[name].update(rows[np.flatnonzero(np.bincount(values))].tolist())
                        values = rows[values]
                    yield {name: values}
        yield {table: pack_texts(rows) for table, rows in texts.items()}
        yield {f"used/{name}": np.array(sorted(rows), np.int32) for name, rows in used.items()}
