"""Steps, as changes to the coming actions. They are planned whole, since a robot cannot stop on one leg."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from lbm_jax.client.robot import Part
from lbm_jax.sim.curves import STRIDE, eased, swing
from lbm_jax.sim.footwork import FEET
from lbm_jax.teleop.inputs import Side
from lbm_jax.teleop.limbs import Action, at_most

_WIDEST, _SHORTEST = 0.22, 0.02  # Metres. The widest is beyond the resting stance.
_LEAN, _SWING, _STANCE = 0.5, 0.6, 0.3  # Seconds.
_LIFTED = 0.03


class Gait:
    def __init__(self, poses: Mapping[str, Part], rest: Action, rate_hz: float) -> None:
        self._at = {name: slice(part.columns.start, part.columns.start + 3) for name, part in poses.items()}
        self._rest, self._rate_hz = rest, rate_hz
        self.planned: Float[np.ndarray, "steps action"] = np.zeros((0, len(rest)))

    def step(self, wanted: Mapping[Side, tuple[float, float]], action: Action) -> None:
        """Of two feet, the one that gets further goes. The torso and the hands go half as far."""
        if len(self.planned) or not wanted or not self._at.keys() >= set(FEET):
            return
        strides = {f"{side}_foot": self._allowed(f"{side}_foot", stick, action) for side, stick in wanted.items()}
        foot = max(strides, key=lambda name: round(float(np.linalg.norm(strides[name])), 3))
        if np.linalg.norm(stride := np.append(strides[foot], 0)) < _SHORTEST:
            return
        seconds = self._seconds(_LEAN + _SWING + _STANCE) - _LEAN
        path = np.zeros((len(seconds), len(action)))
        for name in self._at.keys() - FEET:
            path[:, self._at[name]] = stride / 2 * np.clip(seconds / (_SWING + _STANCE), 0, 1)
        path[:, self._at[foot]] = swing(stride, np.clip(seconds / _SWING, 0, 1))
        self.planned = np.diff(path, axis=0)

    def put_down(self, action: Action) -> None:
        """A foot that a policy left in the air."""
        for at in (self._at[name] for name in FEET if name in self._at):
            if (height := action[at][2] - self._rest[at][2]) > _LIFTED:
                seconds = self._seconds(2 * _STANCE)
                path = np.zeros((len(seconds), len(action)))
                path[:, at] = eased(seconds / _STANCE) * [0, 0, -height]
                self.planned = np.diff(path, axis=0)

    def advance(self) -> Action:
        change, self.planned = self.planned[:1].sum(axis=0), self.planned[1:]
        return change

    def _allowed(self, foot: str, stick: tuple[float, float], action: Action) -> Float[np.ndarray, " 2"]:
        """The feet neither cross, nor spread by more than a stride."""
        other = FEET[1 - FEET.index(foot)]
        moved = action - self._rest
        spread = (moved[self._at[foot]] - moved[self._at[other]])[:2]
        outward = sorted((0, _WIDEST if foot == "left_foot" else -_WIDEST))
        low, high = np.array([[-STRIDE, STRIDE], outward]).T - spread
        return np.clip(STRIDE * at_most(np.array(stick), 1), np.minimum(low, 0), np.maximum(high, 0))

    def _seconds(self, total: float) -> Float[np.ndarray, "steps 1"]:
        return np.linspace(0, total, max(1, round(total * self._rate_hz)) + 1)[:, None]
