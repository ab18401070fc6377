"""Walking: footsteps read from commanded foot poses, and model-predictive control of the centre of mass over them.

It reads what a real robot's state estimator and wrist sensors give, and nothing about the scene.
"""

import dataclasses

import daqp
import mujoco
import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import uniform_filter1d

from lbm_jax.robot.geometry import wrap_angle
from lbm_jax.sim.robots.parts import DAMPING_PER_GAIN, SIDES

FEET = "right_foot", "left_foot"

_LIFTED = 0.035  # Metres. A lower command leaves the foot planted: a whole chunk may be 2 cm off.
# The widths of two moving averages.
_NOISE_STEPS = 5
_BLEND_STEPS = 7
_PAST = _NOISE_STEPS // 2 + _BLEND_STEPS // 2
_SLIP_GAIN = 0.2

_NODES = 12
_STEPS_PER_NODE = 3
PREVIEW_STEPS = _NODES * _STEPS_PER_NODE

_GRAVITY = 9.81
_HALF_SOLE = np.array([0.08, 0.05])  # Metres, less a margin.
_SHIFT_STEPS = 5  # The steps over which the weight shifts from both feet to one.
# Costs, relative to that of pressing off a sole's centre.
_SHARE_COST = 0.02
_CAPTURE_COST = 1e5
# Shares of an error that a step takes up. The servos are stiff, so a plan that gave way wholly would leave them idle.
_POSITION_GAIN = 0.1
_VELOCITY_GAIN = 0.1
_SAG_GAIN = 0.01
_LOAD_GAIN = 0.05
# Errors that are left to the servos, so that a quiet stance stays still.
_SLACK = 0.005
_SLACK_SPEED = 0.02


@dataclasses.dataclass(frozen=True)
class Footsteps:
    """Holds the feet's current target poses, and where each will stand or swing over the preview."""

    poses: Float[np.ndarray, "feet 9"]  # For now.
    heading: float
    places: Float[np.ndarray, "steps feet 2"]  # From now on.
    swinging: Bool[np.ndarray, "steps feet"]


class Footwork:
    """Turns commanded foot poses into footsteps. The floor is level, so the soles are kept level too."""

    def __init__(self, feet: Float[np.ndarray, "feet 9"]) -> None:
        self._past = np.tile(feet, (_PAST, 1, 1))
        self._prints = _footprints(feet)
        self._floor = feet[:, 2].min()

    def advance(self, commanded: Float[np.ndarray, "steps feet 9"], measured: Float[np.ndarray, "feet 9"]) -> Footsteps:
        """Smooths the commanded poses, decides which foot swings, and returns this step's footsteps."""
        path = np.concatenate([self._past, commanded])
        self._past = path[1 : _PAST + 1]
        path = uniform_filter1d(path, _NOISE_STEPS, axis=0, mode="nearest")
        heights = path[..., 2]
        lifted = (heights > _LIFTED) & (heights > heights[:, ::-1])  # It cannot jump.
        lift = uniform_filter1d(lifted.astype(float), _BLEND_STEPS, axis=0, mode="nearest")[_PAST:]
        swinging = lift > 1e-6
        path = path[_PAST:]
        # In a walk, a planted foot is left where it really stands, or the legs would strain against each other.
        error = _footprints(np.where(swinging[0, :, None], path[0], measured)) - self._prints
        error[:, 2] = wrap_angle(error[:, 2])
        self._prints += np.where(swinging[0], lift[0], _SLIP_GAIN * swinging.any())[:, None] * error
        x, y, yaw = self._prints.T
        cos = np.cos(yaw)
        sin = np.sin(yaw)
        zero = np.zeros(2)
        poses = np.stack(
            [x, y, self._floor + lift[0] * np.maximum(path[0, :, 2], 0), cos, -sin, zero, sin, cos, zero], axis=1
        )
        places = np.where(np.logical_or.accumulate(swinging)[..., None], path[..., :2], self._prints[:, :2])
        return Footsteps(poses, float(np.arctan2(sin.sum(), cos.sum())), places, swinging)


def _footprints(feet: Float[np.ndarray, "feet 9"]) -> Float[np.ndarray, "feet 3"]:
    """Returns each foot's x, y and yaw."""
    return np.column_stack([feet[:, :2], np.arctan2(feet[:, 6], feet[:, 3])])


class Balance:
    """Keeps a humanoid balanced by planning its centre of mass as a linear inverted pendulum."""

    def __init__(self, model: mujoco.MjModel, centre: Float[np.ndarray, " 2"], seconds: float) -> None:
        """Starts at rest over `centre`. `model` is the robot's, and `seconds` the duration of a step."""
        self._pelvis = model.jnt_bodyid[0]
        self._seconds = seconds
        self._weight = _GRAVITY * model.body_subtreemass[self._pelvis]
        self._hand_weight = _GRAVITY * model.body("right_palm").subtreemass[0]
        self._position, self._velocity, self._sag, self._load = centre.copy(), *np.zeros((3, 2))
        self._measured: Float[np.ndarray, " 2"] | None = None

    def advance(self, footsteps: Footsteps, data: mujoco.MjData) -> Float[np.ndarray, " 2"]:
        """Returns where to command the robot's own centre of mass, one step from now."""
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
        lean = self._position - pressure
        cosh = np.cosh(rate * self._seconds)
        sinh = np.sinh(rate * self._seconds)
        self._position = pressure + lean * cosh + self._velocity / rate * sinh
        self._velocity = lean * rate * sinh + self._velocity * cosh
        return self._position + DAMPING_PER_GAIN * self._velocity - self._sag - self._load  # A damped servo lags.

    def _load_offset(self, data: mujoco.MjData, centre: Float[np.ndarray, " 3"]) -> Float[np.ndarray, " 2"]:
        """Returns how far the weight in the hands shifts the centre of mass.

        It counts only downward forces, since a hand on a table would feed other forces back.
        """
        moment = np.zeros(2)
        weight = self._weight
        for side in SIDES:
            wrist = data.site(f"{side}_wrist_wrench")
            down = max(0, wrist.xmat[6:] @ data.sensor(f"{side}_wrist_wrench_force").data - self._hand_weight)
            moment += down * (wrist.xpos[:2] - centre[:2])
            weight += down
        return moment / weight


def _beyond(error: Float[np.ndarray, " 2"], slack: float) -> Float[np.ndarray, " 2"]:
    return error - np.clip(error, -slack, slack)


def _plan_pressure(capture: Float[np.ndarray, " 2"], footsteps: Footsteps, growth: float) -> Float[np.ndarray, " 2"]:
    """Returns the first of a sequence of centres of pressure that stay on the soles and bring the robot to rest.

    Each is a share of the way from the right foot to the left, plus an offset within a sole, so that plain bounds
    describe the support polygon. The pendulum stays up only if their discounted mean is its `capture` point.
    """
    cos = np.cos(footsteps.heading)
    sin = np.sin(footsteps.heading)
    turn = np.array([[cos, -sin], [sin, cos]])

    def by_node(values: np.ndarray) -> np.ndarray:
        return values.reshape(_NODES, _STEPS_PER_NODE, *values.shape[1:]).mean(axis=1)

    (right, left) = by_node(footsteps.places).swapaxes(0, 1)
    (right_up, left_up) = footsteps.swinging.T
    loaded = uniform_filter1d(right_up - left_up.astype(float), 2 * _SHIFT_STEPS + 1, mode="nearest")
    low = by_node(right_up & ~left_up)
    high = 1 - by_node(left_up & ~right_up)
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
