"""The operator's inputs, and how hands, grippers, the head and the feet follow them. x is forward, y left and z up."""

from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
import pydantic
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from lbm_jax.client.robot import Part
from lbm_jax.io.schema import Schema
from lbm_jax.robot import geometry
from lbm_jax.robot.geometry import STRIDE, eased, swing
from lbm_jax.sim.balance import FEET

Side = Literal["right", "left"]
Press = Literal["start", "keep", "discard", "policy", "stop"]
_Bounded = Annotated[float, pydantic.Field(ge=-100, le=100)]

Action = Float[np.ndarray, " action"]

_CATCH_UP = 0.6  # The share of the pending motion done per step. Page frames and robot steps do not line up.
# Metres and radians per second.
_HAND_SPEED = 1.0
_HAND_TURN = 4.0
# The most pending motion: what the operator has asked for and the robot has not done yet.
_OWED_METRES = 0.15
_OWED_RADIANS = 1.0
_LEASH = 0.05  # Metres between a hand's command and the hand, which bounds how hard it presses.
_GRIP_SECONDS = 0.3
# The neck's yaw, the torso's height and its bow.
_HEAD_LOW = np.array([-1.5, -0.42, 0])
_HEAD_HIGH = np.array([1.5, 0, 0.6])
_HEAD_SPEED = np.array([3, 0.4, 0.6])
_BOW_PER_METRE = 2.0

# Metres. The widest is beyond the resting stance.
_WIDEST = 0.22
_SHORTEST = 0.02
# Seconds.
_LEAN = 0.5
_SWING = 0.6
_STANCE = 0.3
_LIFTED = 0.03


class Motion(Schema):
    """Holds the operator's movement of a hand or the head since the last message."""

    move: tuple[_Bounded, _Bounded, _Bounded] = (0, 0, 0)  # Metres.
    turn: tuple[_Bounded, _Bounded, _Bounded] = (0, 0, 0)  # A rotation vector about the fixed axes.
    tracked: bool = False  # It follows the operator's body, so what the robot could not do stays pending.

    @property
    def is_still(self) -> bool:
        return not any((*self.move, *self.turn))


class HandInput(Motion):
    """Holds a hand's motion, and its gripper's trigger (0 open, 1 closed) or toggle."""

    trigger: float | None = pydantic.Field(default=None, ge=0, le=1)
    toggle: bool = False


class Inputs(Schema):
    """Holds one message of inputs from the page."""

    hands: dict[Side, HandInput] = pydantic.Field(default={})
    head: Motion = Motion()
    feet: dict[Side, tuple[_Bounded, _Bounded]] = pydantic.Field(default={})  # In full strides.
    presses: tuple[Press, ...] = ()
    headset: bool = False
    frames: int = 0  # How many frames the page has received.

    @property
    def takes_over(self) -> bool:
        """Tells whether the operator is steering. Merely wearing a headset or resting on a trigger does not count."""
        hands = (
            each.tracked or each.toggle or (each.trigger or 0) > 0.2 or not each.is_still
            for each in self.hands.values()
        )
        return any(hands) or bool(self.feet) or not (self.head.tracked or self.head.is_still)


class Hand:
    """Moves a hand's pose command by the operator's pending motion, within speed limits."""

    def __init__(self, part: Part, rate_hz: float) -> None:
        self._columns = part.columns
        self._convention = part.rotation or "rows"
        self._rate_hz = rate_hz
        self.forget()

    def forget(self) -> None:
        """Drops the pending motion."""
        self._move = np.zeros(3)
        self._turn = Rotation.identity()
        self._tracked = False

    def add(self, motion: Motion) -> None:
        """Adds an input to the pending motion, up to a limit."""
        if self._tracked and not motion.tracked:
            self.forget()
        self._tracked = motion.tracked
        if not motion.is_still:
            self._move = at_most(self._move + motion.move, _OWED_METRES)
            turn = Rotation.from_rotvec(motion.turn) * self._turn
            self._turn = Rotation.from_rotvec(at_most(turn.as_rotvec(), _OWED_RADIANS))

    def steer(self, action: Action, measured: Float[np.ndarray, " 3"] | None) -> None:
        """Applies part of the pending motion to `action` in place, staying near the hand's `measured` position."""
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
        """Subtracts this step from the pending motion. `done` is what the embodiment's limits left of `wanted`."""
        after = done if self._tracked else wanted
        self._move -= (after - before)[self._columns][:3]
        if self._turn.magnitude() > 1e-6:
            self._turn *= Rotation.from_matrix(self._matrix(before) @ self._matrix(after).T)

    def _matrix(self, action: Action) -> Float[np.ndarray, "3 3"]:
        return geometry.to_matrix(action[self._columns][3:], self._convention)


