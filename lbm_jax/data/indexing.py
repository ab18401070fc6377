"""Indexes shards one by one. Each has its own cache entry, so work is never lost, and processes share it."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lbm_jax.data import tfrecord
from lbm_jax.data.examples import StoredEpisode
from lbm_jax.data.metadata import STEPS, Feature, Shard, Split
from lbm_jax.data.records import Record
from lbm_jax.data.table import pack_texts
from lbm_jax.errors import BucketOutage, LbmError
from lbm_jax.files import cache, storage
from lbm_jax.parallel import ordered_map, usable_cores
from lbm_jax.progress import progress_bar

MAX_COLUMN_VALUES = 500  # A step. Larger tensors are embeddings or depth maps, and would swell the index.
EPISODE = "episode/"  # Starts the names of an episode's own features, as `STEPS` does those of its steps.

_VERSION = 2
_KIND, _FILE = "shard", "columns.npz"
_BYTES_PER_WORKER = 2**28  # Fewer do not repay starting a process.
_MAX_WORKERS = 32  # Each holds a few copies of an episode, and those reach 200 MB.


def is_indexed(feature: Feature) -> bool:
    if feature.ragged:
        return False
    if feature.kind == "tensor":
        return 0 < feature.size <= MAX_COLUMN_VALUES
    return feature.kind == "text" or (feature.kind, feature.dtype) == ("image", "uint8")


def is_numbers(feature: Feature) -> bool:
    return feature.kind == "tensor" and is_indexed(feature)


def indexed_features(split: Split) -> dict[str, Feature]:
    steps = {STEPS + key: feature for key, feature in split.step_features.items()}
    own = {EPISODE + key: feature for key, feature in split.episode_features.items() if feature.kind != "image"}
    return {name: feature for name, feature in (steps | own).items() if is_indexed(feature)}


def shard_keys(split: Split) -> list[Any]:
    features = cache.digest({name: dataclasses.astuple(feature) for name, feature in indexed_features(split).items()})
    folder = str(storage.absolute(split.folder))
    return [[_VERSION, folder, shard.path.name, shard.stamp, shard.episodes, features] for shard in split.shards]


def index_shards(split: Split) -> Generator[LbmError, None, None]:
    """Indexes the shards that are not yet, and yields the error of each that is damaged."""
    jobs = [job for job in zip(split.shards, shard_keys(split), strict=True) if not cache.has(_KIND, job[1])]
    if not jobs:
        return
    size = sum(shard.stamp.size for shard, _ in jobs)
    workers = min(usable_cores(), _MAX_WORKERS, len(jobs), size // _BYTES_PER_WORKER)
    build = functools.partial(_build, dataclasses.replace(split, shards=()))
    done, elsewhere = len(split.shards) - len(jobs), []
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
    """Each indexed feature; `lengths` and `chunks` of the episodes; and the texts that text features hold rows of."""
    with np.load(cache.place(_KIND, key) / _FILE, allow_pickle=False) as arrays:
        yield arrays


def text_table(name: str) -> str:
    """Episodes have a table of their own: it holds a file name for each, which training never loads."""
    return "step_texts" if name.startswith(STEPS) else "episode_texts"


def _build(split: Split, job: tuple[Shard, Any], wait: bool = False) -> LbmError | None:
    try:
        (cache.entry if wait else cache.try_entry)(_KIND, job[1], functools.partial(_index, split, job[0]))
    except BucketOutage:  # The shard may be whole, and the next would fail too.
        raise
    except LbmError as error:
        return error
    return None


def _index(split: Split, shard: Shard, folder: Path) -> None:
    features = indexed_features(split)
    texts: dict[str, dict[str, int]] = {"step_texts": {}, "episode_texts": {}}
    columns: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for record in shard.records():
        episode = StoredEpisode(split, shard.path, record.content)
        columns["lengths"].append(np.array([episode.steps]))
        columns["chunks"].append(np.array([record.chunk]))
        for name, feature in features.items():
            if feature.kind == "image":
                columns[name].append(_locate(episode, name, record))
                continue
            key = name.removeprefix(EPISODE)
            values = episode.values(name, feature) if name == key else episode.own_value(key, feature)
            if feature.kind == "text":
                rows = texts[text_table(name)]
                values = np.array([rows.setdefault(text, len(rows)) for text in values], np.int32)
            else:
                values = values.reshape(-1, feature.size)
                if feature.dtype == "float64" and not feature.encoding:  # That is how it was stored.
                    values = values.astype(np.float32)
            columns[name].append(values)
    arrays: dict[str, Any] = {name: np.concatenate(parts) for name, parts in columns.items()}
    arrays |= {name: pack_texts(rows) for name, rows in texts.items()}
    np.savez(folder / _FILE, **arrays)


def _locate(episode: StoredEpisode, key: str, record: Record) -> np.ndarray:
    """Each image's offset, length and checksum. Protobuf stores bytes verbatim and in order, so a search finds them."""
    content, places, start = record.content, [], 0
    for blob in episode.blobs(key):
        found = start + 1 + max(1, -(-len(blob).bit_length() // 7))  # After a tag and the length, if it comes next.
        if not content.startswith(blob, found):
            found = content.find(blob)
        places.append((record.offset + found, len(blob), tfrecord.checksum(blob)))
        start = found + len(blob)
    return np.array(places, np.int64).reshape(-1, 3)
