"""Between a robot's own conventions and the quantities that the model predicts, before any scaling."""

import numpy as np
from jaxtyping import Bool, Float

from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Embodiment, Field
from lbm_jax.robot.envelope import Envelope, motions_of, rests_of


def represent_state(
    embodiment: Embodiment, state: Float[np.ndarray, "*batch state"]
) -> Float[np.ndarray, "*batch encoded"]:
    """Converts a state to the model's representation, in which a pose is xyz and two rotation matrix rows."""
    columns = embodiment.state_columns
    parts = [_represent(field, state[..., columns[field.name]]) for field in embodiment.state]
    return np.concatenate(parts, axis=-1) if parts else state


def represent_actions(
    embodiment: Embodiment, actions: Float[np.ndarray, "batch time action"], state: Float[np.ndarray, "batch state"]
) -> Float[np.ndarray, "batch time encoded"]:
    """Converts action chunks to the model's representation, with `relative_to` fields made relative to `state`."""
    parts = []
    columns = embodiment.action_columns
    for field in embodiment.action:
        values = _represent(field, actions[..., columns[field.name]])
        if field.relative_to:
            reference = _reference(embodiment, field.relative_to, state)
            values = geometry.relative_poses(values, reference) if field.rotation else values - reference[:, None]
        parts.append(values)
    return np.concatenate(parts, axis=-1)


def restore_actions(
    embodiment: Embodiment, encoded: Float[np.ndarray, "batch time encoded"], state: Float[np.ndarray, "batch state"]
) -> Float[np.ndarray, "batch time action"]:
    """Inverts `represent_actions`. Poses come back with exact rotations."""
    parts = []
    start = 0
    for field in embodiment.action:
        values = encoded[..., start : start + field.encoded_size]
        start += field.encoded_size
        if field.relative_to:
            reference = _reference(embodiment, field.relative_to, state)
            values = geometry.absolute_poses(values, reference) if field.rotation else values + reference[:, None]
        if field.kind == "pose" and field.rotation:
            values = geometry.from_rows(values, field.rotation)
        parts.append(values)
    return np.concatenate(parts, axis=-1)


def hold_after_end(
    embodiment: Embodiment,
    actions: Float[np.ndarray, "batch time action"],
    recorded: Bool[np.ndarray, "batch time"],
    last_state: Float[np.ndarray, "batch state"],
    envelope: Envelope | None = None,
) -> Float[np.ndarray, "batch time action"]:
    """Replaces the steps past an episode's end by holding still. Each row starts with a recorded step."""
    hold = hold_still(embodiment, actions[np.arange(len(actions)), recorded.sum(axis=1) - 1], last_state, envelope)
    return np.where(recorded[..., None], actions, hold[:, None])


def hold_still(
    embodiment: Embodiment,
    last_action: Float[np.ndarray, "batch action"],
    state: Float[np.ndarray, "batch state"],
    envelope: Envelope | None = None,
) -> Float[np.ndarray, "batch action"]:
    """Returns the action that moves nothing. `envelope` says how the columns move where the embodiment does not."""
    hold = last_action.copy()
    for field in embodiment.action:
        columns = embodiment.action_columns[field.name]
        moves = envelope.action[field.name] if envelope else None
        if field.holds_by not in ("zero", "last"):
            kept = [each == "switch" and field.kind != "gripper" for each in motions_of(field, moves)]
            hold[:, columns] = np.where(kept, hold[:, columns], state[:, embodiment.state_columns[field.holds_by]])
        rests = rests_of(field, moves)
        hold[:, columns] = np.where(np.isnan(rests), hold[:, columns], rests)
    return hold


def interpolate_actions(
    embodiment: Embodiment,
    before: Float[np.ndarray, "batch time action"],
    after: Float[np.ndarray, "batch time action"],
    fraction: Float[np.ndarray, " time"],
) -> Float[np.ndarray, "batch time action"]:
    """Interpolates between actions that are not steps, by `fraction` at each time.

    Rotations take the shortest way, and a switch keeps its earlier command.
    """
    share = fraction[:, None].astype(before.dtype)
    between = before + share * (after - before)
    for field in embodiment.action:
        columns = embodiment.action_columns[field.name]
        if any(jumps := [each in ("switch", "flag") for each in field.declared_motions]):
            between[..., columns] = np.where(jumps, before[..., columns], between[..., columns])
        elif field.rotation:
            ends = before[..., columns], after[..., columns]
            between[..., columns] = geometry.interpolate_poses(*ends, share, field.rotation)
    return between


def _represent(field: Field, values: Float[np.ndarray, "*batch size"]) -> Float[np.ndarray, "*batch encoded"]:
    if field.kind == "pose" and field.rotation:
        return geometry.convert_pose(values, field.rotation, "rows")
    if field.rotation and field.rotation.startswith("euler"):  # A difference across the seam is small, not 2 pi.
        return np.concatenate([values[..., :3], geometry.wrap_angle(values[..., 3:])], axis=-1)
    return values


def _reference(
    embodiment: Embodiment, name: str, state: Float[np.ndarray, "batch state"]
) -> Float[np.ndarray, "batch encoded"]:
    field = next(field for field in embodiment.state if field.name == name)
    return _represent(field, state[:, embodiment.state_columns[name]])
