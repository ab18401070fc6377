"""The held-out split, and the frames that a source may draw on each side of it."""

import collections
import hashlib
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from lbm_jax.data.datasets.index import Index
from lbm_jax.data.datasets.table import Rows, Table
from lbm_jax.data.sources.filters import BLOCK_FRAMES, Filters
from lbm_jax.data.sources.spec import EarlyFrames, SourceSpec

# Each share's episodes are among those of the next. So as a dataset grows, none that was trained on becomes held out.
_DEFAULT_SHARES = (0.05, 0.1, 0.2)
_ENOUGH_EPISODES = 10
_DIGESTS_VERSION = 1

Subset = Literal["training", "held_out"]

_VERSION = 2


class Sides(NamedTuple):
    """Says which episodes are held out, and which are used on neither side."""

    held_out: Bool[np.ndarray, " episodes"]
    unused: Bool[np.ndarray, " episodes"]  # Copies of an episode that another split or source keeps.


def held_out_share(index: Index, spec: SourceSpec) -> float:
    """Returns the source's own share, or else the smallest default that holds out enough episodes."""
    if spec.held_out is not None:
        return spec.held_out
    episodes = np.array(index.split.listed + index.split.awaited)
    return next((each for each in _DEFAULT_SHARES if _count(episodes, each) >= _ENOUGH_EPISODES), _DEFAULT_SHARES[-1])


def choose_sides(index: Index, spec: SourceSpec, held_elsewhere: Collection[int] = ()) -> Sides:
    """Chooses the held-out episodes before any filter applies, so that none changes sides when a filter does.

    `held_elsewhere` has the digests of episodes that other sources hold out, which this one then does not train on.
    """
    held_out, unused = _own_sides(index, spec)
    if held_elsewhere:
        unused |= ~held_out & np.isin(episode_digests(index, spec), np.array(list(held_elsewhere), np.uint64))
    return Sides(held_out, unused)


def _own_sides(index: Index, spec: SourceSpec) -> Sides:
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

    return Table.cached("episode_digests", [_DIGESTS_VERSION, index.key, keys], compute)["digests"]


def first_copies(digests: UInt64[np.ndarray, " episodes"]) -> Int[np.ndarray, " episodes"]:
    """Returns the earliest episode with each one's digest, which is the episode itself unless it is a copy."""
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    return np.where(digests == 0, np.arange(len(digests)), firsts[groups])


def _identifying_keys(index: Index, spec: SourceSpec) -> list[str]:
    stored = {key: each for key, each in index.split.step_features.items() if each.is_numbers}
    mapped: set[str] = set()
    for part in (spec.state, spec.action):
        mapped |= {part} if isinstance(part, str) else {key for each in part.values() for key in each.key}
    if mapped <= stored.keys():
        return sorted(mapped)
    # A transform may read any feature. Counters and clocks would tell copies apart.
    return sorted(key for key, each in stored.items() if each.dtype.startswith("float") and "timestamp" not in key)


def _count(episodes: Int[np.ndarray, "*batch"], share: float) -> np.ndarray:
    """Counts the held-out episodes among the first `episodes`."""
    return np.ceil(episodes * share - 1e-9)


