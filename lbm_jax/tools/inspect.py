"""What a dataset holds, and whether all of it is intact."""

import dataclasses
from typing import Any

import numpy as np

from lbm_jax.data.datasets import index
from lbm_jax.data.datasets.base import Feature, Split
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.sources.curation import own_decisions
from lbm_jax.errors import LbmError
from lbm_jax.io.storage import Location

_NAMED_SHARDS = 20


def inspect_dataset(path: Location, *, partial: bool = False, quick: bool = False) -> dict[str, Any]:
    """Describes a dataset and verifies its shards, unless `quick` is set.

    Reading the shards also indexes them, so training will not read them again.
    """
    dataset = read_dataset(path)
    splits = dataset.splits.values()
    errors = [] if partial else [LbmError(split.unfinished) for split in splits if split.unfinished]
    if not quick and not errors:
        errors = [error for split in splits for error in index.index_shards(split)]
    if not (quick or errors or partial):
        indexes = [index.Index(split) for split in splits if split.shards]
        problems = [(each.episode_numbers(np.array(n)), why) for each in indexes for n, why in each.problems.items()]
        errors = [LbmError(f"Episode {number}: {why}. Pass --partial to do without it.") for number, why in problems]
    if errors:
        more = [f"{len(errors) - _NAMED_SHARDS} more shards are damaged."] * (len(errors) > _NAMED_SHARDS)
        raise LbmError("\n".join([*map(str, errors[:_NAMED_SHARDS]), *more]))
    if not splits:
        raise LbmError(f"{dataset.folder} lists no splits. Restore its metadata from its origin.")
    first = next(iter(splits))
    decisions = own_decisions(dataset)
    return {
        "folder": str(dataset.folder),
        "version": dataset.version,
        "verified": not quick,
        "splits": {name: _count(split, quick) for name, split in dataset.splits.items()},
        "features": {key: _describe(feature) for key, feature in first.step_features.items()},
        "episode_features": {key: _describe(feature) for key, feature in first.episode_features.items()},
        "review": {
            "rejected": sum(each.rejected for each in decisions),
            "trimmed": sum(bool(each.trim) for each in decisions),
            "instructions": sum(len(each.instructions) for each in decisions),
        },
    }


def _count(split: Split, quick: bool) -> dict[str, int | None]:
    def frames(key: Any) -> int:
        with index.open_shard_index(key) as shard:
            return int(shard["lengths"].sum())

    return {
        "episodes": sum(shard.episodes for shard in split.shards),
        "frames": None if quick else sum(map(frames, index.shard_keys(split))),
        "shards": len(split.shards),
        "missing_shards": len(split.missing),
        "bytes": sum(shard.stamp.size for shard in split.shards),
    }


def _describe(feature: Feature) -> dict[str, Any]:
    described = dataclasses.asdict(feature) | {"usable": feature.is_indexed}
    return {key: described[key] for key in ("kind", "shape", "dtype", "ragged", "usable")}
