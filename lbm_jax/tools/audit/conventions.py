"""Finds values that contradict what the YAML says they are. These checks look at a sample of the episodes."""

from collections.abc import Iterator
from typing import get_args

import numpy as np
from jaxtyping import Float

from lbm_jax.data.sources.source import Source
from lbm_jax.robot.layout import Part
from lbm_jax.tools.audit import findings
from lbm_jax.tools.audit.findings import Finding, some
from lbm_jax.tools.audit.sample import Steps, counterpart

_TURNS = 2 * np.pi, 360.0, 200.0, 4096.0  # In radians, degrees, LeRobot's -100 to 100, and a 12-bit encoder's counts.
_FAR_METRES = 0.3  # No controller's target leads its hand by this much on a usual step.
_FASTEST = 3.0  # Metres a second.
_LEVELS = 8  # A command with so few values is a switch, however far apart they lie.
_LEAST_FOR_A_FIT = 6  # Steps for each value of the action.
_WELL_EXPLAINED = 0.2
_ROUNDING = 1e-6  # A share of the variance that is as good as none.
_GRIPPER_DELAY = 0.5  # Seconds.


def angle_wraps(source: Source, steps: Steps) -> Iterator[Finding]:
    """Finds angles that jump by a full turn between two steps.

    The codec handles poses, and steps in Euler angles. In any other field, the policy would learn the jump.
    """
    earlier, later = steps.pairs()
    for part in get_args(Part):
        for field, mapping in findings.declared(source, part):
            if field.kind not in ("joints", "vector") and (field.kind, field.rotation) != ("delta_pose", "rotvec"):
                continue
            values = getattr(steps, f"of_{part}")(field)
            ranges = {}
            for column in range(3 if field.rotation else 0, field.size):
                if len(np.unique(values[:, column])) <= _LEVELS:
                    continue
                jumps = np.abs(values[later, column] - values[earlier, column])
                for turn in _TURNS[:1] if field.units == "rad" else _TURNS:
                    wraps = (np.abs(jumps / turn - 1) < 0.1).sum()
                    # Steps of any other large size mean that it is simply not an angle.
                    if wraps > 4 * ((jumps > turn / 4).sum() - wraps) and np.ptp(values[:, column]) < 2.2 * turn:
                        ranges[column] = _quiet_turn(values[:, column], turn)
            if ranges:
                yield Finding(
                    "angle_wrap",
                    f"{part}.{field.name}: a full turn is jumped between two steps, in {some(list(ranges), 'value')}.",
                    "Move the seam to where the angle does not go. The robot must use the same range.",
                    findings.change_mapping(source, part, field.name, wrap=mapping.wrap | ranges),
                )


def absolute_as_delta(source: Source, steps: Steps) -> Iterator[Finding]:
    """Finds actions that are declared as changes but look absolute, or move implausibly fast."""
    earlier, later = steps.pairs()
    for field in source.embodiment.action:
        if field.holds_by != "zero" or not len(earlier):
            continue
        values = steps.of_action(field)[:, : 3 if field.rotation else None]
        like = [
            each.name
            for each in source.embodiment.state
            if (
                each.kind == "pose" if field.rotation else each.kind in ("joints", "vector") and each.size == field.size
            )
            and _follows(values, steps.of_state(each)[:, : values.shape[1]])
            and (field.kind != "velocity" or each.kind == "joints")  # A plain vector may be a measured velocity.
        ]
        size = np.median(np.abs(values), axis=0)
        change = np.median(np.abs(values[later] - values[earlier]), axis=0)
        one_way = ((np.abs(np.sign(values).mean(axis=0)) > 0.98) & (change < 0.1 * size)).any()
        speed = np.linalg.norm(size) * source.embodiment.rate_hz if field.units == "m" else 0
        if like or (field.kind == "delta_pose" and one_way):
            evidence = f"it follows state.{like[0]} itself" if like else "its values stay far from zero"
            kind = {"delta_pose": "pose", "velocity": "joints"}.get(field.kind, field.kind)
            anchor = {"relative_to": like[0]} if like and field.rotation else {}
            yield Finding(
                "absolute_as_delta",
                f"action.{field.name} is declared as a change, but {evidence}.",
                "Declare it as absolute.",
                findings.change_action_field(source, field, kind=kind, hold=None, **anchor),
            )
        elif field.kind == "delta_pose" and speed > _FASTEST:
            yield Finding(
                "too_fast",
                f"action.{field.name} usually moves at {speed:.3g} m/s, if its steps are in metres.",
                "If they are poses, change 'kind'. If they are a controller's own units, give a 'scale', or say so:",
                findings.change_action_field(source, field, units="controller"),
            )


