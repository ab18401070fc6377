"""A Gymnasium environment for the toy arm, in which the seed decides whether an episode succeeds."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces


class Drift(gymnasium.Env):
    def __init__(self, luck=0.5, dies=False):
        self._luck, self._dies, self.action_space = luck, dies, spaces.Box(-0.5, 0.5, (7,))
        pixels = spaces.Dict(top=spaces.Box(0, 255, (3, 9, 9), np.uint8))
        self.observation_space = spaces.Dict(body=spaces.Box(-99, 99, (8,)), pixels=pixels)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._body, self._steps = self.np_random.uniform(size=8).astype("f"), 0
        self._ends = self.np_random.integers(2, 7) if self.np_random.uniform() < self._luck else None
        return self._observe(), {}

    def step(self, action):
        assert action in self.action_space
        if self._dies:
            os._exit(1)
        self._body, self._steps = self._body + np.append(action, np.float32(0)) / 10, self._steps + 1
        reward = self._body[0] if self._steps == 3 else -1
        return self._observe(), reward, False, False, {"won": self._steps == self._ends}

    def _observe(self):
        return {
            "body": self._body.copy(),
            "pixels": {"top": self.np_random.integers(256, size=(3, 9, 9), dtype=np.uint8)},
        }


class Squeeze(Drift):
    """Here the actions decide: it is won if the gripper's three commands add up to more than zero."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._body[6] = 0
        return self._observe(), {}

    def step(self, action):
        observation, *rest, _ = super().step(action)
        return observation, *rest, {"won": self._steps == 3 and self._body[6] > 0}


gymnasium.register("Drift-v0", Drift, max_episode_steps=8)
gymnasium.register("Squeeze-v0", Squeeze, max_episode_steps=3)
