"""Turns the operator's inputs into actions. Fields are recognised by name, and the others hold still."""

from collections.abc import Mapping
from typing import get_args

import numpy as np
from jaxtyping import Float

from lbm_jax.client import safety
from lbm_jax.errors import LbmError
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.sim.balance import FEET
from lbm_jax.tools.teleop.limbs import Action, Gait, Gripper, Hand, HandInput, Head, Inputs, Side
from lbm_jax.tools.teleop.rig import CheckedRig

State = Mapping[str, Float[np.ndarray, " size"]]

_HANDS = "right_hand", "left_hand"


def check_steerable(embodiment: Embodiment) -> None:
    """Checks that the robot's action has a hand pose to steer."""
    if not any(field.name in _HANDS and field.kind == "pose" for field in embodiment.action):
        raise LbmError(
            f"--embodiment: {embodiment.name}: action: it has no pose named right_hand or left_hand. "
            "Add one, and turn it into the robot's own commands in the rig's `step`."
        )


class Steering:
    """Steers one episode, which begins at the action `rest`. A full press closes a gripper by the share `grip`."""

    def __init__(self, rig: CheckedRig, rest: Action, grip: float) -> None:
        self._robot = rig.robot
        self.action = rest
        rate = rig.robot.rate_hz
        parts = {each.name: each for each in rig.robot.parts}
        fields = {each.name: each for each in rig.embodiment.action}
        self._poses = {
            name: parts[name] for name in (*_HANDS, "torso", *FEET) if name in parts and parts[name].kind == "pose"
        }
        self.hands = {
            side: Hand(self._poses[f"{side}_hand"], rate) for side in get_args(Side) if f"{side}_hand" in self._poses
        }
        self.grippers = {}
        for side in get_args(Side):
            if (field := fields.get(f"{side}_gripper")) and field.kind == "gripper":
                opened = np.full(field.size, field.open)
                own = rig.closed(field.name, field.size)
                span = (np.full(field.size, field.closed) if own is None else own) - opened
                self.grippers[side] = Gripper(parts[field.name], opened, opened + grip * span, rate)
        self._neck = parts["neck_yaw"] if "neck_yaw" in parts and not parts["neck_yaw"].is_step else None
        self._head = Head(self._neck, self._poses.get("torso"), rest, rate)
        self._gait = Gait(self._poses, rest, rate)

    @property
    def is_stepping(self) -> bool:
        """Tells whether a footstep is under way."""
        return bool(len(self._gait.planned))

    @property
    def controls(self) -> list[str]:
        """Lists what this robot has for an operator to steer, besides one hand."""
        has = {
            "hands": len(self.hands) > 1,
            "gripper": self.grippers,
            "neck": self._neck,
            "torso": "torso" in self._poses,
            "feet": self._poses.keys() >= set(FEET),
        }
        return [name for name, present in has.items() if present]

    def forget(self) -> None:
        """Drops the pending motion. A footstep goes on."""
        limbs: list[Hand | Gripper | Head] = [*self.hands.values(), *self.grippers.values(), self._head]
        for limb in limbs:
            limb.forget()

    def take_over(self, state: State) -> None:
        """Takes over from a policy: holds the robot still, and lowers any lifted foot."""
        self.forget()
        self.action = safety.hold_still(self._robot, self.action, state)
        self._gait.put_down(self.action)

    def break_off(self, done: Action) -> None:
        """Goes back to the last action that the robot did, and drops all that was to follow, even a footstep."""
        self.forget()
        self.action = done
        self._gait.planned = self._gait.planned[:0]

    def resume(self, state: State) -> None:
        """Goes on after `break_off` from where the hands are, since someone may have moved them."""
        measured = safety.resting(self._robot, state, self.action)
        self.take_over(state)
        for side in self.hands:
            columns = self._poses[f"{side}_hand"].columns
            self.action[columns] = measured[columns]

    def add(self, inputs: Inputs) -> None:
        """Passes the operator's inputs to each limb."""
        for side, hand in self.hands.items():
            hand.add(inputs.hands.get(side, HandInput()))
        for side, gripper in self.grippers.items():
            gripper.add(inputs.hands.get(side, HandInput()), self.action)
        self._head.add(inputs.head)
        self._gait.step(inputs.feet, self.action)

    def advance(self, state: State) -> Float[np.ndarray, "steps action"]:
        """Computes the next action, and returns it followed by the rest of any footstep."""
        before = self.action + self._gait.advance()
        wanted = before.copy()
        for side, hand in self.hands.items():
            measured = self._poses[f"{side}_hand"].measured_by
            hand.steer(wanted, state[measured][:3] if measured else None)
        for gripper in self.grippers.values():
            gripper.steer(wanted)
        self._head.steer(wanted)
        self.follow(wanted)
        for hand in self.hands.values():
            hand.settle(before, wanted, self.action)
        return np.vstack([self.action, self.action + np.cumsum(self._gait.planned, axis=0)])

    def follow(self, wanted: Action) -> None:
        """Makes `wanted` the current action, within the embodiment's limits."""
        self.action = safety.limit(self._robot, wanted.astype(np.float64), self.action)[0]
