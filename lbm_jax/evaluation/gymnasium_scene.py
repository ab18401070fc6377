"""A Gymnasium environment, read through the `gymnasium` key of a robot's file."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from lbm_jax.errors import LbmError, suggest
from lbm_jax.evaluation.log import Failure, Protocol, Rollout
from lbm_jax.robot.embodiment import Embodiment, Environment
from lbm_jax.sim.episode import episode_rng

_RENDER = "render"
_LOWEST_SEED = 2**30  # Demonstrations from lower seeds share no start with an evaluation.


class GymnasiumScene:
    """Implements `Scene` for a Gymnasium environment."""

    preview_steps = 1
    stages: tuple[str, ...] = ("success",)

    def __init__(self, file: str, robot: Embodiment, keys: Environment, task: str, protocol: Protocol) -> None:
        self._where = f"{file}: gymnasium"
        self._robot = robot
        self._keys = keys
        self._protocol = protocol
        self.label = f"{robot.name} (Gymnasium)"
        self.rate_hz = robot.rate_hz
        self._task = keys.tasks[task]
        try:
            import gymnasium
        except ImportError:
            raise LbmError(f"{self._where}: Gymnasium is not installed. Run: pip install gymnasium") from None
        kwargs: dict[str, Any] = ({"render_mode": "rgb_array"} if _RENDER in keys.images.values() else {}) | keys.kwargs
        kwargs |= self._task.kwargs
        try:
            self._env: Any = gymnasium.make(self._task.id or keys.id, **kwargs)
        except Exception as error:  # The environment's own code.
            raise LbmError(f"{self._where}: {type(error).__name__}: {error}. Check `id` and `kwargs`.") from None
        self._limit = keys.max_steps or getattr(self._env.spec, "max_episode_steps", None) or 0
        if not self._limit:
            raise LbmError(f"{self._where}.max_steps: the environment has no time limit. Add the key.")

    def start(self, episode: int) -> np.random.Generator:
        rng = episode_rng("evaluate", "gymnasium", self._protocol.seed, episode)
        self._observation, _ = self._env.reset(seed=int(rng.integers(_LOWEST_SEED, 2**31)))
        self._episode = episode
        self._steps = 0
        self._reported = False
        self._succeeded = self._terminated = self._truncated = self._unstable = False
        self._rewards: list[float] = []
        return rng

    def step(self, preview: Float[np.ndarray, "preview_steps action"]) -> None:
        if not np.isfinite(preview[0]).all():
            self._steps = self._steps + 1
            self._unstable = True
            return
        action = self._action(self._env.action_space, preview[0])
        self._observation, reward, self._terminated, self._truncated, info = self._env.step(action)
        self._rewards.append(float(reward))
        self._steps = self._steps + 1
        key = self._keys.success
        info = {"terminated": self._terminated} | info
        self._succeeded = bool(info.get(key))
        self._reported = self._reported or key in info
        if self.is_over() and not self._reported:
            raise LbmError(f"{self._where}.success: no step's info had '{key}'. {suggest(key, map(str, info))}")

    def is_over(self) -> bool:
        return bool(
            self._succeeded or self._terminated or self._truncated or self._unstable or self._steps >= self._limit
        )

    def reward(self) -> float:
        return self._rewards[-1] if self._rewards else 0.0

    def outcome(self) -> Rollout:
        cause: Failure = "unstable" if self._unstable else "ended" if self._terminated else "timeout"
        return Rollout(
            episode=self._episode,
            goal="default",
            prompts=(self.prompt(),),
            succeeded=self._succeeded,
            stages=int(self._succeeded),
            failure=None if self._succeeded else cause,
            score=max(filter(math.isfinite, self._rewards), default=None),
            seconds=self._steps / self.rate_hz,
            followed=self._succeeded,
            moved_original=False,
        )

    def close(self) -> None:
        self._env.close()

    def prompt(self) -> str:
        return self._task.prompt

    def images(self) -> dict[str, UInt8[np.ndarray, "height width 3"]]:
        images = {}
        for camera, key in self._keys.images.items():
            image = np.array(self._env.render() if key == _RENDER else self._find(f"images.{camera}", key))
            if image.dtype != np.uint8 or image.ndim != 3 or 3 not in image.shape[::2]:
                found = f"'{key}' is {image.dtype} {image.shape}"
                raise LbmError(f"{self._where}.images.{camera}: {found}. Name a uint8 RGB image, or `render`.")
            images[camera] = image if image.shape[2] == 3 else image.transpose(1, 2, 0)
        return images

    def state(self) -> dict[str, Float[np.ndarray, " size"]]:
        state = {}
        for field in self._robot.state:
            part = self._keys.state[field.name]
            whole = np.array(self._find(f"state.{field.name}.key", part.key), np.float32).ravel()
            state[field.name] = values = whole[slice(*part.slice)] if part.slice else whole
            if len(values) != field.size:
                found = f"it gives {len(values)} of {len(whole)} values, and the field has {field.size}"
                raise LbmError(f"{self._where}.state.{field.name}: {found}. Correct `slice`.")
        return state

    def snapshot(self) -> Float[np.ndarray, " size"]:
        return np.concatenate([np.zeros(0), *self.state().values()])

    def view(self, size: int) -> UInt8[np.ndarray, "height width 3"] | None:
        return self._env.render() if self._env.render_mode == "rgb_array" else next(iter(self.images().values()), None)

    def _find(self, setting: str, key: str) -> Any:
        leaves = _leaves(self._observation)
        if key not in leaves:
            remedy = "It is one array, whose key is ''." if "" in leaves else suggest(key, leaves)
            raise LbmError(f"{self._where}.{setting}: the observation has no '{key}'. {remedy}")
        return leaves[key]

    def _action(self, space: Any, values: Float[np.ndarray, " size"]) -> Any:
        from gymnasium import spaces

        columns = self._robot.action_columns
        if isinstance(space, spaces.Dict) and space.keys() == columns.keys():
            return {name: self._action(space[name], values[each]) for name, each in columns.items()}
        if isinstance(space, spaces.Box) and space.low.size == len(values):
            return np.clip(values.reshape(space.shape), space.low, space.high).astype(space.dtype)
        if isinstance(space, spaces.Discrete) and len(values) == 1:
            return int(np.clip(round(values[0]), space.start, space.start + space.n - 1))
        raise LbmError(
            f"{self._where}: {len(values)} action values do not fit {space!s:.200}. Correct the robot's `action`: "
            "it needs a Box's size, one value for a Discrete, or a field for each key of a Dict."
        )


def _leaves(tree: Any, key: str = "") -> dict[str, Any]:
    """Flattens a nested observation. `a/b` is `b` within `a`, and a tuple's keys are its indices."""
    if not isinstance(tree, Mapping | tuple):
        return {key: tree}
    branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    found = (_leaves(branch, f"{key}/{name}" if key else str(name)) for name, branch in branches)
    return {name: leaf for each in found for name, leaf in each.items()}