class Selection:
    """Holds the kept frames of the training and held-out subsets. A position counts through one subset's frames."""

    def __init__(self, index: Index, spec: SourceSpec, filters: Filters, held_elsewhere: Collection[int]) -> None:
        numbering = [(shard.split, shard.first) for shard in index.split.shards]
        self.sides = choose_sides(index, spec, held_elsewhere)
        sides = hashlib.sha256(np.packbits(self.sides).tobytes()).hexdigest()
        key = [_VERSION, filters.key, numbering, spec.split, sides]
        self._table = Table.cached("selection", key, lambda: _select(index, spec, filters, self.sides))
        self._weights: Table | None = None  # Apart, since the statistics do not depend on them.
        if spec.frame_weights:
            key = [_VERSION, self.key, spec.model_dump(include={"frame_weights"})]
            self._weights = Table.cached("weights", key, lambda: self._weigh(filters))
        self._distribution = self._weights  # Of the training draws.
        if (early := spec.early_frames) and self.frame_count("training"):
            key = [_VERSION, (self._weights or self._table).key, early.model_dump()]
            self._distribution = Table.cached("weights", key, lambda: self._favour_starts(early))

    @property
    def key(self) -> str:
        """Returns the cache key, which changes whenever the kept frames may."""
        return self._table.key

    @property
    def filtered_frames(self) -> dict[str, int]:
        """Returns how many frames each filter removed, of those that the filters before it left."""
        names = [name for name in self._table if name.startswith("dropped/")]
        return {name.removeprefix("dropped/"): count for name in names if (count := int(self._table[name].sum()))}

    def episodes(self, subset: Subset) -> Int[np.ndarray, " episodes"]:
        """Returns the subset's episodes that have a kept frame."""
        return self._table[f"{subset}/episodes"]

    def frame_count(self, subset: Subset) -> int:
        """Returns the number of kept frames in the subset."""
        return int(self._table[f"{subset}/run_positions"][-1])

    def frames(self, subset: Subset, positions: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
        """Returns the index's frame at each position of the subset."""
        run_positions = self._table[f"{subset}/run_positions"]
        runs = np.searchsorted(run_positions, positions, side="right") - 1
        return self._table[f"{subset}/run_starts"][runs] + positions - run_positions[runs]

    def has(self, frames: Int[np.ndarray, " batch"]) -> Bool[np.ndarray, " batch"]:
        """Tells which frames are kept, in either subset."""
        kept = np.zeros(len(frames), bool)
        for subset in filter(self.frame_count, get_args(Subset)):
            starts = self._table[f"{subset}/run_starts"]
            positions = self._table[f"{subset}/run_positions"]
            runs = np.searchsorted(starts, frames, side="right") - 1
            kept |= (runs >= 0) & (frames - starts[runs] < positions[runs + 1] - positions[runs])
        return kept

    def draw(
        self, subset: Subset, count: int, rng: np.random.Generator, early: EarlyFrames | None
    ) -> Int[np.ndarray, " count"]:
        """Draws frames independently by weight, except for the share that `early` takes from episodes' starts."""
        if self._weights is None:
            positions = rng.integers(self.frame_count(subset), size=count)
        else:
            edges = self._weights[f"{subset}/positions"]
            mass = self._weights[f"{subset}/mass"]
            runs = np.searchsorted(mass[:-1], rng.random(count) * mass[-1], side="right") - 1
            positions = rng.integers(edges[runs], edges[runs + 1])
        if early:
            bounds = self._table[f"{subset}/episode_positions"]
            chosen = rng.choice(len(self.episodes(subset)), count)
            first = rng.integers(bounds[chosen], np.minimum(bounds[chosen] + early.count, bounds[chosen + 1]))
            positions = np.where(rng.random(count) < early.share, first, positions)
        return self.frames(subset, positions)

    def positions_at(self, quantiles: Float[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
        """Returns the training position at each quantile of the distribution that `draw` has."""
        edges, mass = _edges_and_mass(self._distribution, self.frame_count("training"))
        wanted = np.minimum(quantiles * mass[-1], np.nextafter(mass[-1], 0))
        runs = np.searchsorted(mass, wanted, side="right") - 1
        lengths = edges[runs + 1] - edges[runs]
        within = (wanted - mass[runs]) / (mass[runs + 1] - mass[runs])
        return edges[runs] + np.minimum((within * lengths).astype(np.int64), lengths - 1)

    def _favour_starts(self, early: EarlyFrames) -> Iterator[Rows]:
        """Yields the training weights as `_weigh` does, with a share of the mass moved to the episodes' starts."""
        edges, mass = _edges_and_mass(self._weights, self.frame_count("training"))
        bounds = self._table["training/episode_positions"]
        ends = np.minimum(bounds[:-1] + early.count, bounds[1:])
        joined = np.unique(np.concatenate([edges, bounds, ends]))
        episodes = np.searchsorted(bounds[:-1], joined, side="right") - 1
        within = np.minimum(1, (joined - bounds[episodes]) / (ends - bounds[:-1])[episodes])
        by_weight = np.interp(joined, edges, mass) / mass[-1]
        by_start = (episodes + within) / len(ends)
        yield {"training/positions": joined, "training/mass": (1 - early.share) * by_weight + early.share * by_start}

    def _weigh(self, filters: Filters) -> Iterator[Rows]:
        """Yields the edges of the runs of positions with one weight, and the sum of the weights before each edge."""
        for subset in get_args(Subset):
            mass = np.zeros(1)
            total = self.frame_count(subset)
            yield {f"{subset}/positions": np.zeros(1, np.int64), f"{subset}/mass": mass}
            for first in range(0, total, BLOCK_FRAMES):
                weights = filters.weights(self.frames(subset, np.arange(first, min(first + BLOCK_FRAMES, total))))
                lasts = np.flatnonzero(np.diff(weights, append=-1))
                mass = mass[-1] + np.cumsum(weights)[lasts]
                yield {f"{subset}/positions": first + lasts + 1, f"{subset}/mass": mass}


def _edges_and_mass(
    weights: Table | None, frames: int
) -> tuple[Int[np.ndarray, " edges"], Float[np.ndarray, " edges"]]:
    if weights is None:
        return np.array([0, frames]), np.array([0.0, frames])
    return weights["training/positions"], weights["training/mass"]


def _select(index: Index, spec: SourceSpec, filters: Filters, sides: Sides) -> Iterator[Rows]:
    starts = index.episode_starts
    held_out = sides.held_out
    lengths = np.diff(starts)
    kept = lengths > 0
    whole = {
        "group_duplicates": ~sides.unused,
        "exclude": filters.not_excluded(),
        "keep_episodes": filters.kept_episodes(),
    }
    for name, passes in whole.items():
        yield {f"dropped/{name}": lengths[kept & ~passes].sum(keepdims=True)}
        kept &= passes
    firsts, lasts = filters.review.bounds(np.arange(len(lengths)))
    left = (lasts + 1 - firsts) * filters.review.accepted()
    yield {"dropped/review": (lengths - left)[kept].sum(keepdims=True)}
    kept &= left > 0
    totals: collections.Counter[str] = collections.Counter()
    for subset in get_args(Subset):
        yield dict.fromkeys((f"{subset}/run_positions", f"{subset}/episode_positions"), np.zeros(1, np.int64))
    for first, end in index.blocks(BLOCK_FRAMES):
        if spec.keep_frames or spec.drop_idle or spec.stride > 1:
            frames = np.arange(starts[first], starts[end])
            owners = np.repeat(np.arange(first, end), lengths[first:end])
            wanted = kept[owners] & (firsts[owners] <= frames) & (frames <= lasts[owners])
            passing = {"keep_frames": filters.kept_frames(frames)}
            if spec.drop_idle:
                passing["drop_idle"] = ~filters.idle_frames(frames, spec.drop_idle)
            if spec.stride > 1:  # Each episode has its own phase, so that every moment of a task is in some.
                since_first = frames - firsts[owners]
                passing["stride"] = (since_first == 0) | ((since_first + owners) % spec.stride == 0)
            for name, passes in passing.items():
                yield {f"dropped/{name}": (wanted & ~passes).sum(keepdims=True)}
                wanted &= passes
            run_starts, run_lengths = _runs(index, frames[wanted])
        else:
            chosen = first + np.flatnonzero(kept[first:end])
            run_starts = firsts[chosen]
            run_lengths = left[chosen]
        episodes = index.episode_of(run_starts)
        for subset, side in (("training", ~held_out[episodes]), ("held_out", held_out[episodes])):
            positions = totals[subset] + np.cumsum(run_lengths[side])
            totals[subset] += int(run_lengths[side].sum())
            last_runs = np.diff(episodes[side], append=-1) != 0
            yield {
                f"{subset}/run_starts": run_starts[side],
                f"{subset}/run_positions": positions,
                f"{subset}/episodes": episodes[side][last_runs],
                f"{subset}/episode_positions": positions[last_runs],
            }


def _runs(
    index: Index, frames: Int[np.ndarray, " frames"]
) -> tuple[Int[np.ndarray, " runs"], Int[np.ndarray, " runs"]]:
    """Returns the starts and lengths of the stretches that neither skip a frame nor cross into another episode."""
    begins = np.flatnonzero((np.diff(frames, prepend=-2) != 1) | (np.diff(index.episode_of(frames), prepend=-1) != 0))
    return frames[begins], np.diff(begins, append=len(frames))
