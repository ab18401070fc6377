"""The frames that a source may draw, on each side of its held-out split, as cached runs of consecutive frames."""

import collections
import hashlib
from collections.abc import Iterator
from typing import Literal, get_args

import numpy as np
from jaxtyping import Bool, Int

from lbm_jax.data.filters import BLOCK_FRAMES, Filters
from lbm_jax.data.holdout import Sides, choose_sides
from lbm_jax.data.index import Index
from lbm_jax.data.source import EarlyFrames, SourceSpec
from lbm_jax.data.table import Rows, Table

Subset = Literal["training", "held_out"]

_VERSION = 1


class Selection:
    """A position counts through the kept frames of one subset."""

    def __init__(self, index: Index, spec: SourceSpec, filters: Filters) -> None:
        numbering = [(shard.split, shard.first) for shard in index.split.shards]
        self.sides = choose_sides(index, spec)
        sides = hashlib.sha256(np.packbits(self.sides).tobytes()).hexdigest()
        key = [_VERSION, filters.key, numbering, spec.split, sides]
        self._table = Table.cached("selection", key, lambda: _select(index, spec, filters, self.sides))
        self._weights: Table | None = None  # Apart, since the statistics do not depend on them.
        if spec.frame_weights:
            key = [_VERSION, self.key, spec.model_dump(include={"frame_weights"})]
            self._weights = Table.cached("weights", key, lambda: self._weigh(filters))

    @property
    def key(self) -> str:
        return self._table.key

    @property
    def filtered_frames(self) -> dict[str, int]:
        """The frames that each filter removed, of those that the filters before it left."""
        names = [name for name in self._table if name.startswith("dropped/")]
        return {name.removeprefix("dropped/"): count for name in names if (count := int(self._table[name].sum()))}

    def episodes(self, subset: Subset) -> Int[np.ndarray, " episodes"]:
        return self._table[f"{subset}/episodes"]

    def frame_count(self, subset: Subset) -> int:
        return int(self._table[f"{subset}/run_positions"][-1])

    def frames(self, subset: Subset, positions: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " batch"]:
        run_positions = self._table[f"{subset}/run_positions"]
        runs = np.searchsorted(run_positions, positions, side="right") - 1
        return self._table[f"{subset}/run_starts"][runs] + positions - run_positions[runs]

    def has(self, frames: Int[np.ndarray, " batch"]) -> Bool[np.ndarray, " batch"]:
        """Whether they are kept, in either subset."""
        kept = np.zeros(len(frames), bool)
        for subset in filter(self.frame_count, get_args(Subset)):
            starts, positions = self._table[f"{subset}/run_starts"], self._table[f"{subset}/run_positions"]
            runs = np.searchsorted(starts, frames, side="right") - 1
            kept |= (runs >= 0) & (frames - starts[runs] < positions[runs + 1] - positions[runs])
        return kept

    def draw(
        self, subset: Subset, count: int, rng: np.random.Generator, early: EarlyFrames | None
    ) -> Int[np.ndarray, " count"]:
        """Independent draws: by the frames' weights, but for the share of early ones."""
        if self._weights is None:
            positions = rng.integers(self.frame_count(subset), size=count)
        else:
            edges, mass = self._weights[f"{subset}/positions"], self._weights[f"{subset}/mass"]
            runs = np.searchsorted(mass[:-1], rng.random(count) * mass[-1], side="right") - 1
            positions = rng.integers(edges[runs], edges[runs + 1])
        if early:
            bounds, chosen = self._table[f"{subset}/episode_positions"], rng.choice(len(self.episodes(subset)), count)
            first = rng.integers(bounds[chosen], np.minimum(bounds[chosen] + early.count, bounds[chosen + 1]))
            positions = np.where(rng.random(count) < early.share, first, positions)
        return self.frames(subset, positions)

    def _weigh(self, filters: Filters) -> Iterator[Rows]:
        """The edges of the runs of positions with one weight, and the sum of the weights before each edge."""
        for subset in get_args(Subset):
            mass, total = np.zeros(1), self.frame_count(subset)
            yield {f"{subset}/positions": np.zeros(1, np.int64), f"{subset}/mass": mass}
            for first in range(0, total, BLOCK_FRAMES):
                weights = filters.weights(self.frames(subset, np.arange(first, min(first + BLOCK_FRAMES, total))))
                lasts = np.flatnonzero(np.diff(weights, append=-1))
                mass = mass[-1] + np.cumsum(weights)[lasts]
                yield {f"{subset}/positions": first + lasts + 1, f"{subset}/mass": mass}


def _select(index: Index, spec: SourceSpec, filters: Filters, sides: Sides) -> Iterator[Rows]:
    starts = index.episode_starts
    held_out = sides.held_out
    lengths = np.diff(starts)
    kept = lengths > 0
    whole = {"duplicates": ~sides.unused, "exclude": filters.not_excluded(), "keep_episodes": filters.kept_episodes()}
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
        if spec.keep_frames or spec.drop_idle:
            frames, owners = np.arange(starts[first], starts[end]), np.repeat(np.arange(first, end), lengths[first:end])
            wanted = kept[owners] & (firsts[owners] <= frames) & (frames <= lasts[owners])
            passing = {"keep_frames": filters.kept_frames(frames)}
            if spec.drop_idle:
                passing["drop_idle"] = ~filters.idle_frames(frames, spec.drop_idle)
            for name, passes in passing.items():
                yield {f"dropped/{name}": (wanted & ~passes).sum(keepdims=True)}
                wanted &= passes
            run_starts, run_lengths = _runs(index, frames[wanted])
        else:
            chosen = first + np.flatnonzero(kept[first:end])
            run_starts, run_lengths = firsts[chosen], left[chosen]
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
    """The starts and lengths of the stretches that neither skip a frame nor cross into another episode."""
    begins = np.flatnonzero((np.diff(frames, prepend=-2) != 1) | (np.diff(index.episode_of(frames), prepend=-1) != 0))
    return frames[begins], np.diff(begins, append=len(frames))
