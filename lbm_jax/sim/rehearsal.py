"""Tries a user's task once, so that a mistake in it is named before any work, and never recorded."""

import collections

import numpy as np

from lbm_jax.errors import LbmError, in_users_code
from lbm_jax.files.classes import file_of
from lbm_jax.sim.demonstration import perform, world_of
from lbm_jax.sim.episode import ALL, Episode
from lbm_jax.sim.script import Script
from lbm_jax.sim.tasks import TASKS, find_task
from lbm_jax.sim.tasks.task import Task


def checked_task(name: str, stand_in: str, *, with_expert: bool = False) -> Task:
    task = find_task(name)
    if stand_in not in task.robots:
        raise LbmError(f"--embodiment: {stand_in} cannot do {task.name}. Choose from: {', '.join(task.robots)}.")
    if name not in TASKS:
        try:
            _rehearse(Episode(world_of(stand_in, name), task, 0, np.random.default_rng(0), [ALL]), with_expert)
        except Exception as error:  # The user's own code.
            file = file_of(name)
            raise LbmError(f"--task: {in_users_code(file, error)}. Correct it as docs/own-task.md says.") from None
    return task


def _rehearse(episode: Episode, with_expert: bool) -> None:
    task, stages = episode.task, episode.progress.stages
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
