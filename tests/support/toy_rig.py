"""A robot for `--rig` that is at once where it is told to be. It fits the embodiment `solo`."""

import numpy as np

import lbm_jax

REST = [0.4, 0, 0.3, 1, 0, 0, 0, 1, 0, 0.1]


class Obedient(lbm_jax.Rig):
    floor = -np.inf
    is_closed = False

    def reset(self, attempt):
        self.action = np.array(REST)
        return self.action

    def observe(self):
        hand = self.action[:9].copy()
        hand[2] = max(hand[2], self.floor)
        return {
            "images": {"side": np.full((8, 12, 3), round(100 * hand[0]), np.uint8)},
            "state": {"right_hand": hand, "right_gripper": self.action[9:], "joint_positions": np.zeros(7)},
            "prompt": ["wave", "say hello"],
        }

    def step(self, chunk):
        self.action = chunk[0]

    def close(self):
        self.is_closed = True


class Blind(Obedient):
    def observe(self):
        return super().observe() | {"images": {}}


class Mute(Obedient):
    def observe(self):
        return super().observe() | {"prompt": None}


class Short(Obedient):
    def reset(self, attempt):
        return REST[:9]


class Unplugged(Obedient):
    def observe(self):
        raise ConnectionError("no cable")


class Wide(Obedient):
    def observe(self):
        return super().observe() | {"images": {"side": np.zeros((8, 16, 3), np.uint8)}}
