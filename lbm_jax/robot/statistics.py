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
# No recorded value lies further from the centre than this, in half-ranges. The tail maps that to about 5.
_FURTHEST = 32.0
_MARGIN = 1.25  # The bounds allow for a move that goes somewhat further than any recorded one.


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Maps `centre - half_range` to -1 and `centre + half_range` to 1, linearly up to a knee.

    Beyond the knee the map is logarithmic, so that a rare large move survives and does not dominate the loss. It does
    not depend on the bounds, so a fine-tune can extend them and leave the meaning of the weights as it is.
    """

    centre: Float[np.ndarray, "*steps columns"]
    half_range: Float[np.ndarray, "*steps columns"]
    # Values are clipped here, in half-ranges from the centre. Without bounds they are clipped at the knee.
    bounds: Float[np.ndarray, "2 columns"] | None = None

    def normalise(
        self, values: Float[np.ndarray, "*batch columns"], knee: float
    ) -> Float[np.ndarray, "*batch columns"]:
        """Scales values and clips them to the bounds, compressing what lies beyond `knee` logarithmically."""
        scaled = np.clip((values - self.centre) / self.half_range, *self._limits(knee))
        return _with_tail(scaled, knee, np.log1p)

    def restore(self, values: Float[np.ndarray, "*batch columns"], knee: float) -> Float[np.ndarray, "*batch columns"]:
        """Inverts `normalise`. What lies beyond the bounds comes back at them."""
        clipped = np.clip(values, *_with_tail(self._limits(knee), knee, np.log1p))
        return _with_tail(clipped, knee, np.expm1) * self.half_range + self.centre

    def first_steps(self, count: int) -> "Scaling":
        """Returns the scaling of an action chunk's first `count` steps."""
        return Scaling(self.centre[:count], self.half_range[:count], self.bounds)

    def holding(self, extremes: Float[np.ndarray, "2 *steps columns"]) -> "Scaling":
        """Returns a scaling whose bounds also hold these lowest and highest values."""
        offsets = extremes - self.centre
        half_range = np.maximum(self.half_range, np.abs(offsets).max(axis=0) / _FURTHEST).astype(np.float32)
        # The steps share their bounds, so a move that was recorded at one step of a chunk passes at any other.
        reaches = [*np.vstack(list(_MARGIN * offsets / half_range)), *(() if self.bounds is None else self.bounds)]
        bounds = np.stack([np.min(reaches, axis=0), np.max(reaches, axis=0)])
        return Scaling(self.centre, half_range, bounds.astype(np.float32))

    def _limits(self, knee: float) -> Float[np.ndarray, "2 columns"]:
        lowest, highest = np.zeros((2, self.centre.shape[-1]), np.float32) if self.bounds is None else self.bounds
        return np.stack([np.minimum(lowest, -knee), np.maximum(highest, knee)])


def _with_tail(values: Float[np.ndarray, "*shape"], knee: float, tail: np.ufunc) -> Float[np.ndarray, "*shape"]:
    """Applies `tail` to the part of each value that exceeds the knee. It overwrites `values`."""
    beyond = np.abs(values) > knee
    large = values[beyond]
    values[beyond] = np.copysign(knee + tail(np.abs(large) - knee), large)
    return values


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Holds one embodiment's normalisation of states and of action chunks."""

    state: Scaling
    action: Scaling

    def to_arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Returns the arrays by names such as `state/centre`, each with `prefix` in front."""
        parts = dataclasses.asdict(self)
        return {
            f"{prefix}{part}/{name}": array
            for part, arrays in parts.items()
            for name, array in arrays.items()
            if array is not None
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Self:
        """Inverts `to_arrays`."""
        state, action = (
            Scaling(arrays[f"{start}/centre"], arrays[f"{start}/half_range"], arrays.get(f"{start}/bounds"))
            for start in (f"{prefix}state", f"{prefix}action")
        )
        return cls(state, action)


def fit_statistics(
    embodiment: Embodiment,
    state: Float[np.ndarray, "frames state"],
    actions: Float[np.ndarray, "frames time action"],
    recorded: Bool[np.ndarray, "frames time"],
) -> Statistics:
    """Fits the normalisation to states and action chunks that are already in the model's representation.

    Steps past an episode's end count only where no episode is long enough.
    """
    resolution = _resolution(embodiment.action)
    steps = [
        _fit(actions[recorded[:, step], step] if recorded[:, step].any() else actions[:, step], resolution)
        for step in range(actions.shape[1])
    ]
    action = Scaling(np.stack([step.centre for step in steps]), np.stack([step.half_range for step in steps]))
    return Statistics(_fit(state, _resolution(embodiment.state)), action)


def fit_moments(
    embodiment: Embodiment,
    state: Float[np.ndarray, "frames state"],
    actions: Float[np.ndarray, "frames time action"],
    recorded: Bool[np.ndarray, "frames time"],
) -> Statistics:
    """Does what `fit_statistics` does, with the mean and the standard deviation. All steps of a chunk share them."""

    def moments(values: Float[np.ndarray, "rows columns"], fields: Sequence[Field], *steps: int) -> Scaling:
        mean = values.mean(axis=0, dtype=np.float64)
        std = np.maximum(values.std(axis=0, dtype=np.float64), _floor(fields, mean))
        return Scaling(*(np.tile(each, (*steps, 1)).astype(np.float32) for each in (mean, std)))

    action = moments(actions[recorded], embodiment.action, actions.shape[1])
    return Statistics(moments(state, embodiment.state), action)


def borrow_moments(embodiment: Embodiment, own: Statistics, other: Statistics) -> Statistics | None:
    """Returns `other` for a robot's chunk length, or None unless it describes much the same values as `own`.

    Both are means and standard deviations. In every column, the means must be within one standard deviation of each
    other, and the standard deviations within a factor of two.
    """
    parts = []
    for part in ("state", "action"):
        ours, theirs = (getattr(each, part) for each in (own, other))
        if ours.centre.shape[-1] != theirs.centre.shape[-1]:
            return None
        mean, std = (np.resize(each, ours.centre.shape) for each in (theirs.centre, theirs.half_range))
        ratio = np.maximum(std, _floor(getattr(embodiment, part), mean)) / ours.half_range
        if (np.abs(mean - ours.centre) > ours.half_range).any() or (np.abs(np.log2(ratio)) > 1).any():
            return None
        parts.append(Scaling(mean, std))
    return Statistics(*parts)


def _floor(fields: Sequence[Field], centre: Float[np.ndarray, "*steps columns"]) -> Float[np.ndarray, "*steps columns"]:
    return np.maximum(_resolution(fields), _UNITLESS_RESOLUTION * np.abs(centre))


def _fit(values: Float[np.ndarray, "frames columns"], resolution: Float[np.ndarray, " columns"]) -> Scaling:
    least, low, high, most = np.percentile(np.sort(values.T), [0, *PERCENTILES, 100], axis=1)
    centre = (low + high) / 2
    half_range = (high - low) / 2
    resolution = np.maximum(resolution, _UNITLESS_RESOLUTION * np.abs(centre))
    # The percentiles of a column that rarely moves show only its noise, so its moves set the range.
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
