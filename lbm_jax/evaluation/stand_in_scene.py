"""A stand-in robot at one of the simulator's tasks, under an evaluation's protocol."""

import mujoco
import numpy as np
from jaxtyping import Float, UInt8

from lbm_jax.evaluation.log import Failure, Protocol, Rollout
from lbm_jax.sim.cameras import RayCamera
from lbm_jax.sim.episode import Episode, Progress, episode_rng
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.shifts import Shifts, add_distractors
from lbm_jax.sim.tasks import find_task
from lbm_jax.sim.world import SPECTATOR, World

_MOVED_METRES = 0.02
_DROPPED_METRES = 0.15


class StandInScene:
    """Implements `Scene` for a stand-in robot, with the protocol's instructions, disturbances and shifts."""

    def __init__(self, stand_in: str, task: str, protocol: Protocol) -> None:
        self.task = find_task(task)
        self._protocol = protocol
        self.world = world = World(find_stand_in(stand_in), self._add_scene)
        self.label = f"{stand_in} (simulated stand-in)"
        self.rate_hz = world.embodiment.rate_hz
        self.preview_steps = world.preview_steps
        self._shifts = Shifts(world, protocol.shift)
        self.stages = tuple(stage.name for stage in self.task.stages(world, self.task.goals[0]))
        self._spectators: dict[int, RayCamera] = {}

    def start(self, episode: int) -> np.random.Generator:
        world = self.world
        task = self.task
        protocol = self._protocol
        rng = episode_rng("evaluate", world.embodiment.name, protocol.seed, episode)
        self._number = episode
        self._episode = Episode(world, task, episode, rng, protocol.disturb)
        goal = self._episode.goal
        self._shifts.apply(task.part(goal), rng)
        other = str(rng.choice([each for each in task.goals if each != goal] or [goal]))
        self._told = other if protocol.swap_instruction else goal
        self._obeying = self._episode.progress
        if self._told != goal:
            self._obeying = Progress(task.stages(world, self._told), self.rate_hz)
        self._wording = int(rng.integers(len(task.wordings(self._told, 0, protocol.unseen_wording))))
        self._prompts = [(0, self._word(0))]
        self._origin = world.position(task.part(goal))
        self._moved = False
        return rng

    def step(self, preview: Float[np.ndarray, "preview_steps action"]) -> None:
        episode = self._episode
        episode.step(preview)
        if self._obeying is not episode.progress and not episode.broke_off:
            self._obeying.update()
        if (stage := self._obeying.working_on) != self._prompts[-1][0]:
            self._prompts.append((stage, self._word(stage)))
        self._moved = self._moved or bool(np.linalg.norm(self._displacement()) > _MOVED_METRES)

    def is_over(self) -> bool:
        episode = self._episode
        is_late = episode.steps >= episode.step_limit / min(self._protocol.speed, 1)
        return is_late or episode.progress.done or self._obeying.done or episode.broke_off

    def reward(self) -> float:
        return float(self._episode.progress.reached)

    def outcome(self) -> Rollout:
        episode = self._episode
        return Rollout(
            episode=self._number,
            goal=episode.goal,
            prompts=tuple(dict.fromkeys(text for _, text in self._prompts)),
            succeeded=episode.progress.done,
            stages=episode.progress.reached,
            failure=None if episode.progress.done else self._failure(),
            seconds=episode.steps / self.rate_hz,
            followed=self._obeying.done,
            moved_original=self._moved,
            disturbed=tuple(episode.disturbed),
        )

    def close(self) -> None:
        self._spectators.clear()

    def prompt(self) -> str:
        return self._prompts[-1][1]

    def images(self) -> dict[str, UInt8[np.ndarray, "height width 3"]]:
        return self.world.images()

    def state(self) -> dict[str, Float[np.ndarray, " size"]]:
        return self.world.state()

    def snapshot(self) -> Float[np.ndarray, " size"]:
        return self.world.data.qpos.copy()

    def view(self, size: int) -> UInt8[np.ndarray, "height width 3"]:
        if size not in self._spectators:
            self._spectators[size] = RayCamera(self.world.model, SPECTATOR, size, size)
        return self._spectators[size].render(self.world.data)

    def _add_scene(self, spec: mujoco.MjSpec) -> None:
        self.task.add_scene(spec)
        if "distractors" in self._protocol.shift:
            add_distractors(spec)

    def _word(self, stage: int) -> str:
        wordings = self.task.wordings(self._told, stage, self._protocol.unseen_wording)
        return wordings[self._wording % len(wordings)]

    def _displacement(self) -> Float[np.ndarray, " 3"]:
        return self.world.position(self.task.part(self._episode.goal)) - self._origin

    def _failure(self) -> Failure:
        if self._episode.broke_off:
            return "unstable" if self._episode.unstable else "fall"
        others = (goal for goal in self.task.goals if goal != self._episode.goal)
        if any(self.task.stages(self.world, goal)[-1].test() for goal in others):
            return "other_goal"
        return "dropped" if self._displacement()[2] < -_DROPPED_METRES else "timeout"
