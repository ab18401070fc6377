"""A faster robot's state, as it would have been at the demonstrations' pace. The policy has seen no other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lbm_jax.client import safety
from lbm_jax.client.robot import Robot

if TYPE_CHECKING:
    from jaxtyping import Float

_STEADY_SECONDS = 0.5  # A force that lasts this long counts as a load, and not as inertia.


class Pace:
    def __init__(self, robot: Robot, speed: float) -> None:
        self._robot, self._speed = robot, speed
        self._loads: dict[str, Float[np.ndarray, " size"]] = {}

    def recorded(self, state: Any) -> Any:
        """Call it at every step. Velocities grow with the speed, and inertial forces with its square."""
        if self._speed == 1 or not isinstance(state, Mapping):
            return state
        seen = dict(state)
        for name, field in self._robot.state.items():
            if field["kind"] not in ("velocity", "wrench") or (values := safety.read(self._robot, state, name)) is None:
                continue
            if field["kind"] == "velocity":
                seen[name] = values / self._speed
            else:
                load = self._loads.setdefault(name, values.copy())
                load += (values - load) * min(1, 1 / (_STEADY_SECONDS * self._robot.rate_hz))
                seen[name] = load + (values - load) / max(self._speed, 1) ** 2  # Slowly, it would only enlarge noise.
        return seen
