"""Meta-World (Yu et al., 2019; MIT licence) as a robot sees it, and a recorder of its scripted experts.

Its own observation holds the objects' places, and its `reset` ignores the seed. This keeps its physics, its range of
starts, its limit of 500 steps and its test of success. An action lasts four of its steps.
"""

import sys
import warnings
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import yaml
from metaworld.policies import ENV_POLICY_MAP

import lbm_jax

ROBOT = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
CAMERAS = tuple(ROBOT["gymnasium"]["images"].values())
REPEAT, SIZE = 4, 64

_WOBBLE = 0.5  # The largest spread of the noise on an expert's moves, where 1 is full speed.
_STEPS_AFTER_SUCCESS = 2


class Sawyer(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (4,))
    observation_space = gymnasium.spaces.Dict(
        {"hand": gymnasium.spaces.Box(-2, 2, (4,), np.float64)}
        | dict.fromkeys(CAMERAS, gymnasium.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8))
    )

    def __init__(self, task):
        self._env = gymnasium.make("Meta-World/goal_observable", env_name=task, seed=0).unwrapped
        self._env._freeze_rand_vec, self._env.seeded_rand_vec = False, True  # A new start at every reset.
        quality = self._env.model.vis.quality
        quality.shadowsize = quality.offsamples = 0  # Shadows take ten times as long as the rest.
        self._renderer = mujoco.Renderer(self._env.model, 2 * SIZE, 2 * SIZE)
        self._renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False

    def reset(self, *, seed, options=None):
        self._env.seed(seed)
        self._everything, _ = self._env.reset()
        mujoco.mj_forward(self._env.model, self._env.data)  # Or the goal is drawn where the last one was.
        return self._observe(), {}

    def step(self, action):
        return self.step_by(lambda everything: action)

    def step_by(self, control):
        """`control` gets Meta-World's own observation at each of its steps. Only an expert may look at that."""
        success = False
        for _ in range(REPEAT):
            self._everything, reward, _, truncated, info = self._env.step(control(self._everything))
            success = success or bool(info["success"])
        return self._observe(), reward, False, truncated, {"success": success}

    def close(self):
        self._renderer.close()

    def draw(self, camera):
        self._renderer.update_scene(self._env.data, camera)
        return self._renderer.render().reshape(SIZE, 2, SIZE, 2, 3).mean(axis=(1, 3)).round().astype(np.uint8)

    def _observe(self):
        return {"hand": self._everything[:4].copy()} | {camera: _Image(self, camera) for camera in CAMERAS}


class _Image:
    """Drawn only if it is read, which has to be before the next step. A policy reads one for each chunk."""

    def __init__(self, env, camera):
        self._env, self._camera = env, camera

    def __array__(self, dtype=None, copy=None):
        return self._env.draw(self._camera)


def demonstrate(env, expert, seed):
    """None if it failed. The arm is jostled, and the expert's own action is kept, so it shows how to get back."""
    rng, (seen, _), rows, successes = np.random.default_rng(seed), env.reset(seed=seed), [], 0
    spread = rng.uniform(0, _WOBBLE)

    def control(everything):
        wanted.append(np.clip(expert.get_action(everything.copy()), -1, 1))
        return np.clip(wanted[-1] + noise, -1, 1)

    while successes <= _STEPS_AFTER_SUCCESS:
        row = {f"observation/{key}": np.array(value) for key, value in seen.items()}
        wanted, noise = [], np.append(rng.normal(0, spread, 3), 0)
        seen, _, _, truncated, info = env.step_by(control)
        rows.append(row | {"action": np.mean(wanted, axis=0)})
        successes += bool(successes or info["success"])
        if truncated:
            return None
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def record(out, episodes):
    """`episodes` of each task, in turn. Its seeds are all below those of an evaluation."""
    tasks = list(ROBOT["gymnasium"]["tasks"].values())
    envs = [Sawyer(**task["kwargs"]) for task in tasks]
    with lbm_jax.EpisodeWriter(out) as writer:
        for number in range(writer.episodes, episodes * len(tasks)):
            task, env = tasks[number % len(tasks)], envs[number % len(tasks)]
            expert = ENV_POLICY_MAP[task["kwargs"]["task"]]()
            steps = next(filter(None, (demonstrate(env, expert, 100 * number + attempt) for attempt in range(100))))
            writer.add(steps | {"language_instruction": task["prompt"]})
    for env in envs:
        env.close()


gymnasium.register("Sawyer-v0", Sawyer, max_episode_steps=500 // REPEAT, disable_env_checker=True)

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Constant.s. may be too high")  # The experts count on their actions' clipping.
    record(sys.argv[1], int(sys.argv[2]))
