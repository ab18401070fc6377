"""How a hand, a gripper and the head follow the operator. Each writes its own columns of the next action."""

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from lbm_jax.client.robot import Part
from lbm_jax.robot import geometry
from lbm_jax.teleop.inputs import HandInput, Motion

Action = Float[np.ndarray, " action"]

_CATCH_UP = 0.6  # Of what is owed, in a step. The page's frames and the robot's steps do not line up.
_HAND_SPEED, _HAND_TURN = 1.0, 4.0  # A second.
_OWED_METRES, _OWED_RADIANS = 0.15, 1.0
_LEASH = 0.05  # Metres between a hand's command and the hand, which bounds how hard it presses.
_GRIP_SECONDS = 0.3
# The neck's yaw, the torso's height and its bow.
_HEAD_LOW, _HEAD_HIGH, _HEAD_SPEED = np.array([-1.5, -0.42, 0]), np.array([1.5, 0, 0.6]), np.array([3, 0.4, 0.6])
_BOW_PER_METRE = 2.0


class Hand:
    def __init__(self, part: Part, rate_hz: float) -> None:
        self._columns, self._convention, self._rate_hz = part.columns, part.rotation or "rows", rate_hz
        self.forget()

    def forget(self) -> None:
        self._move, self._turn, self._tracked = np.zeros(3), Rotation.identity(), False

    def add(self, motion: Motion) -> None:
        if self._tracked and not motion.tracked:
            self.forget()
        self._tracked = motion.tracked
        if not motion.is_still:
            self._move = at_most(self._move + motion.move, _OWED_METRES)
            turn = Rotation.from_rotvec(motion.turn) * self._turn
            self._turn = Rotation.from_rotvec(at_most(turn.as_rotvec(), _OWED_RADIANS))

    def steer(self, action: Action, measured: Float[np.ndarray, " 3"] | None) -> None:
        pose = action[self._columns]
        move = at_most(_CATCH_UP * self._move, _HAND_SPEED / self._rate_hz)
        if measured is not None:  # It never pulls the command back, which would let a loaded arm sink.
            ahead = pose[:3] - measured
            allowed = at_most(ahead + move, max(_LEASH, float(np.linalg.norm(ahead)))) - ahead
            self._move -= 0 if self._tracked else (move - allowed) / _CATCH_UP
            move = allowed
        pose[:3] += move
        if self._turn.magnitude() > 1e-6:
            turn = Rotation.from_rotvec(at_most(_CATCH_UP * self._turn.as_rotvec(), _HAND_TURN / self._rate_hz))
            pose[3:] = geometry.from_matrix(turn.as_matrix() @ self._matrix(action), self._convention)

    def settle(self, before: Action, wanted: Action, done: Action) -> None:
        """`done` is what the embodiment's limits left of `wanted`."""
        after = done if self._tracked else wanted
        self._move -= (after - before)[self._columns][:3]
        if self._turn.magnitude() > 1e-6:
            self._turn *= Rotation.from_matrix(self._matrix(before) @ self._matrix(after).T)

    def _matrix(self, action: Action) -> Float[np.ndarray, "3 3"]:
        return geometry.to_matrix(action[self._columns][3:], self._convention)


class Gripper:
    def __init__(
        self, part: Part, opened: Float[np.ndarray, " size"], closed: Float[np.ndarray, " size"], rate_hz: float
    ) -> None:
        self._columns, self._opened, self._span = part.columns, opened, closed - opened
        self._fastest = np.abs(self._span).max() / (_GRIP_SECONDS * rate_hz)
        self.forget()

    def forget(self) -> None:
        self._wanted: float | None = None  # Until there is an input, it stays as it was found.

    def share(self, action: Action) -> float:
        return float(np.clip((action[self._columns] - self._opened) @ self._span / (self._span @ self._span), 0, 1))

    def add(self, given: HandInput, action: Action) -> None:
        """A trigger first has to catch up with the gripper, so that taking over drops nothing."""
        if given.toggle:
            self._wanted = float((self.share(action) if self._wanted is None else self._wanted) < 0.5)
        elif given.trigger is not None and (self._wanted is not None or given.trigger >= self.share(action) - 0.1):
            self._wanted = given.trigger

    def steer(self, action: Action) -> None:
        if self._wanted is not None:
            left = self._opened + self._wanted * self._span - action[self._columns]
            action[self._columns] += np.clip(left, -self._fastest, self._fastest)


class Head:
    """Turning it turns the neck, lowering it crouches, and moving it forward bows."""

    def __init__(self, neck: Part | None, torso: Part | None, rest: Action, rate_hz: float) -> None:
        self._neck, self._torso, self._rest, self._rate_hz = neck, torso, rest, rate_hz
        self.forget()

    def forget(self) -> None:
        self._owed, self._tracked = np.zeros(3), False

    def add(self, motion: Motion) -> None:
        if self._tracked and not motion.tracked:
            self.forget()
        self._tracked = motion.tracked
        self._owed += motion.turn[2], motion.move[2], motion.move[0] * _BOW_PER_METRE

    def steer(self, action: Action) -> None:
        if not self._owed.any():
            return
        now = self._posture(action)
        reachable = np.clip(now + self._owed, np.minimum(_HEAD_LOW, now), np.maximum(_HEAD_HIGH, now)) - now
        change = np.clip(_CATCH_UP * reachable, -_HEAD_SPEED / self._rate_hz, _HEAD_SPEED / self._rate_hz)
        self._owed = (self._owed if self._tracked else reachable) - change
        if self._neck:
            action[self._neck.columns] += change[0]
        if self._torso and (convention := self._torso.rotation):
            pose = action[self._torso.columns]
            pose[2] += change[1]
            bow = Rotation.from_rotvec([0, change[2], 0]).as_matrix()
            pose[3:] = geometry.from_matrix(bow @ geometry.to_matrix(pose[3:], convention), convention)

    def _posture(self, action: Action) -> Float[np.ndarray, " 3"]:
        posture = np.array([action[self._neck.columns][0] if self._neck else 0.0, 0, 0])
        if self._torso and (convention := self._torso.rotation):
            pose, rest = action[self._torso.columns], self._rest[self._torso.columns]
            turned = geometry.to_matrix(pose[3:], convention) @ geometry.to_matrix(rest[3:], convention).T
            posture[1:] = pose[2] - rest[2], np.arctan2(turned[0, 2], turned[2, 2])
        return posture


def at_most(vector: Float[np.ndarray, " size"], length: float) -> Float[np.ndarray, " size"]:
    return vector * (length / max(float(np.linalg.norm(vector)), length))
