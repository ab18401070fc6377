"""The simulated tasks, by name."""

from lbm_jax.errors import LbmError, suggest
from lbm_jax.sim.tasks.pick_place import PickPlace
from lbm_jax.sim.tasks.task import Task

TASKS: dict[str, Task] = {task.name: task for task in (PickPlace(),)}


def find_task(name: str) -> Task:
    if name not in TASKS:
        raise LbmError(f"--task: there is no task '{name}'. {suggest(name, TASKS)}")
    return TASKS[name]
