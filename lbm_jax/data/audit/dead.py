"""Values that never change. A limb that rests is no fault, so the state and the action vouch for each other."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float

from lbm_jax.data.audit import findings
from lbm_jax.data.audit.findings import Finding, some
from lbm_jax.data.audit.sample import counterpart
from lbm_jax.data.frames import Source
from lbm_jax.data.source import FieldMapping
from lbm_jax.robot.embodiment import Field
from lbm_jax.robot.layout import Part

# The range within which a part that is held still may sway.
_SWAY = {"m": 0.05, "mm": 50.0, "rad": 0.2, "deg": 10.0}
_GRIPPER_SWAY = 0.2


def dead_dimensions(
    source: Source, state_range: Float[np.ndarray, " state"], action_range: Float[np.ndarray, " action"]
) -> Iterator[Finding]:
    embodiment, driven = source.embodiment, {}
    for field, mapping in findings.declared(source, "action"):
        ranges = action_range[embodiment.action_columns[field.name]]
        constant = _constant(field, ranges)
        if state := counterpart(embodiment, field):
            constant &= _moves(state, state_range[embodiment.state_columns[state.name]], field.size)
            driven[state.name] = _moves(field, ranges, state.size)
        elif field.kind == "pose":
            constant[3:] = False  # Nothing shows that the orientation was meant to change.
        yield from _report(source, "action", field, mapping, constant)
    for field, mapping in findings.declared(source, "state"):
        constant = _constant(field, state_range[embodiment.state_columns[field.name]])
        # One joint of many may well carry no load. A whole field that stands still is a dead sensor.
        constant &= driven.get(field.name, field.kind == "vector" or constant.all())
        yield from _report(source, "state", field, mapping, constant)


def _constant(field: Field, ranges: Float[np.ndarray, " size"]) -> Bool[np.ndarray, " size"]:
    constant = ranges == 0
    if field.kind in ("pose", "gripper"):  # A turn about one axis, or a grasp, leaves some of the values as they are.
        together = slice(3 if field.rotation else 0, None)
        constant[together] = constant[together].all()
    return constant


def _moves(field: Field, ranges: Float[np.ndarray, " size"], size: int) -> Bool[np.ndarray, " other_size"]:
    """For each value of the counterpart, which has `size` of them."""
    if field.kind == "gripper":
        return np.full(size, ranges.max() > _GRIPPER_SWAY * abs(field.stroke))
    linear, angular = (0, 0) if field.kind == "delta_pose" else (_SWAY.get(field.units or "", 0), _SWAY["rad"])
    return (
        np.append(ranges[:3] > linear, [ranges[3:].max() > angular] * (size - 3)) if field.rotation else ranges > linear
    )


def _report(
    source: Source, part: Part, field: Field, mapping: FieldMapping, constant: Bool[np.ndarray, " size"]
) -> Iterator[Finding]:
    zeros = {place for place, column in enumerate(mapping.columns or ()) if column is None}
    if dead := sorted({*np.flatnonzero(constant).tolist()} - zeros - {*mapping.constant}):
        yield Finding(
            "dead_dimension",
            f"{part}.{field.name} never changes in {some(dead, 'value')} (counted from 0).",
            "If the robot does move there, correct the key or the slice on this line. If it does not, say so:",
            findings.change_mapping(source, part, field.name, constant=sorted({*mapping.constant, *dead})),
        )
