"""What a robot did in its training data: each column's range, largest step and way of moving.

A policy records it. The default limits, the states that it accepts, and the way to hold still follow from it.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from lbm_jax.io.schema import Schema
from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import ActionField, Embodiment, Field, Motion
from lbm_jax.robot.motion import Reading

_STEP_FACTOR = 2.0  # The default step limit, as a multiple of the largest recorded step.
_RANGE_MARGIN = 0.5  # The share of a column's range that is added on each side.
_SHARE_OF_FIELD = 0.1  # A column that hardly moved gets at least this share of the widest one's margin.
# By unit, the least margin of an action's range. Twice as much is the least that it may move in a second.
_LEAST_MARGIN = {"m": 0.25, "mm": 250.0, "rad": 0.5, "deg": 30.0}
_LEAST_TURN = 1.0  # Radians a second.

# A state's margin, in ranges of its field's widest column. A velocity, or what may be one, varies more than a position.
_POSITION_MARGIN = 3
_OTHER_MARGIN = 10
_LEAST_STATE_MARGIN = {"mm": 1000.0, "rad": np.pi, "deg": 180.0}  # It is 1 for metres, and with no unit.
_NO_BOUND = float(np.finfo(np.float32).max)
_LARGE = 20  # Positions of this size are in small units, such as millimetres or degrees.
_TOO_SMALL = 0.03  # Below this share of their size, they are refused. Radians are 0.017 of degrees.


class Range(Schema):
    """Holds the lowest and highest value of each column of a field."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    def joined(self, other: "Range") -> "Range":
        """Returns the smallest range that covers both."""
        return Range(low=np.minimum(self.low, other.low).tolist(), high=np.maximum(self.high, other.high).tolist())


class Moves(Range):
    """Holds what one action field did in the training data: its range, largest steps and kinds of motion."""

    step: tuple[float, ...]  # Each column's largest change in one step. A position has its distance in all three.
    turn: float = 0  # The same for a rotation, in radians.
    motion: tuple[Motion | None, ...]  # None where the data does not show it.
    rest: tuple[float, ...]  # The usual value of a flag or a constant.
    may_be_velocity: tuple[bool, ...]  # Where a velocity would show the same `motion`.

    def merged(self, other: "Moves") -> "Moves":
        """Combines what two datasets show of the same field."""
        readings = list(map(_agreed, self.readings(), other.readings()))
        return Moves(
            **dict(self.joined(other)),
            step=np.maximum(self.step, other.step).tolist(),
            turn=max(self.turn, other.turn),
            motion=tuple(each.motion for each in readings),
            rest=tuple(each.rest for each in readings),
            may_be_velocity=tuple(each.may_be_velocity for each in readings),
        )

    def readings(self) -> list[Reading]:
        """Returns what the data shows of each column."""
        columns = zip(self.motion, self.rest, self.may_be_velocity, strict=True)
        return [Reading(motion, None, rest, may_be_velocity) for motion, rest, may_be_velocity in columns]


class Envelope(Schema):
    """Holds the range of each state field and the moves of each action field, by field name."""

    state: dict[str, Range]
    action: dict[str, Moves]

    @classmethod
    def measure(
        cls,
        robot: Embodiment,
        state: Float[np.ndarray, "frames state"],
        actions: Float[np.ndarray, "frames action"],
        runs: Int[np.ndarray, " frames"],
        readings: Sequence[Reading],
        frames_per_step: float,
    ) -> Self:
        """Measures the envelope of a sample of frames. `readings` classify the action's columns.

        Neighbouring frames with equal `runs` are successive, and one step of the robot spans `frames_per_step` frames.
        """
        is_pair = runs[1:] == runs[:-1]
        action = {}
        for field in robot.action:
            columns = robot.action_columns[field.name]
            action[field.name] = _measure_moves(field, actions[:, columns], is_pair, readings[columns], frames_per_step)
        ranges = {
            name: Range(low=(-_largest(-state[:, columns], 1)).tolist(), high=_largest(state[:, columns], 1).tolist())
            for name, columns in robot.state_columns.items()
        }
        return cls(state=ranges, action=action)

    def merged(self, other: "Envelope") -> "Envelope":
        """Returns an envelope that covers two datasets of the same robot."""
        return Envelope(
            state={name: each.joined(other.state[name]) for name, each in self.state.items()},
            action={name: each.merged(other.action[name]) for name, each in self.action.items()},
        )

    def fits(self, robot: Embodiment) -> bool:
        """Returns whether the envelope has exactly the robot's fields, each with the right size."""

        def sizes(each: Range) -> set[int]:
            return {len(values) for _, values in each if isinstance(values, tuple)}

        parts = ((self.state, robot.state), (self.action, robot.action))
        return all(
            {name: sizes(each) for name, each in own.items()} == {field.name: {field.size} for field in fields}
            for own, fields in parts
        )


