"""The index: random access to any frame of a split, with the dataset's files left where they are.

It holds the low-dimensional columns as memory-mapped arrays, and for each image its place and checksum.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Bool, Int

from lbm_jax.data.datasets.base import COPIES_FILE, EpisodeColumns, Feature, Shard, Split
from lbm_jax.data.datasets.image_reader import ImageReader, Located, StoredImage, checksum
from lbm_jax.data.datasets.images import channels_last, encode_png
from lbm_jax.data.datasets.table import Rows, Table, pack_texts, unpack_texts
from lbm_jax.errors import BucketOutage, LbmError
from lbm_jax.io import cache, storage
from lbm_jax.parallel import ordered_map, usable_cores
from lbm_jax.progress import progress_bar
from lbm_jax.robot.codec import RgbImage

STEPS = "steps/"
EPISODE = "episode/"  # Starts the names of an episode's own features, as `STEPS` does those of its steps.

_VERSION = 3
_KIND = "shard"
_FILE = "columns.npz"
_BYTES_PER_WORKER = 2**28  # A worker process is not worth starting for fewer bytes.
_MAX_WORKERS = 32  # Each holds a few copies of an episode, and those reach 200 MB.

_DIGEST_ROWS = 2**16


def indexed_features(split: Split) -> dict[str, Feature]:
    """Returns the features that the index stores, named with the prefix `steps/` or `episode/`."""
    steps = {STEPS + key: feature for key, feature in split.step_features.items()}
    own = {EPISODE + key: feature for key, feature in split.episode_features.items() if feature.kind != "image"}
    return {name: feature for name, feature in (steps | own).items() if feature.is_indexed}


def shard_keys(split: Split) -> list[Any]:
    """Returns the cache key of each shard's index."""
    features = cache.digest({name: dataclasses.astuple(feature) for name, feature in indexed_features(split).items()})
    folder = f"{storage.absolute(split.folder)}{split.reader_version}"
    return [[_VERSION, folder, shard.path.name, shard.stamp, shard.episodes, features] for shard in split.shards]


def is_indexed(split: Split) -> bool:
    """Tells whether the cache has the whole split's index, on this host or in its bucket."""
    return cache.is_stored("index", shard_keys(split))


