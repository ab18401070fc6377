"""Model-predictive control of the centre of mass, as a linear inverted pendulum over the coming footsteps.

It reads what a real robot's state estimator and wrist sensors give, and nothing about the scene.
"""

import daqp
import mujoco
import numpy as np
from jaxtyping import Float
from scipy.ndimage import uniform_filter1d

from lbm_jax.sim.footwork import Footsteps
from lbm_jax.sim.robots.parts import DAMPING_PER_GAIN, SIDES

_NODES, _STEPS_PER_NODE = 12, 3
PREVIEW_STEPS = _NODES * _STEPS_PER_NODE

_GRAVITY = 9.81
_HALF_SOLE = np.array([0.08, 0.05])  # Metres, less a margin.
_SHIFT_STEPS = 5  # In which the weight goes from both feet to one.
_SHARE_COST, _CAPTURE_COST = 0.02, 1e5  # Relative to that of pressing off a sole's centre.
# Shares of an error that a step takes up. The servos are stiff, so a plan that gave way wholly would leave them idle.
_POSITION_GAIN, _VELOCITY_GAIN, _SAG_GAIN, _LOAD_GAIN = 0.1, 0.1, 0.01, 0.05
_SLACK, _SLACK_SPEED = 0.005, 0.02  # Errors that are left to the servos, so that a quiet stance stays still.


class Balance:
    def __init__(self, model: mujoco.MjModel, centre: Float[np.ndarray, " 2"], seconds: float) -> None:
        """`model` is the robot's, and `seconds` the time of a step."""
        self._pelvis, self._seconds = model.jnt_bodyid[0], seconds
        self._weight = _GRAVITY * model.body_subtreemass[self._pelvis]
        self._hand_weight = _GRAVITY * model.body("right_palm").subtreemass[0]
        self._position, self._velocity, self._sag, self._load = centre.copy(), *np.zeros((3, 2))
        self._measured: Float[np.ndarray, " 2"] | None = None

    def advance(self, footsteps: Footsteps, data: mujoco.MjData) -> Float[np.ndarray, " 2"]:
        """Where the robot's own centre of mass is to be commanded, one step from now."""
        centre = data.subtree_com[self._pelvis]
        self._load += _LOAD_GAIN * (_beyond(self._load_offset(data, centre), _SLACK) - self._load)
        measured = centre[:2] + self._load
        if self._measured is not None:
            error = _beyond(measured - self._position, _SLACK)
            sway = _beyond((measured - self._measured) / self._seconds - self._velocity, _SLACK_SPEED)
            self._sag += _SAG_GAIN * error
            self._position += _POSITION_GAIN * error
            self._velocity += _VELOCITY_GAIN * sway
        self._measured = measured

        rate = np.sqrt(_GRAVITY / max(centre[2], 0.3))
        pressure = _plan_pressure(self._position + self._velocity / rate, footsteps, rate * self._seconds)
        lean, cosh, sinh = self._position - pressure, np.cosh(rate * self._seconds), np.sinh(rate * self._seconds)
        self._position = pressure + lean * cosh + self._velocity / rate * sinh
        self._velocity = lean * rate * sinh + self._velocity * cosh
        return self._position + DAMPING_PER_GAIN * self._velocity - self._sag - self._load  # A damped servo lags.

    def _load_offset(self, data: mujoco.MjData, centre: Float[np.ndarray, " 3"]) -> Float[np.ndarray, " 2"]:
        """How far the weight in the hands moves it. A hand on a table would feed other forces back."""
        moment, weight = np.zeros(2), self._weight
        for side in SIDES:
            wrist = data.site(f"{side}_wrist_wrench")
            down = max(0, wrist.xmat[6:] @ data.sensor(f"{side}_wrist_wrench_force").data - self._hand_weight)
            moment += down * (wrist.xpos[:2] - centre[:2])
            weight += down
        return moment / weight


def _beyond(error: Float[np.ndarray, " 2"], slack: float) -> Float[np.ndarray, " 2"]:
    return error - np.clip(error, -slack, slack)


def _plan_pressure(capture: Float[np.ndarray, " 2"], footsteps: Footsteps, growth: float) -> Float[np.ndarray, " 2"]:
    """The first of a sequence of centres of pressure that stay on the soles and bring the robot to rest.

    Each is a share of the way from the right foot to the left, plus an offset within a sole, so that plain bounds
    describe the support polygon. The pendulum stays up only if their discounted mean is its `capture` point.
    """
    cos, sin = np.cos(footsteps.heading), np.sin(footsteps.heading)
    turn = np.array([[cos, -sin], [sin, cos]])

    def by_node(values: np.ndarray) -> np.ndarray:
        return values.reshape(_NODES, _STEPS_PER_NODE, *values.shape[1:]).mean(axis=1)

    (right, left), (right_up, left_up) = by_node(footsteps.places).swapaxes(0, 1), footsteps.swinging.T
    loaded = uniform_filter1d(right_up - left_up.astype(float), 2 * _SHIFT_STEPS + 1, mode="nearest")
    low, high = by_node(right_up & ~left_up), 1 - by_node(left_up & ~right_up)
    wanted = np.clip(by_node(0.5 + loaded), low, high)
    usual = right + wanted[:, None] * (left - right)

    fading = np.exp(-growth * _STEPS_PER_NODE * np.arange(_NODES + 1))
    discounts = -np.diff(fading)
    missing = capture - discounts @ usual - fading[-1] * usual[-1]
    effect = np.hstack([discounts * (left - right).T, np.kron(discounts, turn)])
    costs = np.diag(np.repeat([_SHARE_COST, 1], [_NODES, 2 * _NODES])) + _CAPTURE_COST * effect.T @ effect
    sole = np.tile(_HALF_SOLE, _NODES)
    bounds = np.concatenate([high - wanted, sole]), np.concatenate([low - wanted, -sole])
    change, *_ = daqp.solve(costs, -_CAPTURE_COST * missing @ effect, np.zeros((0, len(costs))), *bounds)
    return usual[0] + change[0] * (left[0] - right[0]) + turn @ change[_NODES : _NODES + 2]