def motions_of(field: ActionField, moves: Moves | None) -> list[Motion | None]:
    """Returns how each column moves the robot: as declared, or else as the data shows. None is unknown."""
    declared = field.declared_motions
    if field.kind not in ("joints", "vector"):
        return declared
    if not moves:  # One of several columns that hold at zero may be a gripper, which that would close.
        return [None] * field.size if field.hold == "zero" and field.size > 1 and not field.motion else declared
    readings = moves.readings()
    shown = list(moves.motion)
    if field.holds_by == "zero" and not isinstance(field.motion, tuple):
        return _among_steps(field, readings)
    if field.motion:
        return [
            _if_certain(seen) if own == "constant" != seen.motion else own
            for own, seen in zip(declared, readings, strict=True)
        ]
    are_joint_targets = field.kind == "joints" and "step" not in shown and ("target" in shown or None not in shown)
    if field.hold or field.relative_to or are_joint_targets:
        return [seen if seen in ("switch", "flag") else "target" for seen in shown]
    return list(map(_if_certain, readings))


def _among_steps(field: ActionField, readings: Sequence[Reading]) -> list[Motion | None]:
    """Returns the motions of a field that is declared as steps or velocities as a whole.

    A gripper's column among them must not be held at zero, and a target's would jump there.
    """
    declared = field.declared_motions[0]
    shown = {each.motion for each in readings}
    if not shown & {"step", "target", None}:
        return [declared] * len(readings)
    meaning: dict[Motion | None, Motion | None] = {"step": declared, None: declared}
    meaning["target"] = None if "step" in shown else declared
    if field.motion:  # The file and the data disagree: it may be a gripper, or a motor that is on or off.
        meaning["switch"] = None
    return [meaning.get(each.motion, _if_certain(each)) for each in readings]


def _if_certain(reading: Reading) -> Motion | None:
    return None if reading.may_be_velocity else reading.motion


def rests_of(field: ActionField, moves: Moves | None) -> Float[np.ndarray, " size"]:
    """Returns the value at which each column moves nothing, or NaN if it holds a command or a measured position."""
    if field.kind not in ("joints", "vector"):
        still = geometry.no_motion(field.size, field.rotation)
        return still if field.holds_by == "zero" else np.full(field.size, np.nan)
    rests = []
    for column, motion in enumerate(motions_of(field, moves)):
        if moves and motion in ("flag", "constant") and moves.motion[column] in ("flag", "constant"):
            rests.append(moves.rest[column])
        else:
            rests.append(0 if motion in ("step", "velocity", "flag") else np.nan)
    return np.array(rests, np.float64)


def default_limits(field: ActionField, moves: Moves, rate_hz: float) -> dict[str, Any]:
    """Returns the recorded range and step plus a margin, for the keys that the field's own `limits` leave out."""
    plain = slice(3 if field.rotation else None)
    low, high, step = (np.array(each[plain]) for each in (moves.low, moves.high, moves.step))
    motions = np.array(motions_of(field, moves)[plain])
    adds_up = (motions == "step") | (motions == "velocity")
    low = np.where(adds_up, np.minimum(low, 0), low)
    high = np.where(adds_up, np.maximum(high, 0), high)
    by_unit = abs(field.stroke) / 2 or _LEAST_MARGIN.get(field.units or "", 0)
    # A constant column's margin is for the sampler's noise.
    noise = 1e-3 * np.maximum(1, np.abs(high))
    least = np.maximum(np.where(adds_up, by_unit / rate_hz, by_unit), noise)
    margin = np.maximum(_shared(_RANGE_MARGIN * (high - low)), least)
    limits: dict[str, Any] = {"low": (low - margin).tolist(), "high": (high + margin).tolist()}
    if (is_target := motions == "target").any() and field.kind != "wrench":
        steps = np.maximum(_shared(_STEP_FACTOR * step * is_target), np.maximum(2 * by_unit / rate_hz, noise))
        limits["step"] = float(steps[0]) if field.rotation else np.where(is_target, steps, _NO_BOUND).tolist()
    if field.rotation:
        limits["turn"] = max(_STEP_FACTOR * moves.turn, _LEAST_TURN / rate_hz)
    declared = field.limits.model_dump(exclude_none=True) if field.limits else {}
    return {key: value for key, value in limits.items() if key not in declared}


