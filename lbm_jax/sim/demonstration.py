"""One scripted attempt at a task. Recording workers import this module and nothing heavier."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from lbm_jax.data.pictures import encode_png
from lbm_jax.sim.episode import Episode
from lbm_jax.sim.jostling import Jostling
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.script import Script
from lbm_jax.sim.seeds import episode_rng
from lbm_jax.sim.tasks import find_task
from lbm_jax.sim.world import World

# Several wordings an episode, so that a policy cannot tell the scene from the wording.
LANGUAGE_KEYS = ("language_instruction", "language_instruction_2", "language_instruction_3")
MISTAKE_KEY = "mistake"


@dataclasses.dataclass(frozen=True)
class Demonstration:
    goal: str
    succeeded: bool
    steps: dict[str, Any]


@functools.cache
def world_of(embodiment: str, task: str) -> World:
    return World(find_stand_in(embodiment), find_task(task).add_scene)


def perform(
    episode: Episode, script: Script, jostling: Jostling | None = None
) -> Iterator[Float[np.ndarray, " action"]]:
    """Yields each of the expert's actions before it is done."""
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
    """Each step holds an observation, and the action that was taken after it."""
    world, task = world_of(embodiment, task_name), find_task(task_name)
    rng = episode_rng("record", embodiment, seed, attempt)
    episode = Episode(world, task, attempt, rng, disturb)
    script = Script(world, episode.start, rng, reaction)
    jostling = Jostling(world.embodiment, jostle, episode.step_limit, *rng.spawn(1)) if jostle else None
    times, states, pictures, actions, stages = [], [], [], [], []
    for action in perform(episode, script, jostling):
        times.append(world.data.time)
        states.append(np.concatenate(list(world.state().values())))
        pictures.append({camera: encode_png(picture) for camera, picture in world.images().items()})
        actions.append(action)
        stages.append(episode.progress.working_on)
    wordings = {stage: task.wordings(episode.goal, stage, False) for stage in {0, *stages}}
    count, choices = len(actions), len(wordings[0])
    chosen = rng.choice(choices, len(LANGUAGE_KEYS), replace=choices < len(LANGUAGE_KEYS))
    steps = {
        **{f"observation/{camera}": [step[camera] for step in pictures] for camera in world.robot.cameras},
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
