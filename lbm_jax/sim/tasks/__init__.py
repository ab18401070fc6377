"""The simulated tasks: built-in ones by name, and a user's own as `FILE.py:CLASS` or `MODULE:CLASS`."""

import functools
import re

from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import plugins
from lbm_jax.sim.tasks.cloth import Cloth
from lbm_jax.sim.tasks.crouch_pick import CrouchPick
from lbm_jax.sim.tasks.fetch_and_pack import FetchAndPack
from lbm_jax.sim.tasks.heavy_lift import HeavyLift
from lbm_jax.sim.tasks.lid import Lid
from lbm_jax.sim.tasks.pick_place import PickPlace
from lbm_jax.sim.tasks.rope import Rope
from lbm_jax.sim.tasks.sort import Sort
from lbm_jax.sim.tasks.step_and_place import StepAndPlace
from lbm_jax.sim.tasks.task import Task
from lbm_jax.sim.tasks.tire import Tire

_KINDS = PickPlace, Sort, Lid, CrouchPick, StepAndPlace, HeavyLift, Tire, Rope, Cloth, FetchAndPack
TASKS: dict[str, Task] = {kind.name: kind() for kind in _KINDS}


def find_task(name: str) -> Task:
    """Returns a built-in task or a user's own.

    It runs the user's code, so `name` must never come from a recording, a policy or a log.
    """
    return _load(name) if ":" in name else built_in_task(name, " Name your own as FILE.py:CLASS.")


def built_in_task(name: str, hint: str = "") -> Task:
    """Returns a built-in task, and never runs a user's code. `hint` ends the error for an unknown name."""
    if name not in TASKS:
        raise LbmError(f"--task: there is no task '{name}'. {suggest(name, TASKS)}{hint}")
    return TASKS[name]


@functools.cache
def _load(name: str) -> Task:
    task: Task = plugins.instantiate("--task", name, Task)
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,59}", getattr(task, "name", "")) or task.name in TASKS:
        raise LbmError(f"--task: {name}: name: give it one of its own, of lowercase letters, digits and '_'.")
    if not getattr(task, "time_limit", 0) > 0:
        raise LbmError(f"--task: {name}: time_limit: give it one, in seconds.")
    return task