def accepted_range(field: Field, seen: Range, is_anchor: bool) -> dict[str, Any]:
    """Returns the range of a state field that a policy accepts. An anchor is a field that an action refers to.

    The margins are wide: they catch a wrong unit or a broken sensor, and not a robot in an unusual place.
    """
    low = np.array(seen.low)
    high = np.array(seen.high)
    plain = slice(3 if field.rotation else None)
    widest = (high - low)[plain].max()
    size = np.maximum(-low, high)[plain].max()
    is_position = is_anchor or field.kind in ("pose", "joints", "gripper")
    margin = np.full(field.size, 2 * np.pi)  # The rotation columns keep this margin.
    least = max(_LEAST_STATE_MARGIN.get(field.units or "", 1), abs(field.stroke))
    margin[plain] = max(widest * (_POSITION_MARGIN if is_position else _OTHER_MARGIN), least)
    if not field.units:  # Its size is then all that is known of its scale.
        margin[plain] = np.maximum(margin[plain], size)
    # A contact may be of any strength, and a plain number that never changed says nothing of its scale.
    if field.kind == "wrench" or (widest < 1e-3 * max(size, 1) and not field.units and not is_anchor):
        margin[:] = _NO_BOUND
    accepted: dict[str, Any] = {"low": low - margin, "high": high + margin}
    declared = field.limits.model_dump(exclude_none=True) if field.limits else {}
    for key, value in declared.items():
        accepted[key][plain] = value
    accepted = {key: values.tolist() for key, values in accepted.items()}
    # Metres in place of millimetres lie within any margin of zero, so it is their size that gives them away.
    nearest = np.maximum(low, -high)[plain].max()
    if is_position and field.kind != "gripper" and field.size > 1 and nearest > max(_LARGE, size / 4) and not declared:
        accepted["least_size"] = float(_TOO_SMALL * size)
    return accepted


def _measure_moves(
    field: ActionField,
    values: Float[np.ndarray, "frames size"],
    is_pair: Bool[np.ndarray, " pairs"],
    readings: Sequence[Reading],
    frames_per_step: float,
) -> Moves:
    before = values[:-1][is_pair]
    after = values[1:][is_pair]
    changes = np.abs(after - before)
    turn = 0.0
    if field.rotation and len(before):
        changes[:, :3] = np.linalg.norm(changes[:, :3], axis=1, keepdims=True)
        if field.kind == "delta_pose":
            before = np.broadcast_to(geometry.no_motion(field.size, field.rotation), after.shape)
        turn = float(_largest(geometry.angle_between(before[:, 3:], after[:, 3:], field.rotation)[:, None], 2)[0])
    # A flag that was raised only once is still real.
    is_rare = np.array([each.motion in ("flag", "switch") for each in readings])
    return Moves(
        low=np.where(is_rare, values.min(axis=0), -_largest(-values, 1)).tolist(),
        high=np.where(is_rare, values.max(axis=0), _largest(values, 1)).tolist(),
        step=(frames_per_step * _largest(changes, 2)).tolist(),
        turn=frames_per_step * turn,
        motion=tuple(each.motion for each in readings),
        rest=tuple(each.rest for each in readings),
        may_be_velocity=tuple(each.may_be_velocity for each in readings),
    )


def _largest(values: Float[np.ndarray, "frames columns"], skipped: int) -> Float[np.ndarray, " columns"]:
    """Returns each column's maximum without its `skipped` largest values.

    So even a glitch too small to count as wild widens nothing. One glitch makes two jumps.
    """
    if len(values) < 10 * skipped:
        return values.max(axis=0) if len(values) else np.zeros(values.shape[1])
    return np.partition(values, -1 - skipped, axis=0)[-1 - skipped]


def _shared(margin: Float[np.ndarray, " columns"]) -> Float[np.ndarray, " columns"]:
    return np.maximum(margin, _SHARE_OF_FIELD * margin.max())


def _agreed(first: Reading, second: Reading) -> Reading:
    """Combines what two datasets show of one column. Where they contradict each other, nothing is known."""
    motions = {first.motion, second.motion}
    doubt = first.may_be_velocity and second.may_be_velocity
    if len(motions) == 1 and first.rest == second.rest:
        return Reading(first.motion, rest=first.rest, may_be_velocity=doubt)
    either = first.may_be_velocity or second.may_be_velocity
    if len(motions) == 1:
        return Reading("switch", may_be_velocity=either) if first.motion == "constant" else Reading(None)
    for silent in ("constant", None):
        if silent in motions:
            return second if first.motion == silent else first
    if motions == {"flag", "step"}:
        return Reading("step")
    if "step" in motions:
        return Reading("step" if either else None)
    return Reading("switch", may_be_velocity=doubt)
