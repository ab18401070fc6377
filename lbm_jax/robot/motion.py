"""Reads from demonstrations how each action column moves a robot. That decides how it is held, retimed and smoothed."""

import collections
import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from lbm_jax.robot.embodiment import Motion

SAMPLE_FRAMES = 20_000  # Enough to classify any column.

_LONGEST_RUN = 2_000  # Steps. A sample spreads over the data even if one episode is most of it.
_MIN_PAIRS = 12  # Pairs of successive frames. Fewer show nothing.
_TARGET_LAGS = (0, 1, 3, 8)  # Steps by which a robot may trail its command.
_STEP_LAGS = (-1, 0, 1, 3)  # Some datasets store the change that led to a frame.
_TRIMMED = 0.005  # The share of each tail that is clipped, so that a wild reading decides no correlation.
_NEAR = 0.25  # An action may command a state column only if they are within this share of the action's range.
_LEVEL = 0.03  # A value within this share of a column's range from one of its ends counts as at that end.
_LONGEST_FLAG = 2  # Steps.


@dataclasses.dataclass(frozen=True)
class Reading:
    """Holds what the data shows of how one action column moves the robot."""

    motion: Motion | None  # None where the data does not show it. A velocity moves as a step does, and reads as one.
    follows: int | None = None  # The state column that a target commands, in the same units.
    rest: float = 0.0  # The usual value of a flag or a constant.
    may_be_velocity: bool = False  # The data would look the same if it were one, so only a name or a key can tell.


@dataclasses.dataclass(frozen=True)
class _Drive:
    """Describes the state column whose change is most nearly proportional to an action column."""

    column: int = 0
    gain: float = 0.0
    pooled: float = 0.0  # The size of their correlation in all the data.
    repeated: float = 0.0  # The same in the weaker of two halves, which chance rarely reaches.


