"""Finds a source's wild values once, so that every later read gets a sound value in their place."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from lbm_jax.data.datasets.table import Rows, Table
from lbm_jax.data.sources.columns import Columns
from lbm_jax.data.sources.filters import BLOCK_FRAMES
from lbm_jax.data.sources.mapping import VectorMapping
from lbm_jax.robot.wild_values import WildValues, scan_for_wild_values

_VERSION = 1
_SAMPLE_FRAMES = 20_000  # For the columns' usual ranges.


class Repairs(NamedTuple):
    """Summarises the wild values that were replaced, for a warning."""

    total: int
    episodes: Int[np.ndarray, " episodes"]  # Their places in the index.
    example: str


def repaired(mapping: VectorMapping, columns: Columns) -> VectorMapping:
    """Returns the mapping with the wild values of the whole dataset, which `read` then replaces."""
    index = columns.index
    starts = index.episode_starts
    fields = [field for field, _ in mapping.fields]

    def scan() -> Iterator[Rows]:
        sampled = np.random.default_rng(0).choice(starts[-1], min(_SAMPLE_FRAMES, starts[-1]), replace=False)
        spans = (np.arange(starts[first], starts[end]) for first, end in index.blocks(BLOCK_FRAMES))
        blocks = ((mapping.read(columns, frames), index.episode_of(frames)) for frames in spans)
        yield scan_for_wild_values(mapping.read(columns, np.sort(sampled)), blocks, fields)._asdict()

    # A shifted field stops at a review's trims.
    cuts = columns.review.cuts if any(each.shift for _, each in mapping.fields) else []
    key = [_VERSION, columns.key, cuts, [(field.model_dump(), each.model_dump()) for field, each in mapping.fields]]
    wild = WildValues(**Table.cached("wild", key, scan))
    return dataclasses.replace(mapping, wild=wild) if len(wild.frames) else mapping


def summarise_repairs(
    parts: Mapping[str, VectorMapping], columns: Columns, kept: Int[np.ndarray, " episodes"]
) -> Repairs | None:
    """Sums up the wild values in the `kept` episodes, less their trimmed ends. Returns None if there are none."""
    index = columns.index
    episodes = []
    examples = []
    for part, mapping in parts.items():
        if not (wild := mapping.wild):
            continue
        owners = index.episode_of(wild.frames)
        first, last = columns.review.bounds(owners)
        used = np.flatnonzero(np.isin(owners, kept) & (first <= wild.frames) & (wild.frames <= last))
        episodes.append(owners[used])
        names = [f"{part}.{field.name}[{column}]" for field, _ in mapping.fields for column in range(field.size)]
        for each in used[:1]:
            frame = wild.frames[each] - index.episode_starts[owners[each]]
            place = f"frame {frame} of episode {index.episode_numbers(owners[each])}"
            examples.append(f"{names[wild.columns[each]]} is {wild.values[each]:g} at {place}")
    if not examples:
        return None
    return Repairs(sum(map(len, episodes)), np.unique(np.concatenate(episodes)), ", and ".join(examples))


def non_finite_ends(mappings: Sequence[VectorMapping], columns: Columns) -> dict[int, tuple[int, int]]:
    """Finds the episodes that begin or end with NaN or infinity, and returns the steps of each that lie between."""
    index = columns.index

    def find() -> Iterator[Rows]:
        yield {"trims": np.zeros((0, 3), np.int64)}
        for first, end in index.blocks(BLOCK_FRAMES):
            episodes = first + np.flatnonzero(np.diff(index.episode_starts[first : end + 1]))
            ends = np.stack(columns.review.bounds(episodes), axis=1)
            for episode in episodes[~is_finite(ends).all(axis=1)].tolist():
                frames = columns.review.frames_of(episode)
                if len(steps := frames[is_finite(frames)] - index.episode_starts[episode]):
                    yield {"trims": np.array([[episode, steps[0], steps[-1] + 1]])}

    def is_finite(frames: np.ndarray) -> np.ndarray:
        return np.logical_and.reduce([np.isfinite(each.read(columns, frames)).all(axis=-1) for each in mappings])

    key = [columns.key, columns.review.cuts, [repr(each.fields) for each in mappings]]
    return {episode: (start, end) for episode, start, end in Table.cached("finite", key, find)["trims"].tolist()}
