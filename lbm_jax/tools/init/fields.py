"""Cuts a dataset's state and action into fields, by the names of their columns and by how the values move."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.robot.geometry import ROTATION_SIZE, Convention
from lbm_jax.robot.motion import Reading, read_columns
from lbm_jax.tools.init.labels import Label, pose_at, read_label, unique_name

_FARTHEST_METRES = 10
_LONGEST_STEP_METRES = 0.25
_LARGEST_ANGLE = 2.1 * np.pi
_UNKNOWN = "THE DATA DOES NOT SHOW HOW IT MOVES THE ROBOT. To run one, add motion: target, step, velocity or switch"


@dataclasses.dataclass(frozen=True)
class Numbers:
    """Holds a sample of one numeric feature."""

    key: str
    name: str
    column_names: tuple[str, ...]  # Empty where the dataset has none.
    values: Float[np.ndarray, "frames size"]


@dataclasses.dataclass
class FieldGuess:
    """Holds one guessed field, the columns that it comes from, and the reason for the guess."""

    field: dict[str, Any]  # As in an embodiment.
    key: str
    columns: slice | None  # None is the whole feature.
    why: str


@dataclasses.dataclass(frozen=True)
class _Column:
    feature: Numbers
    number: int  # In its feature.
    label: Label
    group: Hashable  # Only columns of one group share a field.
    rotation: Convention | None  # Of the pose that it belongs to.

    @property
    def values(self) -> Float[np.ndarray, " frames"]:
        return self.feature.values[:, self.number]


def draft_fields(
    sensed: Sequence[Numbers], commanded: Sequence[Numbers], runs: Int[np.ndarray, " frames"], rate_hz: float | None
) -> tuple[list[FieldGuess], list[FieldGuess]]:
    """Returns the state's fields and the action's. The state is cut so that each target has a field to follow."""
    state = [column for feature in sensed for column in _columns(feature)]
    action = [column for feature in commanded for column in _columns(feature)]
    values = (np.hstack([np.zeros((len(runs), 0)), *(each.values for each in part)]) for part in (commanded, sensed))
    is_velocity = np.array([column.label.quantity == "velocity" for column in state], bool)
    readings = read_columns(next(values), next(values), runs, rate_hz, is_velocity)
    for span in _spans([column.group for column in action]):
        readings[span] = _complete(action[span], readings[span], state)

    def manner(number: int) -> Hashable:
        follows = readings[number].follows
        anchor = None if follows is None else (follows - number, state[follows].group)
        return action[number].group, readings[number].motion, anchor

    action_spans = _spans([manner(number) for number in range(len(action))])
    followed = {
        span.start: slice(first, first + span.stop - span.start)
        for span in action_spans
        if (first := readings[span.start].follows) is not None
    }
    edges = {edge for span in followed.values() for edge in (span.start, span.stop)}
    pieces = np.searchsorted(sorted(edges), np.arange(len(state)), side="right")
    state_spans = _spans([(column.group, piece) for column, piece in zip(state, pieces, strict=True)])
    state_fields = _named_apart([_identify(state[span]) for span in state_spans])
    action_fields = []
    for span in action_spans:
        place = followed.get(span.start)
        anchor = state_fields[state_spans.index(place)] if place in state_spans else None
        action_fields.append(_identify_action(action[span], readings[span.start], anchor, state))
    return state_fields, _named_apart(action_fields)


def _columns(feature: Numbers) -> list[_Column]:
    """Labels and groups a feature's columns. A column's own name comes first, and its feature's fills the gaps."""
    whole = read_label(feature.name)
    labels = [
        Label(
            own.side or whole.side,
            own.part or whole.part,
            own.quantity or whole.quantity,
            own.is_joint or whole.is_joint,
            own.axis,
        )
        for own in map(read_label, feature.column_names)
    ] or [whole] * feature.values.shape[1]
    columns: list[_Column] = []
    while (first := len(columns)) < len(labels):
        label = labels[first]
        pose = pose_at(labels[first:])
        if (
            pose
            and label.quantity in (None, "position", "step")
            and _may_be_pose(feature.values[:, first:][:, : pose[1]])
        ):
            label = dataclasses.replace(label, part=label.part.replace("eef", "") or "hand")
            columns += [_Column(feature, first + each, label, (feature.key, first), pose[0]) for each in range(pose[1])]
        else:
            quantity = label.quantity or "position"
            own = first if label.part == "gripper" and feature.column_names else None
            columns.append(_Column(feature, first, label, (feature.key, label, quantity, own), None))
    return columns


def _may_be_pose(values: Float[np.ndarray, "frames size"]) -> bool:
    """Tells whether the values are small enough to be metres and radians."""
    sizes = np.percentile(np.abs(values), 99, axis=0)
    return bool(sizes[:3].max() < _FARTHEST_METRES and sizes[3:].max() < _LARGEST_ANGLE)