class Gripper:
    """Moves a gripper's command towards the operator's trigger or toggle, at a limited speed."""

    def __init__(
        self, part: Part, opened: Float[np.ndarray, " size"], closed: Float[np.ndarray, " size"], rate_hz: float
    ) -> None:
        self._columns = part.columns
        self._opened = opened
        self._span = closed - opened
        self._fastest = np.abs(self._span).max() / (_GRIP_SECONDS * rate_hz)
        self.forget()

    def forget(self) -> None:
        """Drops the target, so that the gripper stays as it is."""
        self._wanted: float | None = None  # Until there is an input, it stays as it was found.

    def share(self, action: Action) -> float:
        """Returns how far `action` closes the gripper, from 0 to 1."""
        return float(np.clip((action[self._columns] - self._opened) @ self._span / (self._span @ self._span), 0, 1))

    def add(self, given: HandInput, action: Action) -> None:
        """Sets the target from an input.

        A trigger must first catch up with the gripper, so taking over drops nothing.
        """
        if given.toggle:
            self._wanted = float((self.share(action) if self._wanted is None else self._wanted) < 0.5)
        elif given.trigger is not None and (self._wanted is not None or given.trigger >= self.share(action) - 0.1):
            self._wanted = given.trigger

    def steer(self, action: Action) -> None:
        """Moves the gripper's command in `action` towards the target, in place."""
        if self._wanted is not None:
            left = self._opened + self._wanted * self._span - action[self._columns]
            action[self._columns] += np.clip(left, -self._fastest, self._fastest)


class Head:
    """Follows the operator's head: turning it turns the neck, lowering it crouches, and moving it forward bows."""

    def __init__(self, neck: Part | None, torso: Part | None, rest: Action, rate_hz: float) -> None:
        self._neck = neck
        self._torso = torso
        self._rest = rest
        self._rate_hz = rate_hz
        self.forget()

    def forget(self) -> None:
        """Drops the pending motion."""
        self._owed = np.zeros(3)
        self._tracked = False

    def add(self, motion: Motion) -> None:
        """Adds an input to the pending yaw, height and bow."""
        if self._tracked and not motion.tracked:
            self.forget()
        self._tracked = motion.tracked
        self._owed += motion.turn[2], motion.move[2], motion.move[0] * _BOW_PER_METRE

    def steer(self, action: Action) -> None:
        """Applies part of the pending motion to the neck and torso in `action`, in place and within their limits."""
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
            pose = action[self._torso.columns]
            rest = self._rest[self._torso.columns]
            turned = geometry.to_matrix(pose[3:], convention) @ geometry.to_matrix(rest[3:], convention).T
            posture[1:] = pose[2] - rest[2], np.arctan2(turned[0, 2], turned[2, 2])
        return posture


def at_most(vector: Float[np.ndarray, " size"], length: float) -> Float[np.ndarray, " size"]:
    """Scales a vector down to `length` if it is longer."""
    return vector * (length / max(float(np.linalg.norm(vector)), length))


class Gait:
    """Plans one footstep at a time. `planned` holds the change of the action at each coming step."""

    def __init__(self, poses: Mapping[str, Part], rest: Action, rate_hz: float) -> None:
        self._at = {name: slice(part.columns.start, part.columns.start + 3) for name, part in poses.items()}
        self._rest = rest
        self._rate_hz = rate_hz
        self.planned: Float[np.ndarray, "steps action"] = np.zeros((0, len(rest)))

    def step(self, wanted: Mapping[Side, tuple[float, float]], action: Action) -> None:
        """Plans a footstep, unless one is under way.

        If both feet are asked to move, the one that gets further goes. The torso and the hands go half as far.
        """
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
        """Plans to lower a foot that a policy left in the air."""
        for at in (self._at[name] for name in FEET if name in self._at):
            if (height := action[at][2] - self._rest[at][2]) > _LIFTED:
                seconds = self._seconds(2 * _STANCE)
                path = np.zeros((len(seconds), len(action)))
                path[:, at] = eased(seconds / _STANCE) * [0, 0, -height]
                self.planned = np.diff(path, axis=0)

    def advance(self) -> Action:
        """Pops the next planned change of the action, which is zero if nothing is planned."""
        change = self.planned[:1].sum(axis=0)
        self.planned = self.planned[1:]
        return change

    def _allowed(self, foot: str, stick: tuple[float, float], action: Action) -> Float[np.ndarray, " 2"]:
        """Returns a stick's stride, clipped so that the feet neither cross nor spread by more than a stride."""
        other = FEET[1 - FEET.index(foot)]
        moved = action - self._rest
        spread = (moved[self._at[foot]] - moved[self._at[other]])[:2]
        outward = sorted((0, _WIDEST if foot == "left_foot" else -_WIDEST))
        low, high = np.array([[-STRIDE, STRIDE], outward]).T - spread
        return np.clip(STRIDE * at_most(np.array(stick), 1), np.minimum(low, 0), np.maximum(high, 0))

    def _seconds(self, total: float) -> Float[np.ndarray, "steps 1"]:
        return np.linspace(0, total, max(1, round(total * self._rate_hz)) + 1)[:, None]
