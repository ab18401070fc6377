"""Decides which episodes are held out, so that no episode that is trained on has a copy among them."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64

from lbm_jax.data.index import Index
from lbm_jax.data.indexing import is_numbers
from lbm_jax.data.source import SourceSpec
from lbm_jax.data.table import Rows, Table

# Each share's episodes are among those of the next. So as a dataset grows, none that was trained on becomes held out.
_DEFAULT_SHARES = (0.05, 0.1, 0.2)
_ENOUGH_EPISODES = 10
_VERSION = 1


class Sides(NamedTuple):
    held_out: Bool[np.ndarray, " episodes"]
    unused: Bool[np.ndarray, " episodes"]  # Copies of an episode that another declared split keeps.


def held_out_share(index: Index, spec: SourceSpec) -> float:
    """Returns the source's own share, or else the smallest default that holds out enough episodes."""
    if spec.held_out is not None:
        return spec.held_out
    episodes = np.array(index.split.listed + index.split.awaited)
    return next((each for each in _DEFAULT_SHARES if _count(episodes, each) >= _ENOUGH_EPISODES), _DEFAULT_SHARES[-1])


def choose_sides(index: Index, spec: SourceSpec) -> Sides:
    """Chooses before any filter applies, so that no episode changes sides when a filter does."""
    recorded = np.diff(index.episode_starts) > 0
    episodes = np.arange(len(recorded))
    own = index.in_split(episodes, spec.split)
    places = index.episode_numbers(episodes) - np.cumsum(~recorded)
    share = held_out_share(index, spec)
    by_share = _count(places + 1, share) > _count(places, share)  # Evenly spaced, starting with the first.
    firsts = first_copies(episode_digests(index, spec)) if spec.group_duplicates else episodes
    chosen = by_share[firsts]
    if 2 * chosen[own].sum() > own.sum() + 1 or not (recorded & own & ~chosen).any():
        # Training would be left with little, so episodes that have copies go there.
        chosen &= (np.bincount(firsts)[firsts] == 1) & ((recorded & own).sum() > 1)
    if not spec.held_out_split:
        return Sides(chosen, np.zeros_like(own))
    shared = own[firsts] & np.isin(firsts, firsts[~own])
    if 2 * (shared & own).sum() <= own.sum():
        return Sides(~own, shared & own)
    # The splits are mostly the same episodes, so the share decides which split keeps each.
    return Sides(~own, shared & (chosen == own))


def episode_digests(index: Index, spec: SourceSpec) -> UInt64[np.ndarray, " episodes"]:
    """Digests each episode's stored state and action. Images do not count, since they get encoded again.

    An episode in which nothing changes may be like another by chance, and has the digest zero.
    """
    keys = _identifying_keys(index, spec)

    def compute() -> Iterator[Rows]:
        starts = index.episode_starts
        columns = [index.column(key) for key in keys]
        digests = np.zeros(len(starts) - 1, np.uint64)
        for episode in range(len(digests)):
            values = [column[starts[episode] : starts[episode + 1]] for column in columns]
            if any((each != each[:1]).any() for each in values):
                content = b"".join(each.tobytes() for each in values)
                digests[episode] = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
        yield {"digests": digests}

    return Table.cached("episode_digests", [_VERSION, index.key, keys], compute)["digests"]


def first_copies(digests: UInt64[np.ndarray, " episodes"]) -> Int[np.ndarray, " episodes"]:
    """Returns the earliest episode with each one's digest, which is the episode itself unless it is a copy."""
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    return np.where(digests == 0, np.arange(len(digests)), firsts[groups])


def _identifying_keys(index: Index, spec: SourceSpec) -> list[str]:
    stored = {key: each for key, each in index.split.step_features.items() if is_numbers(each)}
    mapped: set[str] = set()
    for part in (spec.state, spec.action):
        mapped |= {part} if isinstance(part, str) else {key for each in part.values() for key in each.key}
    if mapped <= stored.keys():
        return sorted(mapped)
    # A transform may read any feature. Counters and clocks would tell copies apart.
    return sorted(key for key, each in stored.items() if each.dtype.startswith("float") and "timestamp" not in key)


def _count(episodes: Int[np.ndarray, "*batch"], share: float) -> np.ndarray:
    """Counts the held-out episodes among the first so many."""
    return np.ceil(episodes * share - 1e-9)