def _spans(keys: Sequence[Hashable]) -> list[slice]:
    """Returns a slice for each run of equal neighbours."""
    ends = list(itertools.accumulate(len(list(group)) for _, group in itertools.groupby(keys)))
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))


def _complete(columns: Sequence[_Column], readings: list[Reading], state: Sequence[_Column]) -> list[Reading]:
    """Fills in, from the names and from the rest of one group, what the values of a column do not show."""
    label = columns[0].label
    if label.quantity == "velocity":
        return [Reading("velocity")] * len(columns)
    if label.quantity in ("effort", "wrench"):  # It may rise with a position, but is in other units.
        readings = [dataclasses.replace(each, follows=None) for each in readings]
    elif columns[0].rotation or label.quantity == "position" or label.part not in ("", "base"):
        readings = [dataclasses.replace(each, may_be_velocity=False) for each in readings]
    readings = [Reading(None) if each.may_be_velocity else each for each in readings]
    if columns[0].rotation:  # Angles wrap and quaternions change sign, so the position speaks for a pose.
        readings = [*readings[:3], *[Reading(None)] * (len(columns) - 3)]
    shown = collections.Counter(
        (each.motion, None if each.follows is None else each.follows - number)
        for number, each in enumerate(readings)
        if each.motion not in (None, "constant")
    )
    if not label.part or label.quantity == "effort":  # Nothing says that these columns belong together.
        readings = _with_constants_joined(columns, readings, state)
    elif shown:
        motion, offset = shown.most_common(1)[0][0]
        usual = [Reading(motion)] * len(columns)
        if offset is not None and 0 <= offset <= len(state) - len(columns):
            usual = [Reading(motion, offset + number) for number in range(len(columns))]
        joining = {None, "constant", motion, *([each.motion for each in readings] if columns[0].rotation else ())}
        readings = [new if old.motion in joining else old for old, new in zip(readings, usual, strict=True)]
    # Steps are often named after the positions that they change, so that name alone proves nothing.
    are_targets = label.quantity == "position" and any(motion == "target" for motion, _ in shown)
    named = Reading("step" if label.quantity == "step" else "target" if are_targets else None)
    return [each if each.motion else named for each in readings]


def _with_constants_joined(
    columns: Sequence[_Column], readings: list[Reading], state: Sequence[_Column]
) -> list[Reading]:
    """Gives each constant column the reading of the steps or targets beside it, if it could be one of them."""
    readings = list(readings)
    numbers = range(len(readings))
    for order in (numbers, numbers[::-1]):
        for other, number in itertools.pairwise(order):
            beside = readings[other]
            reading = readings[number]
            if reading.motion != "constant":
                continue
            if beside.motion == "step" and not reading.rest:
                readings[number] = beside
            elif beside.follows is not None and 0 <= (follows := beside.follows + number - other) < len(state):
                gap = np.median(np.abs(state[follows].values - reading.rest))
                readings[number] = Reading("target", follows) if gap < 0.05 * np.ptp(columns[other].values) else reading
    return readings


def _identify(columns: Sequence[_Column]) -> FieldGuess:
    """Gives columns the kind that their names and ranges suggest."""
    feature = columns[0].feature
    label = columns[0].label
    size = len(columns)
    place = slice(columns[0].number, columns[0].number + size)
    values = feature.values[:, place]
    is_whole = size == feature.values.shape[1]
    name = _name(label, feature.name) if feature.column_names and (label.name or not is_whole) else feature.name
    field: dict[str, Any] = {"name": name, "kind": "vector", "size": size}
    why = "by its name"
    if (rotation := columns[0].rotation) and size == 3 + ROTATION_SIZE[rotation]:
        field |= {"kind": "pose", "rotation": rotation}
        why = "by its names, in metres; is that the rotation's convention?"
    elif label.quantity == "velocity":
        field["kind"] = "velocity"
    elif label.quantity == "wrench" and size == 6:
        field["kind"] = "wrench"
    elif label.quantity in ("effort", "wrench"):
        why = "plain numbers"
    elif label.part == "gripper" and size == 1 and (ends := _ends(values)):
        words = feature.column_names[place.start] if feature.column_names else feature.name
        opened, closed = ends[::-1] if "clos" in words.lower() else ends
        field |= {"kind": "gripper", "open": opened, "closed": closed}
        why = "by its name; are the ends swapped?"
    elif label.is_joint:
        in_radians = label.part not in ("gripper", "hand") and np.percentile(np.abs(values), 99) < _LARGEST_ANGLE
        field |= {"kind": "joints"} | ({"units": "rad"} if in_radians else {})
        why = "by its name and range"
    else:
        why = "not identified, so plain numbers"
    if names := feature.column_names[place]:
        why = f"'{names[0]}'" + f" to '{names[-1]}'" * (size > 1) + f": {why}"
    return FieldGuess(field, feature.key, None if is_whole else place, why)


def _name(label: Label, otherwise: str) -> str:
    part = label.part or ("joints" if label.is_joint else "arm" if label.side else otherwise)
    quantity = label.quantity if label.quantity in ("velocity", "effort") else ""
    return "_".join(filter(None, (label.side, part, quantity)))


