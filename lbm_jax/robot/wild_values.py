"""Finds wild values: isolated readings, such as a sensor's 9999, that no move of the robot explains."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.robot.embodiment import Field

LONGEST_RUN = 5  # Frames. A value that lasts longer is taken for a real move.

_USUAL = (5, 95)  # The percentiles that bound a column's usual range.
_RANGES = 5  # A wild value lies more than this many usual ranges outside that range.
# It also lies at least this far out, so that no real move of a limb that is nearly always at rest counts.
_LEAST_BY_UNIT = {"m": 1.0, "mm": 1000.0, "rad": 2.5, "deg": 150.0}
_LEAST_UNITLESS = 5.0
_LEAST_ROTATION = 10.0  # An angle that wraps around jumps by 2 pi, and a quaternion that changes sign by up to 2.
_LEAST_WRENCH = 500.0  # An impact is real, and may last one frame.
# Pulses count as a deliberate flag if there are at least `_FLAG_PULSES`, no higher than `_FLAG_HEIGHT`, in an otherwise
# constant column or in half of the episodes.
_FLAG_PULSES = 2
_FLAG_HEIGHT = 1000.0


class WildValues(NamedTuple):
    """Lists the wild values and their replacements, one entry for each, in frame order."""

    frames: Int[np.ndarray, " wild"]
    columns: Int[np.ndarray, " wild"]
    values: Float[np.ndarray, " wild"]
    replacements: Float[np.ndarray, " wild"]  # The last sound value before it, or else the first after it.

    def replace_in(
        self, values: Float[np.ndarray, "*batch columns"], frames: Int[np.ndarray, "*batch"]
    ) -> Float[np.ndarray, "*batch columns"]:
        """Returns a copy of the values of these frames, with the wild ones replaced."""
        rows = values.reshape(frames.size, values.shape[-1]).copy()
        entries = np.searchsorted(self.frames, frames.ravel())
        ends = np.searchsorted(self.frames, frames.ravel(), side="right")
        while len(pending := np.flatnonzero(entries < ends)):  # Each round replaces one value of each frame.
            rows[pending, self.columns[entries[pending]]] = self.replacements[entries[pending]]
            entries[pending] += 1
        return rows.reshape(values.shape)


def find_wild_values(
    values: Float[np.ndarray, "frames columns"],
    episodes: Int[np.ndarray, " frames"],
    fields: Sequence[Field] | None = None,
) -> WildValues:
    """Finds the wild values in consecutive frames. `fields` name the columns, and give their units."""
    return scan_for_wild_values(values, [(values, episodes)], fields)


def scan_for_wild_values(
    sample: Float[np.ndarray, "samples columns"],
    blocks: Iterable[tuple[Float[np.ndarray, "frames columns"], Int[np.ndarray, " frames"]]],
    fields: Sequence[Field] | None = None,
) -> WildValues:
    """Finds wild values in bounded memory, in `blocks` of whole episodes. `sample` gives the usual ranges.

    A value is wild if it lies far outside its column's usual range, arrives and leaves in one jump, lasts at most
    `LONGEST_RUN` frames, and lies more than twice as far out as any value that the column reaches in another way.
    """
    low, high = _usual_range(sample)
    least = _least_distances(fields) if fields else np.full(len(low), _LEAST_UNITLESS)
    distance = np.maximum(_RANGES * (high - low), least)
    reached = np.zeros(len(low))
    pulses = np.zeros(len(low), int)
    pulsing_episodes = np.zeros(len(low), int)
    all_episodes = 0
    found = [WildValues(*(np.zeros(0, kind) for kind in (np.int64, np.int64, np.float32, np.float32)))]
    first = 0
    for values, episodes in blocks:
        beyond = np.where(np.isfinite(values), np.maximum(low - values, values - high), 0)
        for column in np.flatnonzero((beyond > distance).any(axis=0)):
            outside = beyond[:, column] > distance[column]
            frames, replacements = _spikes(values[:, column], episodes, outside, distance[column] / 2)
            found.append(WildValues(first + frames, np.full(len(frames), column), values[frames, column], replacements))
            pulses[column] += np.count_nonzero(np.diff(frames, prepend=-2) > 1)
            pulsing_episodes[column] += len(np.unique(episodes[frames]))
            beyond[frames, column] = 0
        reached = np.maximum(reached, beyond.max(axis=0, initial=0))
        first += len(values)
        all_episodes += len(np.unique(episodes))
    spikes = WildValues(*map(np.concatenate, zip(*found, strict=True)))
    is_flag = (reached + high - low == 0) & (pulses >= _FLAG_PULSES)
    is_flag |= pulsing_episodes >= max(_FLAG_PULSES, all_episodes / 2)
    explained = np.maximum(is_flag * _FLAG_HEIGHT, 2 * reached)[spikes.columns]
    wild = np.flatnonzero(
        np.maximum(low[spikes.columns] - spikes.values, spikes.values - high[spikes.columns]) > explained
    )
    order = wild[np.argsort(spikes.frames[wild], kind="stable")]
    return WildValues(*(each[order] for each in spikes))


def _usual_range(sample: Float[np.ndarray, "samples columns"]) -> Float[np.ndarray, "2 columns"]:
    """Returns each column's usual range, whose ends are recorded values.

    Interpolating between them would let a wild value into a small dataset's range.
    """
    ends = np.zeros((2, sample.shape[1]))
    for number, column in enumerate(sample.T):
        if len(finite := np.sort(column[np.isfinite(column)])):
            ranks = np.multiply(_USUAL, (len(finite) - 1) / 100)
            ends[:, number] = finite[[int(np.ceil(ranks[0])), int(ranks[1])]]
    return np.sort(ends, axis=0)


def _spikes(
    values: Float[np.ndarray, " frames"], episodes: Int[np.ndarray, " frames"], outside: np.ndarray, jump: float
) -> tuple[Int[np.ndarray, " spikes"], Float[np.ndarray, " spikes"]]:
    """Returns the frames in short runs of `outside` that begin and end with a jump, and a replacement for each."""
    frames = np.flatnonzero(outside)
    begins = (np.diff(frames, prepend=-2) > 1) | (np.diff(episodes[frames], prepend=episodes[frames[0]]) != 0)
    run = np.cumsum(begins) - 1
    firsts = frames[begins]
    lasts = firsts + np.bincount(run) - 1

    def beside(ends: Int[np.ndarray, " runs"], step: int) -> Float[np.ndarray, " runs"]:
        places = np.clip(ends + step, 0, len(values) - 1)
        exists = (places != ends) & (episodes[places] == episodes[ends]) & np.isfinite(values[places])
        return np.where(exists, values[places], np.nan)

    before = beside(firsts, -1)
    after = beside(lasts, 1)
    gradual = (np.abs(values[firsts] - before) < jump) | (np.abs(values[lasts] - after) < jump)
    replacement = np.where(np.isnan(before), after, before)
    is_spike = ((lasts - firsts < LONGEST_RUN) & ~gradual & ~np.isnan(replacement))[run]
    return frames[is_spike], replacement[run][is_spike]


def _least_distances(fields: Sequence[Field]) -> Float[np.ndarray, " columns"]:
    columns: list[float] = []
    for field in fields:
        of_units = _LEAST_BY_UNIT.get(field.units or "", _LEAST_UNITLESS)
        if field.rotation:
            columns += [of_units] * 3 + [_LEAST_ROTATION] * (field.size - 3)
        else:
            of_kind = {"joints": of_units, "gripper": _RANGES * abs(field.stroke), "wrench": _LEAST_WRENCH}
            columns += [of_kind.get(field.kind, max(of_units, _LEAST_UNITLESS))] * field.size
    return np.array(columns)
