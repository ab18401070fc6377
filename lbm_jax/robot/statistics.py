"""Normalisation: per column, and for actions also per step of the chunk."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from lbm_jax.robot.embodiment import Embodiment, Field

PERCENTILES = (2, 98)

# The smallest half-range, by unit. Without it, the sensor noise of a limb at rest would be scaled up into a signal.
_RESOLUTION = {"m": 0.02, "mm": 20.0, "rad": 0.05, "deg": 3.0}
_ROTATION_RESOLUTION = 0.05
_WRENCH_RESOLUTION = 1.0
_UNITLESS_RESOLUTION = 1e-4
# A column whose percentiles span less than this share of its extremes is at rest nearly always.
_SPARSE_SHARE = 0.004


@dataclasses.dataclass(frozen=True)
class Scaling:
    """`centre - half_range` maps to -1, and `centre + half_range` to 1."""

    centre: Float[np.ndarray, "*steps columns"]
    half_range: Float[np.ndarray, "*steps columns"]

    def holding(self, values: Float[np.ndarray, "frames *steps columns"], clip: float) -> "Scaling":
        """Widened where it must be, so that no value maps beyond `clip`."""
        reach = np.abs(values - self.centre).max(axis=0) / clip
        return Scaling(self.centre, np.maximum(self.half_range, reach).astype(np.float32))


@dataclasses.dataclass(frozen=True)
class Statistics:
    state: Scaling
    action: Scaling

    def to_arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        parts = dataclasses.asdict(self)
        return {f"{prefix}{part}/{name}": array for part in parts for name, array in parts[part].items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Self:
        state, action = (
            Scaling(arrays[f"{prefix}{part}/centre"], arrays[f"{prefix}{part}/half_range"])
            for part in ("state", "action")
        )
        return cls(state, action)


def fit_statistics(
    embodiment: Embodiment,
    state: Float[np.ndarray, "frames state"],
    actions: Float[np.ndarray, "frames time action"],
    recorded: Bool[np.ndarray, "frames time"],
) -> Statistics:
    """Takes represented values. Steps past an episode's end count only where no episode is long enough."""
    resolution = _resolution(embodiment.action)
    steps = [
        _fit(actions[recorded[:, step], step] if recorded[:, step].any() else actions[:, step], resolution)
        for step in range(actions.shape[1])
    ]
    action = Scaling(np.stack([step.centre for step in steps]), np.stack([step.half_range for step in steps]))
    return Statistics(_fit(state, _resolution(embodiment.state)), action)


def _fit(values: Float[np.ndarray, "frames columns"], resolution: Float[np.ndarray, " columns"]) -> Scaling:
    least, low, high, most = np.percentile(np.sort(values.T), [0, *PERCENTILES, 100], axis=1)
    centre, half_range = (low + high) / 2, (high - low) / 2
    resolution = np.maximum(resolution, _UNITLESS_RESOLUTION * np.abs(centre))
    # Clipping would erase the moves of a column that rarely moves, so its range is widened to hold them all.
    at_rest = (half_range < resolution) | (high - low < _SPARSE_SHARE * (most - least))
    widened = np.maximum(np.maximum(most - centre, centre - least), resolution)
    return Scaling(centre.astype(np.float32), np.where(at_rest, widened, half_range).astype(np.float32))


def _resolution(fields: Sequence[Field]) -> Float[np.ndarray, " columns"]:
    columns: list[float] = []
    for field in fields:
        of_units = _RESOLUTION.get(field.units or "", _UNITLESS_RESOLUTION)
        if field.kind == "pose":
            columns += [of_units] * 3 + [_ROTATION_RESOLUTION] * 6
        elif field.kind == "gripper":
            columns += [0.05 * abs(field.stroke)] * field.size
        else:
            of_kind = {"joints": of_units, "wrench": _WRENCH_RESOLUTION}
            columns += [of_kind.get(field.kind, _UNITLESS_RESOLUTION)] * field.size
    return np.array(columns)
