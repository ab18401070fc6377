"""A MuJoCo stand-in at a task, as a rig."""

import time
from typing import Any

import mujoco
import numpy as np
from jaxtyping import Float

from lbm_jax.robot.codec import RgbImage
from lbm_jax.sim.cameras import RayCamera
from lbm_jax.sim.demonstration import LANGUAGE_KEYS, checked_task
from lbm_jax.sim.episode import Episode, episode_rng
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.robots.parts import SIDES, X, add_camera
from lbm_jax.sim.script import closed_gripper
from lbm_jax.sim.world import SPECTATOR, World
from lbm_jax.tools.teleop.rig import Rig

_EYES = ("head_left", "head_right")
_BESIDE = "beside_the_hand"
_BESIDE_OFFSET = np.array([0, -0.42, 0.07])
_SIZES = (64, 256)
_SECONDS_AN_EYE = 0.006


class StandInRig(Rig):
    """Lets an operator drive a simulated robot at a task."""

    def __init__(self, embodiment: str, task: str, seed: int) -> None:
        robot = find_stand_in(embodiment)
        self.task = checked_task(task, embodiment)
        self._seed = seed
        self.world = World(robot, self._add_scene)
        self.closed = {each.name: closed_gripper(each).tolist() for each in self.world.embodiment.action if each.closed}
        self.reset(0)
        size = self._affordable_size()
        sizes = dict.fromkeys(_EYES, size) | dict.fromkeys((_BESIDE, SPECTATOR), size * 2 // 3)
        self._views = {name: RayCamera(self.world.model, name, side, side) for name, side in sizes.items()}

    def reset(self, attempt: int) -> Float[np.ndarray, " action"]:
        rng = episode_rng("teleop", self.world.embodiment.name, self._seed, attempt)
        self._episode = Episode(self.world, self.task, attempt, rng)
        self._chosen = rng.random(len(LANGUAGE_KEYS))
        self._wordings = dict[int, list[str]]()
        return self._episode.start

    def observe(self) -> dict[str, Any]:
        if (stage := self._episode.progress.working_on) not in self._wordings:
            texts = self.task.wordings(self._episode.goal, stage, False)
            self._wordings[stage] = [texts[int(share * len(texts))] for share in self._chosen]
        return {"images": self.world.images(), "state": self.world.state(), "prompt": self._wordings[stage]}

    def step(self, chunk: Float[np.ndarray, "steps action"]) -> None:
        self._episode.step(chunk)

    def views(self, headset: bool) -> dict[str, RgbImage]:
        """Renders the operator's views. One eye shows no depth, so a screen also gets the right hand from the side."""
        data = self.world.data
        if headset:
            axes = _shared_axes(data)
            return {name: self._views[name].render(data, axes) for name in _EYES}
        data.camera(_BESIDE).xpos = data.site("right_hand").xpos + _BESIDE_OFFSET
        return {name: self._views[name].render(data) for name in (_EYES[0], _BESIDE, SPECTATOR)}

    def outcome(self) -> bool | None:
        return False if self._episode.broke_off else self._episode.progress.done or None

    def _add_scene(self, spec: mujoco.MjSpec) -> None:
        """Adds the task's scene and the operator's cameras. A station has no head, so it gets a humanoid's view."""
        self.task.add_scene(spec)
        for side, sign in SIDES.items():
            if not spec.camera(f"head_{side}"):
                add_camera(spec.worldbody, f"head_{side}", (0.12, 0.04 * sign, 1.5), (0.38, -0.1, 0.94), 44, up=X)
        add_camera(spec.worldbody, _BESIDE, (0, 0, 0), tuple(-_BESIDE_OFFSET - [0, 0, 0.02]), 40)

    def _affordable_size(self) -> int:
        """Times the renderer, and returns the largest image size that fits the time budget.

        Rays cost four times as much in one scene as in another. No recording depends on this size.
        """
        camera = RayCamera(self.world.model, _EYES[0], 96, 96)
        times = [time.perf_counter()]
        for _ in range(5):
            camera.render(self.world.data)
            times.append(time.perf_counter())
        return int(np.clip(96 * np.sqrt(_SECONDS_AN_EYE / np.diff(times).min()), *_SIZES)) // 16 * 16


def _shared_axes(data: mujoco.MjData) -> Float[np.ndarray, "3 3"]:
    """Returns one orientation for both eyes.

    The head's cameras are toed in, and eyes cannot fuse images that show one point at two heights.
    """
    left, right = map(data.camera, _EYES)
    back = left.xmat[2::3] + right.xmat[2::3]
    up = np.cross(back, right.xpos - left.xpos)
    axes = np.stack([np.cross(up, back), up, back], axis=1)
    return axes / np.linalg.norm(axes, axis=0)