def far_from_state(source: Source, steps: Steps) -> Iterator[Finding]:
    """Finds pose targets that are usually far from the measured pose, such as those in millimetres."""
    for field, mapping in findings.declared(source, "action"):
        state = counterpart(source.embodiment, field)
        if field.kind != "pose" or not state or (field.units, state.units) != ("m", "m"):
            continue
        target = steps.of_action(field)[:, :3]
        actual = steps.of_state(state)[:, :3]
        if (distance := np.median(np.linalg.norm(target - actual, axis=1))) < _FAR_METRES:
            continue
        if np.median(np.linalg.norm(target / 1000 - actual, axis=1)) < _FAR_METRES:
            count = mapping.size_for(field)
            scale = np.broadcast_to(mapping.scale, count) * np.where(np.arange(count) < 3, 0.001, 1)
            advice = "It is in millimetres. Scale it."
            fix = findings.change_mapping(source, "action", field.name, scale=scale.tolist())
        else:
            advice = "If it is a step, declare it so. Otherwise check both fields' slices and frames."
            fix = findings.change_action_field(source, field, kind="delta_pose", relative_to=None, hold=None)
        yield Finding(
            "far_from_state", f"action.{field.name} is usually {distance:.3g} m from state.{state.name}.", advice, fix
        )


def inverted_grippers(source: Source, steps: Steps) -> Iterator[Finding]:
    """Finds gripper commands that oppose the measured gripper. A gripper lags, so the best-fitting delay decides."""
    delays = range(1 + max(1, round(_GRIPPER_DELAY * source.rate_hz)))
    for field, mapping in findings.declared(source, "action"):
        if field.kind != "gripper" or not (state := counterpart(source.embodiment, field)):
            continue
        commanded, measured = (
            values.mean(axis=1) / each.stroke
            for each, values in ((field, steps.of_action(field)), (state, steps.of_state(state)))
        )
        if min(np.ptp(commanded), np.ptp(measured)) < 0.1:
            continue
        agreement = max((_correlation(commanded[a], measured[b]) for a, b in map(steps.pairs, delays)), key=abs)
        if agreement < -0.3:
            ends = field if mapping.open is None else mapping
            yield Finding(
                "inverted_gripper",
                f"action.{field.name} opens when state.{state.name} closes (correlation {agreement:.2f}).",
                "See in the images which is right, and swap the ends of the other. For the action:",
                findings.change_mapping(source, "action", field.name, open=ends.closed, closed=ends.open),
            )


def future_inputs(source: Source, steps: Steps) -> Iterator[Finding]:
    """Finds a state that was read after its step's action: the action explains how it came about, not what follows."""
    before, after = steps.pairs(2)
    now = before + 1
    if len(now) < _LEAST_FOR_A_FIT * (steps.action.shape[1] + 1):
        return
    for field, mapping in findings.declared(source, "state"):
        state = steps.of_state(field)[:, : 3 if field.rotation else None].astype(float)
        if field.kind not in ("pose", "joints", "vector"):
            continue
        # A value that the action repeats exactly was the action's origin, and not its effect.
        state = state[
            :, (_unexplained(state, steps.action) > _ROUNDING) & (np.var(state[now] - state[before], 0) > 1e-12)
        ]
        if not state.size:
            continue
        came = np.median(_unexplained(state[now] - state[before], steps.action[now], state[before]))
        follows = np.median(_unexplained(state[after] - state[now], steps.action[now], state[now]))
        if came < _WELL_EXPLAINED and 3 * came < follows:
            yield Finding(
                "future_input",
                f"state.{field.name} already shows the effect of its own step's action.",
                "A robot cannot have that reading yet. Take the step before's, or map one read before the action:",
                findings.change_mapping(source, "state", field.name, shift=mapping.shift - 1),
            )


def _unexplained(
    values: Float[np.ndarray, "frames n"], *causes: Float[np.ndarray, "frames _"]
) -> Float[np.ndarray, " n"]:
    """Returns the share of each column's variance that a linear fit to the causes leaves."""
    inputs = np.column_stack([*causes, np.ones(len(values))]).astype(float)
    left = values - inputs @ np.linalg.lstsq(inputs, values)[0]
    return np.maximum(_ROUNDING, left.var(axis=0) / np.maximum(values.var(axis=0), 1e-30))


def _quiet_turn(angles: Float[np.ndarray, " frames"], turn: float) -> tuple[float, float]:
    """Returns one turn, with its ends in the widest gap between the angles, and as near to zero as that allows."""
    around = np.sort(angles.astype(float) % turn)
    gaps = np.diff(around, append=around[0] + turn)
    low = (around[gaps.argmax()] + gaps.max() / 2) % turn - turn
    return round(float(low), 5), round(float(low + turn), 5)


def _follows(action: Float[np.ndarray, "frames n"], state: Float[np.ndarray, "frames n"]) -> bool:
    """Tells whether an action nearly equals a state, relative to the state's spread. A delta is nowhere near it."""
    return bool(np.square(action - state).mean() < 0.25 * state.var(axis=0).mean())


def _correlation(a: Float[np.ndarray, " n"], b: Float[np.ndarray, " n"]) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if len(a) > 1 and np.ptp(a) and np.ptp(b) else 0.0
