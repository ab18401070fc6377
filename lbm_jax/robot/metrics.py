"""How far apart two sets of action chunks are, field by field, in units that a person can judge."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from lbm_jax.robot import geometry, representation
from lbm_jax.robot.embodiment import Embodiment, Field

_SHOWN_AS = {"m": ("mm", 1000.0), "rad": ("deg", 180 / np.pi)}
_CONSTANT = 1e-4  # A smaller spread is float32 rounding, in mm and degrees too.


class Quantity(NamedTuple):
    """Names what is measured: an action field, or the position or rotation of one."""

    name: str
    units: str  # Empty where the embodiment names none.


def quantities(field: Field) -> list[Quantity]:
    """Lists what is measured of a field."""
    units = _SHOWN_AS[field.units][0] if field.units in _SHOWN_AS else field.units or ""
    if not field.rotation:
        return [Quantity(field.name, units)]
    return [Quantity(f"{field.name}/position", units), Quantity(f"{field.name}/rotation", "deg")]


def distances(
    embodiment: Embodiment, first: Float[np.ndarray, "*#batch action"], second: Float[np.ndarray, "*#batch action"]
) -> dict[Quantity, Float[np.ndarray, " *batch"]]:
    """Measures a position's distance, the angle between rotations, and else the values' mean absolute difference."""
    found: dict[Quantity, np.ndarray] = {}
    for field, columns in zip(embodiment.action, embodiment.action_columns.values(), strict=True):
        one, other = (each[..., columns].astype(np.float64) for each in (first, second))
        factor = _SHOWN_AS[field.units][1] if field.units in _SHOWN_AS else 1.0
        if field.rotation:
            lengths = np.linalg.norm(one[..., :3] - other[..., :3], axis=-1)
            angles = geometry.angle_between(one[..., 3:], other[..., 3:], field.rotation)
            values = [factor * lengths, np.degrees(angles)]
        else:
            values = [factor * np.abs(one - other).mean(axis=-1)]
        found.update(zip(quantities(field), values, strict=True))
    return found


def mean_distances(
    embodiment: Embodiment,
    first: Float[np.ndarray, "batch steps action"],
    second: Float[np.ndarray, "batch #steps action"],
    counted: Bool[np.ndarray, "batch steps"],
) -> dict[Quantity, float]:
    """Averages `distances` over the counted steps."""
    pairs = (np.broadcast_to(each, first.shape)[counted] for each in (first, second))
    return {quantity: float(each.mean()) for quantity, each in distances(embodiment, *pairs).items()}


def median_chunks(
    embodiment: Embodiment,
    chunks: Float[np.ndarray, "draws batch steps action"],
    state: Float[np.ndarray, "batch state"],
) -> Float[np.ndarray, "batch steps action"]:
    """Takes each value's median in the model's representation, where a pose's rotation has no seam."""
    states = np.tile(state, (len(chunks), 1))
    values = representation.represent_actions(embodiment, chunks.reshape(len(states), *chunks.shape[2:]), states)
    median = np.median(values.reshape(*chunks.shape[:3], -1), axis=0)
    return representation.restore_actions(embodiment, median, state)


def overall_weights(embodiment: Embodiment, actions: Float[np.ndarray, "frames action"]) -> dict[Quantity, float]:
    """Returns weights for a sum of errors that has no units, and is 1 for always giving the median of `actions`.

    Every action value counts alike. Fields of one kind and unit share a scale, so that the noise of an arm that stands
    still is not magnified. A kind that never changes has no weight.
    """
    # Relative to a state, the median would be another action for each frame.
    fields = tuple(field.model_copy(update={"relative_to": None}) for field in embodiment.action)
    no_state = np.zeros((1, embodiment.state_size))
    centre = median_chunks(embodiment.model_copy(update={"action": fields}), actions[:, None, None], no_state)
    spreads = distances(embodiment, actions, centre[0])
    groups: dict[tuple[str, str], dict[Quantity, int]] = {}
    for field in embodiment.action:
        for quantity in quantities(field):
            groups.setdefault((field.kind, quantity.units), {})[quantity] = 3 if field.rotation else field.size
    weights = dict.fromkeys(spreads, 0.0)
    for sizes in groups.values():
        spread = np.average([spreads[quantity].mean() for quantity in sizes], weights=list(sizes.values()))
        if spread > _CONSTANT:
            weights |= {quantity: size / spread for quantity, size in sizes.items()}
    total = sum(weight * spreads[quantity].mean() for quantity, weight in weights.items())
    return {quantity: float(weight / (total or 1)) for quantity, weight in weights.items()}
