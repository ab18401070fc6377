"""Teleoperates `solo` at `pick_place`, until the operator has driven for a number of frames.

The operator looks at the simulator as a person looks at the images, and sends the page's inputs to the session of
`lbm teleop`. With a policy, it takes over when that goes wrong, and hands back once it has lifted the cube.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from lbm_jax.data.datasets.provenance import INTERVENTION_KEY
from lbm_jax.sim.tasks.pick_place import _MAT
from lbm_jax.tools.teleop.limbs import HandInput, Inputs, at_most
from lbm_jax.tools.teleop.server import Setup, open_session

# Metres.
HOVER = 0.07
ALIGNED = 0.008
MISSED = 0.02
LARGEST_MOVE = 0.012  # In a step.

GAIN = 0.25
# Steps.
PATIENCE = 120  # The policy drives for at most this long at a time.
LONGEST_EPISODE = 450


class Operator:
    """Drives one episode of a session."""

    def __init__(self, session):
        self._session = session
        self._rig = session._rig._rig
        self._resting = self.cube[2]
        self._trigger = 0.0

    @property
    def cube(self):
        return self._rig.world.position(self._rig._episode.goal)

    @property
    def hand(self):
        return self._rig.world.data.site("right_hand").xpos.copy()

    @property
    def grip(self):
        steering = self._session._steering
        return steering.grippers["right"].share(steering.action)

    @property
    def has_cube(self):
        return self.grip > 0.9 and np.linalg.norm(self.hand - self.cube) < 1.5 * MISSED

    @property
    def is_delivered(self):
        return np.linalg.norm(self.cube[:2] - _MAT) < 2 * MISSED and self.cube[2] < self._resting + ALIGNED

    def sees_a_mistake(self):
        """The hand comes down beside the cube, or has closed on nothing."""
        if self.has_cube or self.is_delivered:
            return False
        is_low = self.hand[2] < self.cube[2] + HOVER / 2
        return self.grip > 0.9 or (is_low and np.linalg.norm(self.hand[:2] - self.cube[:2]) > MISSED)

    def steer(self):
        """Returns the next move towards the cube, or with the cube towards the mat."""
        hand = self.hand
        goal = np.array([*_MAT, self._resting]) if self.has_cube else self.cube
        is_above = np.linalg.norm(goal[:2] - hand[:2]) < ALIGNED * (1 + (hand[2] < goal[2] + HOVER / 2))
        target = goal + np.array([0, 0, HOVER * (not is_above)])
        if not is_above and hand[2] < goal[2] + HOVER / 2:
            target[:2] = hand[:2]  # Up first, or the fingers would push the cube.
        if self.is_delivered:
            self._trigger = 0.0
            target = self.cube + np.array([0, 0, HOVER * (self.grip < 0.1)])
        elif not self.has_cube:
            self._trigger = float(is_above and hand[2] < goal[2] + ALIGNED)
        move = at_most(GAIN * (target - hand), LARGEST_MOVE)
        return HandInput(move=tuple(move), tracked=True, trigger=self._trigger)

    def send(self, hand=None, *presses):
        self._session.hear(Inputs(hands={"right": hand} if hand else {}, presses=presses))
        self._session.tick()

    def drive(self, has_policy):
        """Returns the frames that the operator drove. An episode that fails, or needs no help, is discarded."""
        self.send(None, "start")
        policy_drives = has_policy
        may_hand_back = has_policy
        waited = 0
        for _ in range(LONGEST_EPISODE):
            if self._rig.outcome() is not None:
                break
            if policy_drives and waited < PATIENCE and not self.sees_a_mistake():
                waited += 1
                self.send()
            elif policy_drives:
                policy_drives = False
                self.send(HandInput(tracked=True, trigger=self.grip))  # The trigger catches up with the gripper.
            elif may_hand_back and self.has_cube and self.cube[2] > self._resting + HOVER / 2:
                policy_drives = True
                may_hand_back = False
                waited = 0
                self.send(None, "policy")
            else:
                self.send(self.steer())
        frames = sum(self._session.take.columns[INTERVENTION_KEY]) if self._rig.outcome() else 0
        self.send(None, "keep" if frames else "discard")
        return frames


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("frames", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("--policy")
    arguments = parser.parse_args()
    driven = []
    with open_session(
        Setup("solo", arguments.out, "pick_place", seed=arguments.seed, policy=arguments.policy)
    ) as session:
        while sum(driven) < arguments.frames:
            driven.append(Operator(session).drive(bool(arguments.policy)))
            if len(driven) >= 50 and not any(driven[-50:]):
                raise SystemExit("No episode of the last 50 was kept.")
    print(json.dumps({"attempts": len(driven), "kept": int(np.count_nonzero(driven)), "frames": sum(driven)}))


if __name__ == "__main__":
    main()