def sample_runs(
    starts: Int[np.ndarray, " episodes"], ends: Int[np.ndarray, " episodes"], count: int
) -> tuple[Int[np.ndarray, " frames"], Int[np.ndarray, " frames"]]:
    """Picks about `count` frames in runs of successive steps. Returns them, and each one's run. Ends are excluded."""
    pieces = -(-(ends - starts) // _LONGEST_RUN)
    episodes = np.repeat(np.arange(len(starts)), pieces)
    firsts = starts[episodes] + _LONGEST_RUN * _count_within(pieces)
    lengths = np.minimum(ends[episodes] - firsts, _LONGEST_RUN)
    order = np.random.default_rng(0).permutation(len(firsts))
    chosen = np.sort(order[: 1 + np.searchsorted(np.cumsum(lengths[order]), count)])
    runs = np.repeat(chosen, lengths[chosen])
    return firsts[runs] + _count_within(lengths[chosen]), runs


def read_columns(
    actions: Float[np.ndarray, "frames action"],
    state: Float[np.ndarray, "frames state"],
    runs: Int[np.ndarray, " frames"],
    rate_hz: float | None,
    is_velocity: Bool[np.ndarray, " state"],
) -> list[Reading]:
    """Classifies each action column. Neighbouring frames with equal `runs` are successive steps of one episode."""
    evidence = _Evidence(actions, state, runs, rate_hz, is_velocity)
    readings = [evidence.read(column) for column in range(actions.shape[1])]
    return [
        reading if reading.motion else _from_neighbours(readings, column, evidence.drives[column])
        for column, reading in enumerate(readings)
    ]


class _Evidence:
    def __init__(
        self,
        actions: Float[np.ndarray, "frames action"],
        state: Float[np.ndarray, "frames state"],
        runs: Int[np.ndarray, " frames"],
        rate_hz: float | None,
        is_velocity: Bool[np.ndarray, " state"],
    ) -> None:
        self._raw = actions.astype(np.float64)
        self._actions = _trimmed(self._raw)
        self._state = _trimmed(state.astype(np.float64))
        self._is_velocity = is_velocity
        self._runs = np.cumsum(np.diff(runs, prepend=runs[:1]) != 0)
        self._half = self._runs % 2 == 1 if self._runs[-1] else np.arange(len(runs)) >= len(runs) // 2
        self.drives = [_Drive()] * actions.shape[1]
        self._chance = 4 / np.sqrt(len(runs))  # A correlation that so few frames may reach in both halves by luck.
        self._followed: dict[int, int] = {}
        self._by_changes = self._by_positions = np.zeros(actions.shape[1])
        if state.shape[1] and len(now := self._frames(0, 1)) >= _MIN_PAIRS:
            changes = _trimmed(state[now + 1].astype(np.float64) - state[now])
            self.drives = self._find_drives(now, changes)
            self._followed = self._find_followed()
            if rate_hz:
                self._is_velocity = is_velocity | self._find_velocities(self._state[now], changes * rate_hz)
            # An action in other coordinates than the state, such as a hand's beside joints, fits no single column.
            self._by_changes = _explained(changes, self._actions[now], self._half[now])
            self._by_positions = np.minimum(
                _explained(_centred(self._state), _centred(self._actions), self._half),
                2 * _explained(changes, _trimmed(self._raw[now + 1] - self._raw[now]), self._half[now]),
            )

    def read(self, column: int) -> Reading:
        values = self._actions[:, column] if np.ptp(self._actions[:, column]) else self._raw[:, column]
        drive = self.drives[column]
        if not np.ptp(values):
            is_measured = (np.abs(self._state - values[0]).max(axis=0) < 0.1 * abs(values[0])).any()
            return Reading("constant", rest=float(values[0]), may_be_velocity=bool(values[0] and not is_measured))
        if _has_two_levels(values):
            if drive.repeated > 0.95:
                return Reading("step")
            if self._is_flag(values):
                return Reading("flag", rest=float(np.median(values)))
            # A wheel that is on or off has two levels too, and must not be held at the last one.
            may_drive = 0 in (values.min(), values.max()) and column not in self._followed
            return Reading("switch", may_be_velocity=may_drive and (drive.repeated > 0.8 or not self._shows(column)))
        if column in self._followed:
            return self._read_followed(column)
        if drive.repeated > max(0.55, self._chance) or self._by_changes[column] > 0.4:
            return Reading("step")
        if self._is_flag(values):
            return Reading("flag", rest=float(np.median(values)))
        if self._by_positions[column] > 0.8:
            return self._as_position(column, None)
        return Reading(None)

    def _read_followed(self, column: int) -> Reading:
        """Classifies an action column that a state column follows.

        That state may be a position, or else a measured velocity or the last command.
        """
        followed = self._followed[column]
        drive = self.drives[column]
        has_own_target = any(each == drive.column for other, each in self._followed.items() if other != column)
        if self._is_velocity[followed]:
            return Reading("step")
        # A swinging position is proportional to the change of its own velocity, and of its partner on a circle.
        if drive.pooled > 0.8 and not has_own_target and not self._is_velocity[drive.column]:
            return Reading("step" if drive.repeated > 0.8 and drive.gain > 0 else None)
        return self._as_position(column, followed)

    def _as_position(self, column: int, followed: int | None) -> Reading:
        # Like a switch, an angle that jumps by a full turn has no values between two of its commands.
        if self._wraps(column):
            return Reading("switch")
        return Reading("target", followed, may_be_velocity=self._starts_and_ends_at_zero(column))

    def _shows(self, column: int) -> bool:
        """Returns whether a state column keeps to a switch's two levels in any units, as a gripper's width does."""
        for lag in _TARGET_LAGS:
            if len(frames := self._frames(0, lag)) >= _MIN_PAIRS:
                told = _centred(self._actions[frames, column : column + 1])
                if (np.abs(_cosines(told, _centred(self._state[frames + lag]))) > 0.75).any():
                    return True
        return False

    def _frames(self, first: int, last: int) -> Int[np.ndarray, " chosen"]:
        """Returns the frames whose run includes the steps from `first` to `last` after them."""
        frames = np.arange(max(0, -first), len(self._runs) - max(0, last))
        return frames[self._runs[frames + min(0, first)] == self._runs[frames + max(0, last)]]

    def _find_drives(self, now: Int[np.ndarray, " pairs"], changes: Float[np.ndarray, "pairs state"]) -> list[_Drive]:
        drives = list(self.drives)
        for lag in _STEP_LAGS:
            frames = self._frames(lag, lag + 1)
            halves = self._half[frames], ~self._half[frames]
            if min(map(np.count_nonzero, halves)) < _MIN_PAIRS // 2:
                continue
            told = self._actions[frames]
            moved = changes[np.searchsorted(now, frames + lag)]
            pooled = _proportion(told, moved)
            repeated = np.minimum(*(np.sign(pooled) * _proportion(told[half], moved[half]) for half in halves))
            for column, best in enumerate((repeated + np.abs(pooled)).argmax(axis=1)):
                gain = told[:, column] @ moved[:, best] / max(told[:, column] @ told[:, column], 1e-30)
                found = _Drive(int(best), gain, abs(pooled[column, best]), repeated[column, best])
                drives[column] = max(drives[column], found, key=lambda each: each.pooled + each.repeated)
        return drives

    def _find_followed(self) -> dict[int, int]:
        """Maps each action column to the state column that takes on its values, where there is one."""
        gaps: dict[tuple[int, int], float] = {}
        spread = np.ptp(self._actions, axis=0)
        for lag in _TARGET_LAGS:
            if len(frames := self._frames(0, lag)) < _MIN_PAIRS:
                continue
            told = self._actions[frames]
            sensed = self._state[frames + lag]
            sparse = slice(None, None, 1 + len(frames) // 1000)
            for column, other in np.argwhere(_cosines(_centred(told), _centred(sensed)) > 0.75).tolist():
                if (gap := np.median(np.abs(told[sparse, column] - sensed[sparse, other]))) <= _NEAR * spread[column]:
                    gaps[column, other] = min(gap, gaps.get((column, other), np.inf))
        # Fingers move together, so of several that fit, the one in line with the other columns is taken.
        offsets = collections.Counter(other - column for column, other in gaps)
        return dict(sorted(gaps, key=lambda pair: (offsets[pair[1] - pair[0]], -gaps[pair])))

    def _find_velocities(
        self, state: Float[np.ndarray, "pairs state"], rates: Float[np.ndarray, "pairs state"]
    ) -> Bool[np.ndarray, " state"]:
        """Marks the state columns that equal the rate of change of another."""
        proportion = _proportion(state, rates)
        gain = state.T @ rates / np.maximum(np.square(state).sum(axis=0), 1e-30)[:, None]
        commanded = np.isin(np.arange(state.shape[1]), list(self._followed.values()))
        on_a_circle = (proportion.T < -0.9) & np.outer(commanded, commanded)
        return ((proportion > 0.85) & (np.abs(gain - 1) < 0.15) & ~on_a_circle).any(axis=1)

    def _is_flag(self, values: Float[np.ndarray, " frames"]) -> bool:
        """Returns whether a column leaves its usual value only for moments, and for few other values."""
        raised = np.abs(values - np.median(values)) > _LEVEL * np.ptp(values)
        if raised.mean() > 0.3 or len(np.unique(values[raised])) > 2:
            return False
        now = self._frames(0, 1)
        lowered = np.count_nonzero(raised[now] & ~raised[now + 1])
        return bool(0 < np.count_nonzero(raised[now]) <= _LONGEST_FLAG * lowered)

    def _starts_and_ends_at_zero(self, column: int) -> bool:
        """Returns whether a column is at zero at both ends of most episodes, as a velocity is."""
        values = self._actions[:, column]
        near = 0.05 * np.abs(values).max()
        starts = np.flatnonzero(np.diff(self._runs, prepend=-1))
        return all(np.median(np.abs(values[frames])) < near for frames in (starts, starts - 1))

    def _wraps(self, column: int) -> bool:
        now = self._frames(0, 1)
        jumps = np.abs(self._raw[now + 1, column] - self._raw[now, column])
        spread = np.ptp(self._raw[:, column])
        return any(
            0.9 * turn < jumps.max() and spread < 1.02 * turn and not ((turn / 3 < jumps) & (jumps < 0.8 * turn)).any()
            for turn in (2 * np.pi, 360)
        )


def _from_neighbours(readings: list[Reading], column: int, drive: _Drive) -> Reading:
    """Reads a column that moves too little to show anything by itself."""
    before = readings[column - 1] if column else Reading(None)
    after = readings[column + 1] if column + 1 < len(readings) else Reading(None)
    if before.follows is not None and after.follows == before.follows + 2:
        return Reading("target", before.follows + 1, may_be_velocity=before.may_be_velocity and after.may_be_velocity)
    beside = [each.motion for each in (before, after)]
    return Reading("step" if "step" in beside and "target" not in beside and drive.pooled > 0.4 else None)


def _count_within(lengths: Int[np.ndarray, " groups"]) -> Int[np.ndarray, " items"]:
    """Counts from zero in each group."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _has_two_levels(values: Float[np.ndarray, " frames"]) -> bool:
    """Returns whether a column is two-valued: few values lie between its ends, even compared with the rarer end."""
    ends = [np.count_nonzero(np.abs(values - end) <= _LEVEL * np.ptp(values)) for end in (values.min(), values.max())]
    between = len(values) - sum(ends)
    return bool(between <= 0.1 * len(values) and between <= 0.5 * min(ends))


def _trimmed(values: Float[np.ndarray, "frames columns"]) -> Float[np.ndarray, "frames columns"]:
    cut = min(2 + int(_TRIMMED * len(values)), len(values) // 10)
    ordered = np.sort(values, axis=0)
    return np.clip(values, ordered[cut], ordered[-1 - cut])


def _centred(values: Float[np.ndarray, "frames columns"]) -> Float[np.ndarray, "frames columns"]:
    """Subtracts each column's mean. A constant column becomes exactly zero, so that rounding leaves no signal."""
    return (values - values.mean(axis=0)) * (np.ptp(values, axis=0) > 0)


def _unit(values: Float[np.ndarray, "frames columns"]) -> Float[np.ndarray, "frames columns"]:
    return values / np.maximum(np.linalg.norm(values, axis=0), 1e-30)


def _cosines(first: Float[np.ndarray, "frames a"], second: Float[np.ndarray, "frames b"]) -> Float[np.ndarray, "a b"]:
    return _unit(first).T @ _unit(second)


def _proportion(
    first: Float[np.ndarray, "frames a"], second: Float[np.ndarray, "frames b"]
) -> Float[np.ndarray, "a b"]:
    """Returns a correlation between columns that is high only if zero in one also means zero in the other."""
    correlation = _cosines(_centred(first), _centred(second))
    sign = np.sign(correlation)
    return sign * np.clip(sign * _cosines(first, second), 0, np.abs(correlation))


def _explained(
    inputs: Float[np.ndarray, "frames inputs"],
    outputs: Float[np.ndarray, "frames outputs"],
    half: Bool[np.ndarray, " frames"],
) -> Float[np.ndarray, " outputs"]:
    """Returns the share of each output's variance that a linear map, fitted to one half, explains in the other."""
    inputs = _unit(inputs)
    errors = np.zeros(outputs.shape[1])
    for fitted in (half, ~half):
        gram = inputs[fitted].T @ inputs[fitted] + 1e-3 * np.eye(inputs.shape[1])
        weights = np.linalg.solve(gram, inputs[fitted].T @ outputs[fitted])
        errors += np.square(outputs[~fitted] - inputs[~fitted] @ weights).sum(axis=0)
    variance = np.square(_centred(outputs)).sum(axis=0)
    return np.where(variance > 0, 1 - errors / np.maximum(variance, 1e-30), 0)
