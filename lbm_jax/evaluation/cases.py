"""Which robots and tasks an evaluation plays, and whether they fit the policy and the protocol."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lbm_jax.errors import LbmError, suggest
from lbm_jax.evaluation.gymnasium_scene import GymnasiumScene
from lbm_jax.evaluation.log import Protocol
from lbm_jax.evaluation.rollout import MakeScene
from lbm_jax.evaluation.stand_in_scene import StandInScene
from lbm_jax.robot.embodiment import Embodiment, load_embodiment
from lbm_jax.sim.demonstration import checked_task, world_of
from lbm_jax.sim.episode import check_disturbances
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.shifts import SHIFTS
from lbm_jax.sim.tasks import built_in_task, find_task

Trained = tuple[str, str, str]  # The policy's name for a robot, its stand-in's, and a task.


@dataclasses.dataclass(frozen=True)
class Setting:
    """Names one robot and task to evaluate, and says how to make its scene."""

    embodiment: str  # The policy's name for the robot.
    stand_in: str | None
    task: str
    make_scene: MakeScene


def simulated(case: Trained, protocol: Protocol, own_task: str | None = None) -> Setting:
    """Returns the setting for a stand-in's task. One that is not built in must come from the user, as `own_task`."""
    name, stand_in, task = case
    source = own_task or built_in_task(task, " If it is your own, pass --task FILE.py:CLASS.").name
    checked_task(source, stand_in)
    return Setting(name, stand_in, task, functools.partial(StandInScene, stand_in, source, protocol))


def select_simulated(
    run: str | Path, known: Sequence[Trained], embodiment: str | None, task: str | None, protocol: Protocol
) -> list[Setting]:
    """Returns the simulated settings to play: those `known` from training, unless both a robot and a task are named."""
    wanted = find_task(task).name if task else None
    trained = list(dict.fromkeys(each for each in known if embodiment in (None, each[0])))
    if embodiment and wanted:
        cases = [(embodiment, find_stand_in(trained[0][1] if trained else embodiment).embodiment, wanted)]
    elif not (cases := [each for each in trained if wanted in (None, each[2])]):
        raise LbmError(
            f"{run} trained on no simulated recording{f' of {embodiment or task}' if embodiment or task else ''}. "
            "Name both a simulated --embodiment and a --task, or a --robot with a Gymnasium mapping, or pass --offline."
        )
    settings = [simulated(case, protocol, task) for case in cases]
    if unknown := sorted(set(protocol.shift) - set(SHIFTS)):
        raise LbmError(f"--shift: there is no '{unknown[0]}'. {suggest(unknown[0], SHIFTS)}")
    if protocol.disturb:
        scenes = [(world_of(each[1], task or each[2]), find_task(task or each[2])) for each in cases]
        check_disturbances(protocol.disturb, scenes)
    for name in (each[2] for each in cases if protocol.swap_instruction and len(find_task(task or each[2]).goals) < 2):
        raise LbmError(f"--swap-instruction: {name} has only one goal. Name another --task.")
    return settings


def select_gymnasium(file: str, robot: Embodiment, task: str | None, protocol: Protocol) -> list[Setting]:
    """Returns a setting for each Gymnasium task of the robot in `file`, or only for `task`."""
    if not (keys := robot.gymnasium):
        raise LbmError(f"--robot: {file} names no environment. Add the key `gymnasium`.")
    for key in ("swap_instruction", "unseen_wording", "disturb", "shift"):
        if getattr(protocol, key):
            raise LbmError(f"--{key.replace('_', '-')} does not go with a Gymnasium environment. Remove it.")
    if task and task not in keys.tasks:
        raise LbmError(f"--task: {file} has no '{task}' in gymnasium.tasks. {suggest(task, keys.tasks)}")
    return [
        Setting(robot.name, None, name, functools.partial(GymnasiumScene, file, robot, keys, name, protocol))
        for name in ([task] if task else keys.tasks)
    ]


def misfit(described: Mapping[str, Any], stand_in: str) -> str | None:
    """Returns the key in which a policy's robot differs from its stand-in, if any.

    The robot's file may have been edited since `lbm init` drafted it.
    """
    return load_embodiment(find_stand_in(stand_in).embodiment).misfit(described)
