"""How far apart two sets of action chunks are, field by field, in units that a person can judge."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Embodiment, Field

_SHOWN_AS = {"m": ("mm", 1000.0), "rad": ("deg", 180 / np.pi)}


class Quantity(NamedTuple):
    """An action field, or the position or rotation of one."""

    name: str
    units: str  # Empty where the embodiment names none.


def mean_distances(
    embodiment: Embodiment,
    first: Float[np.ndarray, "batch steps action"],
    second: Float[np.ndarray, "batch #steps action"],
    counted: Bool[np.ndarray, "batch steps"],
) -> dict[Quantity, float]:
    """The length of a position's difference, the angle between rotations, and else the values' mean difference."""
    first, second = (np.broadcast_to(each, first.shape)[counted].astype(np.float64) for each in (first, second))
    return {
        quantity: float(distances.mean())
        for field, columns in zip(embodiment.action, embodiment.action_columns.values(), strict=True)
        for quantity, distances in _distances(field, first[:, columns], second[:, columns])
    }


def _distances(
    field: Field, first: Float[np.ndarray, "rows size"], second: Float[np.ndarray, "rows size"]
) -> Iterator[tuple[Quantity, Float[np.ndarray, " rows"]]]:
    units, factor = _SHOWN_AS.get(field.units or "", (field.units or "", 1.0))
    if not field.rotation:
        yield Quantity(field.name, units), factor * np.abs(first - second).mean(axis=1)
        return
    yield Quantity(f"{field.name}/position", units), factor * np.linalg.norm(first[:, :3] - second[:, :3], axis=1)
    angles = geometry.angle_between(first[:, 3:], second[:, 3:], field.rotation)
    yield Quantity(f"{field.name}/rotation", "deg"), np.degrees(angles)