def index_shards(split: Split) -> Generator[LbmError, None, None]:
    """Indexes the shards that are not in the cache yet, and yields the error of each that is damaged."""
    jobs = [job for job in zip(split.shards, shard_keys(split), strict=True) if not cache.has(_KIND, job[1])]
    if not jobs:
        return
    size = sum(shard.stamp.size for shard, _ in jobs)
    workers = min(usable_cores(), _MAX_WORKERS, len(jobs), size // _BYTES_PER_WORKER)
    build = functools.partial(_build, dataclasses.replace(split, shards=()))
    done = len(split.shards) - len(jobs)
    elsewhere = []
    with (
        progress_bar(f"Indexing {split.folder}", len(split.shards), done) as update,
        contextlib.closing(ordered_map(build, jobs, workers)) as errors,
    ):
        for job, error in zip(jobs, errors, strict=True):
            if error:
                yield error
            elif cache.has(_KIND, job[1]):
                update(done := done + 1)
            else:
                elsewhere.append(job)
        for job in elsewhere:  # If the process that had one died, this takes it over.
            if error := build(job, wait=True):
                yield error
            update(done := done + 1)


@contextlib.contextmanager
def open_shard_index(key: Any) -> Iterator[Mapping[str, np.ndarray]]:
    """Opens one shard's cached index.

    It holds each indexed feature, the episodes' `lengths` and `chunks`, and the tables that text features point into.
    """
    with np.load(cache.place(_KIND, key) / _FILE, allow_pickle=False) as arrays:
        yield arrays


def text_table(name: str) -> str:
    """Returns the name of the table that holds a feature's texts.

    Episode features have their own table, since it holds a file name for each episode, which training never loads.
    """
    return "step_texts" if name.startswith(STEPS) else "episode_texts"


def _build(split: Split, job: tuple[Shard, Any], wait: bool = False) -> LbmError | None:
    try:
        (cache.entry if wait else cache.try_entry)(_KIND, job[1], functools.partial(_index_shard, split, job[0]))
    except BucketOutage:  # The shard may be whole, and the next would fail too.
        raise
    except LbmError as error:
        return error
    return None


def _index_shard(split: Split, shard: Shard, folder: Path) -> None:
    features = indexed_features(split)
    texts: dict[str, dict[str, int]] = {"step_texts": {}, "episode_texts": {}}
    columns: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    problems = []
    with (folder / COPIES_FILE).open("wb") as copies:
        for episode in shard.read_episodes(split, folder):
            problems.append(episode.problem)
            lengths = set()
            for name, feature in features.items():
                values = _values(episode, name, feature, shard)
                if feature.kind == "image":
                    rows = values.rows if isinstance(values, Located) else _copy_images(values, copies)
                elif feature.kind == "text":
                    table = texts[text_table(name)]
                    rows = np.array([table.setdefault(text, len(table)) for text in values], np.int32)
                else:
                    rows = np.asarray(values, None if len(values) else feature.dtype).reshape(-1, feature.size)
                columns[name].append(rows)
                lengths |= {len(rows)} if name.startswith(STEPS) else set()
            if len(lengths) > 1:
                raise LbmError(f"{shard.path}: an episode's features have {sorted(lengths)} steps. Make them equal.")
            columns["lengths"].append(np.array([max(lengths, default=0)]))
            columns["chunks"].append(np.array([episode.chunk]))
    if len(problems) != shard.episodes:
        raise LbmError(f"{shard.path} gave {len(problems)} episodes, and is listed with {shard.episodes}.")
    arrays: dict[str, Any] = {name: np.concatenate(parts) for name, parts in columns.items()}
    arrays |= {name: pack_texts(rows) for name, rows in (texts | {"problems": problems}).items()}
    np.savez(folder / _FILE, **arrays)


def _values(episode: EpisodeColumns, name: str, feature: Feature, shard: Shard) -> Any:
    """Returns a row for each step, or one for the episode. An episode with a problem has no steps."""
    scope, _, key = name.partition("/")
    is_step = f"{scope}/" == STEPS
    if episode.problem:
        return [] if is_step else [""] if feature.kind == "text" else np.zeros((1, feature.size), feature.dtype)
    given = episode.steps if is_step else episode.metadata
    if key not in given:
        raise LbmError(f"{shard.path}: an episode has no '{key}'. Give every feature of the split.")
    return given[key] if is_step else [given[key]]


def _copy_images(images: Iterable[RgbImage | bytes], copies: BinaryIO) -> Int[np.ndarray, "steps 3"]:
    rows = []
    for image in images:
        content = image if isinstance(image, bytes) else encode_png(channels_last(image))
        rows.append((copies.tell(), len(content), checksum(content)))
        copies.write(content)
    return np.array(rows, np.int64).reshape(-1, 3)


class Index:
    """Gives random access to a split. Frames and episodes are numbered over the present shards, in file order."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self._shard_keys = shard_keys(split)
        self._table = Table.cached("index", self._shard_keys, self._join_shards)
        self._readers: dict[tuple[int, str], ImageReader] = {}
        self._shard_starts = np.cumsum([0, *(shard.episodes for shard in split.shards)])

    @property
    def key(self) -> str:
        """Returns the cache key, which changes whenever a shard does."""
        return self._table.key

    @property
    def episode_starts(self) -> Int[np.ndarray, " episodes_plus_one"]:
        """Returns each episode's first frame, followed by the total number of frames."""
        return self._table["episode_starts"]

    def episode_of(self, frames: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
        """Returns the episode that each frame belongs to."""
        return np.searchsorted(self.episode_starts, frames, side="right") - 1

    def frames_of(self, episode: int) -> Int[np.ndarray, " steps"]:
        """Returns all the frames of an episode."""
        return np.arange(self.episode_starts[episode], self.episode_starts[episode + 1])

    def shard_of(self, episodes: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
        """Returns each episode's position in `split.shards`."""
        return np.searchsorted(self._shard_starts, episodes, side="right") - 1

    def episode_numbers(self, episodes: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
        """Returns the episodes' numbers in their whole split, which stay the same while a download goes on."""
        shards = self.shard_of(episodes)
        return np.array([shard.first for shard in self.split.shards])[shards] + episodes - self._shard_starts[shards]

    def in_split(self, episodes: Int[np.ndarray, " batch"], name: str) -> Bool[np.ndarray, " batch"]:
        """Tells which episodes are in the split `name`. A source's held-out split follows its training split here."""
        return np.array([shard.split == name for shard in self.split.shards])[self.shard_of(episodes)]

    def name_of(self, key: str) -> str:
        """Returns a feature's name in the index. A step feature takes precedence over an episode feature."""
        return (STEPS if key in self.split.step_features else EPISODE) + key

    def column(self, key: str) -> np.ndarray:
        """Returns a row per frame or episode: tensor values, a row of `texts`, or an image's location and checksum."""
        return self._table[self.name_of(key)]

    def texts(self, key: str) -> list[str]:
        """Returns the table of texts that a text feature's column points into."""
        return unpack_texts(self._table[text_table(self.name_of(key))])

    def used_texts(self, key: str) -> Int[np.ndarray, " rows"]:
        """Returns the rows of `texts(key)` that this feature uses."""
        return self._table[f"used/{self.name_of(key)}"]

    @property
    def problems(self) -> dict[int, str]:
        """Returns the reason for each unusable episode. Those episodes have no frames in the index."""
        return dict(zip(self._table["unusable"].tolist(), unpack_texts(self._table["problems"]), strict=True))

    def images(
        self, key: str, frames: Int[np.ndarray, " batch"], view: Callable[[np.ndarray], RgbImage] | None = None
    ) -> list[StoredImage]:
        """Returns one camera's images of these frames, unread. `view` is applied to each once it is decoded."""
        episodes = self.episode_of(frames)
        columns = self.shard_of(episodes), self._table["chunks"][episodes], self.column(key)[frames]
        return [
            StoredImage(self._reader(shard, key), key, offset, length, crc, tuple(chunk), view)
            for shard, chunk, (offset, length, crc) in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def _reader(self, number: int, key: str) -> ImageReader:
        if (number, key) not in self._readers:
            shard = self.split.shards[number]
            build = functools.partial(_index_shard, self.split, shard)
            entry = functools.partial(cache.entry, _KIND, self._shard_keys[number], build)
            self._readers[number, key] = shard.image_reader(key, self.split.step_features[key], entry)
        return self._readers[number, key]

    def digest(self) -> str:
        """Hashes the indexed values and image checksums. Unlike `key`, it is the same for every copy of the data."""

        def compute() -> Iterator[Rows]:
            digest = hashlib.sha256(self.episode_starts.tobytes())
            for name, feature in sorted(indexed_features(self.split).items()):
                if feature.kind == "text":
                    digest.update(self._table[text_table(name)].tobytes())
                for start in range(0, len(column := self._table[name]), _DIGEST_ROWS):
                    rows = column[start : start + _DIGEST_ROWS]
                    digest.update((rows[:, 1:] if feature.kind == "image" else rows).tobytes())  # Less the offset.
            yield {"digest": np.frombuffer(digest.digest(), np.uint8)}

        return Table.cached("digest", self.key, compute)["digest"].tobytes().hex()[:16]

    def blocks(self, frames: int) -> Iterator[tuple[int, int]]:
        """Yields `(first, end)` ranges of episodes with about `frames` frames, to scan a split in bounded memory."""
        starts = self.episode_starts
        cuts = np.searchsorted(starts, np.arange(0, starts[-1], frames))
        return itertools.pairwise(np.unique([0, *cuts, len(starts) - 1]).tolist())

    def _join_shards(self) -> Iterator[Rows]:
        with contextlib.closing(index_shards(self.split)) as errors:
            for error in errors:
                raise error
        features = indexed_features(self.split)
        used: dict[str, set[int]] = {name: set() for name, feature in features.items() if feature.kind == "text"}
        texts: dict[str, dict[str, int]] = {text_table(name): {} for name in used}
        yield {"episode_starts": (ends := np.zeros(1, np.int64))}
        problems: dict[int, str] = {}
        for first, key in zip(
            np.cumsum([0, *(each.episodes for each in self.split.shards)]), self._shard_keys, strict=False
        ):
            with open_shard_index(key) as shard:
                problems |= {first + number: why for number, why in enumerate(unpack_texts(shard["problems"])) if why}
                yield {"episode_starts": (ends := ends[-1] + np.cumsum(shard["lengths"])), "chunks": shard["chunks"]}
                joined = {
                    table: np.array([rows.setdefault(text, len(rows)) for text in unpack_texts(shard[table])], np.int32)
                    for table, rows in texts.items()
                }
                for name in features:
                    values = shard[name]
                    if name in used:
                        rows = joined[text_table(name)]
                        used[name].update(rows[np.flatnonzero(np.bincount(values))].tolist())
                        values = rows[values]
                    yield {name: values}
        yield {"unusable": np.array(list(problems), np.int64), "problems": pack_texts(problems.values())}
        yield {table: pack_texts(rows) for table, rows in texts.items()}
        yield {f"used/{name}": np.array(sorted(rows), np.int32) for name, rows in used.items()}