def _ends(values: Float[np.ndarray, "frames *size"]) -> tuple[float, float] | None:
    """Returns a gripper's highest and lowest value if they differ, ignoring extremes that may be wild values."""
    ordered = np.sort(values, axis=None)
    for cut in (len(ordered) // 200, 0):
        high, low = (float(f"{each:.3g}") for each in (ordered[-1 - cut], ordered[cut]))
        if high != low:
            return high, low
    return None


def _identify_action(
    columns: Sequence[_Column], reading: Reading, anchor: FieldGuess | None, state: Sequence[_Column]
) -> FieldGuess:
    """Adds how the field moves the robot to what its names say."""
    guess = _identify(columns)
    field = guess.field
    label = columns[0].label
    plain = {"name": field["name"], "kind": "vector", "size": field["size"]}
    values = np.stack([column.values for column in columns], axis=1)
    if reading.motion == "velocity":
        field = plain | {"kind": "velocity"}
        shown = "velocities, which are zero at rest"
    elif reading.motion == "step":
        if field["kind"] == "pose" and np.percentile(np.abs(values[:, :3]), 99) < _LONGEST_STEP_METRES:
            field = field | {"kind": "delta_pose"}
        else:
            field = (field if field["kind"] == "joints" else plain) | {"hold": "zero"}
        shown = "steps or velocities, which are zero at rest"
    elif reading.motion == "flag" or (field["kind"] == "gripper" and not reading.motion and _rests_between(values)):
        field = plain | {"motion": "flag"}
        shown = "it is raised for moments"
    elif field["kind"] == "gripper":
        return guess
    elif reading.motion == "switch":
        is_unnamed_gripper = field["size"] == 1 and not label.part and not columns[0].feature.column_names
        ends = _ends(values)
        if is_unnamed_gripper and ends and np.isin(np.round(values, 1), np.round(ends, 1)).mean() > 0.9:
            opened, closed = ends if _opens(values[:, 0], state) else ends[::-1]
            field = {"name": "gripper", "kind": "gripper", "size": 1, "open": opened, "closed": closed}
            return dataclasses.replace(guess, field=field, why="it stays at one of two values; are the ends swapped?")
        field = (field if field["kind"] == "joints" else plain) | {"motion": "switch"}
        shown = "it jumps between values, so none in between is sent"
    elif anchor and reading.motion == "target":
        field = _relative(field, anchor.field, label)
        shown = f"state.{anchor.field['name']} follows it" + ", so it is predicted as a change" * (
            "relative_to" in field
        )
    elif reading.motion == "target":
        field = field if field["kind"] == "pose" else field | {"motion": "target"}
        shown = "targets"
    elif reading.motion == "constant":
        field = field if field["kind"] == "pose" else plain | {"motion": "constant"}
        shown = "it never changes"
    else:
        field = plain
        shown = _UNKNOWN
    why = f"{guess.why} And {shown}" if guess.why.endswith("?") else f"{guess.why}; {shown}"
    return dataclasses.replace(guess, field=field, why=why)


def _relative(field: dict[str, Any], anchor: dict[str, Any], label: Label) -> dict[str, Any]:
    """Makes an action field relative to the state field `anchor`, if they are of one kind.

    Where only one of the two has a name that makes it joints, the other is joints too. This may change `anchor`.
    """
    if {field["kind"], anchor["kind"]} == {"joints", "vector"}:
        joints = field if field["kind"] == "joints" else anchor
        shared: dict[str, Any] = {key: joints[key] for key in ("kind", "units") if key in joints}
        anchor |= shared
        field = field | shared
    if field["kind"] != anchor["kind"] or field.get("rotation") != anchor.get("rotation"):
        return field if field["kind"] == "pose" else field | {"motion": "target"}
    # Fingers press by being told to go further than they can, so holding their measured place would drop the object.
    may_grasp = field["kind"] != "pose" and label.part in ("hand", "gripper", "")
    return field | {"relative_to": anchor["name"]} | ({} if may_grasp else {"hold": anchor["name"]})


def _rests_between(values: Float[np.ndarray, "frames size"]) -> bool:
    """Tells whether the values are mostly zero and go both ways, as commands to open and to close do."""
    return bool(values.min() < 0 < values.max() and (values == 0).mean() > 0.5)


def _opens(command: Float[np.ndarray, " frames"], state: Sequence[_Column]) -> bool:
    """Tells whether the higher command goes with wider fingers. It assumes so if the state has no fingers."""
    for column in state:
        if column.label.part == "gripper" and column.label.quantity == "position":
            width = np.abs(column.values)
            return bool(np.dot(command - command.mean(), width - width.mean()) >= 0)
    return True


def _named_apart(guesses: list[FieldGuess]) -> list[FieldGuess]:
    taken: list[str] = []
    for guess in guesses:
        taken.append(unique_name(guess.field["name"], taken))
        guess.field["name"] = taken[-1]
    return guesses
