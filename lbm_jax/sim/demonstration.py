"""One scripted attempt at a task. Recording workers import this module and nothing heavier."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d

from lbm_jax.data.datasets.images import encode_png
from lbm_jax.errors import LbmError, in_users_code
from lbm_jax.io.plugins import find_file
from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.robot.geometry import eased
from lbm_jax.sim.balance import FEET
from lbm_jax.sim.episode import ALL, Episode, episode_rng
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.script import Script
from lbm_jax.sim.tasks import TASKS, find_task
from lbm_jax.sim.tasks.task import Task
from lbm_jax.sim.world import World

_SECONDS = 0.25  # Of the smoothing. An offset then lasts about as long as a policy follows one chunk.
_RADIANS_PER_METRE = 3.0

# Several wordings an episode, so that a policy cannot tell the scene from the wording.
LANGUAGE_KEYS = ("language_instruction", "language_instruction_2", "language_instruction_3")
MISTAKE_KEY = "mistake"


class Jostling:
    """Adds smooth random offsets to the poses that an expert commands."""

    def __init__(self, robot: Embodiment, metres: float, steps: int, rng: np.random.Generator) -> None:
        """Draws the offsets of every pose but the feet's. `metres` is their standard deviation along each axis."""
        names = [field.name for field in robot.action if field.kind == "pose" and field.name not in FEET]
        self._columns = [robot.action_columns[name] for name in names]
        width = _SECONDS * robot.rate_hz
        noise = gaussian_filter1d(rng.normal(size=(steps, len(names), 6)), width, axis=0, mode="wrap")
        noise *= metres * np.sqrt(2 * np.sqrt(np.pi) * width) * eased(np.arange(steps) / (2 * width))[:, None, None]
        noise[..., 3:] *= _RADIANS_PER_METRE
        self._offsets = iter(geometry.convert_pose(noise, "rotvec", "rows"))

    def __call__(self, chunk: Float[np.ndarray, "steps action"]) -> Float[np.ndarray, "steps action"]:
        """Returns the action chunk with this step's offsets applied. Call it once per step."""
        moved = chunk.copy()
        for columns, offset in zip(self._columns, next(self._offsets), strict=True):
            moved[:, columns] = geometry.absolute_poses(np.tile(offset, (len(chunk), 1, 1)), chunk[:, columns])[:, 0]
        return moved


@dataclasses.dataclass(frozen=True)
class Demonstration:
    """Holds one recorded attempt, with its steps ready to write."""

    goal: str
    succeeded: bool
    steps: dict[str, Any]


@functools.cache
def world_of(embodiment: str, task: str) -> World:
    """Returns the cached world of a stand-in at a task."""
    return World(find_stand_in(embodiment), find_task(task).add_scene)


def perform(
    episode: Episode, script: Script, jostling: Jostling | None = None
) -> Iterator[Float[np.ndarray, " action"]]:
    """Runs the task's expert, and yields each of its actions before it is executed."""
    moves = episode.task.expert(script, episode.goal)
    for chunk in itertools.islice(moves, episode.step_limit):
        if isinstance(chunk, Iterator):
            raise TypeError("the expert yielded a whole move. Play one with `yield from`")
        chunk = np.atleast_2d(chunk).astype(np.float32)
        yield chunk[0]
        episode.step(jostling(chunk) if jostling else chunk)
        if episode.broke_off:
            return


def demonstrate(
    embodiment: str,
    task_name: str,
    seed: int,
    disturb: Collection[str],
    attempt: int,
    reaction: float = 0,
    jostle: float = 0,
) -> Demonstration:
    """Records one attempt by the expert. Each step holds an observation, and the action that was taken after it.

    `reaction` is the most seconds by which a grasp notices a disturbance late, and `jostle` is the standard deviation
    in metres of the noise on the executed poses.
    """
    world = world_of(embodiment, task_name)
    task = find_task(task_name)
    rng = episode_rng("record", embodiment, seed, attempt)
    episode = Episode(world, task, attempt, rng, disturb)
    script = Script(world, episode.start, rng, reaction)
    jostling = Jostling(world.embodiment, jostle, episode.step_limit, *rng.spawn(1)) if jostle else None
    times = []
    states = []
    images = []
    actions = []
    stages = []
    for action in perform(episode, script, jostling):
        times.append(world.data.time)
        states.append(np.concatenate(list(world.state().values())))
        images.append({camera: encode_png(image) for camera, image in world.images().items()})
        actions.append(action)
        stages.append(episode.progress.working_on)
    wordings = {stage: task.wordings(episode.goal, stage, False) for stage in {0, *stages}}
    count = len(actions)
    choices = len(wordings[0])
    chosen = rng.choice(choices, len(LANGUAGE_KEYS), replace=choices < len(LANGUAGE_KEYS))
    steps = {
        **{f"observation/{camera}": [step[camera] for step in images] for camera in world.robot.cameras},
        "observation/state": np.array(states),
        "action": np.array(actions),
        "reward": np.arange(count) == count - 1,
        "discount": np.ones(count),
        MISTAKE_KEY: np.array([any(start <= time < end for start, end in script.mistakes) for time in times]),
        **{
            key: [wordings[stage][number % len(wordings[stage])] for stage in stages]
            for key, number in zip(LANGUAGE_KEYS, chosen, strict=True)
        },
    }
    return Demonstration(episode.goal, episode.progress.done and not episode.broke_off, steps)


def checked_task(name: str, stand_in: str, *, with_expert: bool = False) -> Task:
    """Returns a task after checking that the stand-in can do it. A user's own task is tried out first."""
    task = find_task(name)
    if stand_in not in task.robots:
        raise LbmError(f"--embodiment: {stand_in} cannot do {task.name}. Choose from: {', '.join(task.robots)}.")
    if name not in TASKS:
        try:
            _rehearse(Episode(world_of(stand_in, name), task, 0, np.random.default_rng(0), [ALL]), with_expert)
        except Exception as error:  # The user's own code.
            file = find_file("--task", name)
            raise LbmError(f"--task: {in_users_code(file, error)}. Correct it as docs/own-task.md says.") from None
    return task


def _rehearse(episode: Episode, with_expert: bool) -> None:
    task = episode.task
    stages = episode.progress.stages
    if not stages or stages[-1].test():
        raise ValueError("stages: there is none, or the last one holds at the start")
    for goal in task.goals:
        episode.world.position(task.part(goal))
        for texts in (
            task.wordings(goal, reached, unseen) for reached in range(len(stages)) for unseen in (False, True)
        ):
            if isinstance(texts, str) or not texts or not all(isinstance(each, str) for each in texts):
                raise TypeError("wordings: return a list of at least one text")
    episode.step(episode.start)
    if with_expert:
        collections.deque(perform(episode, Script(episode.world, episode.start, np.random.default_rng(0))), 0)
