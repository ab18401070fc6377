"""Replays one logged rollout's actions with no policy, and says whether it takes the same course."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np

from lbm_jax.errors import LbmError
from lbm_jax.evaluation import cases, video
from lbm_jax.evaluation.log import Case, Log, Rollout, read_log
from lbm_jax.evaluation.rollout import Trajectory
from lbm_jax.policy.loading import load_robot
from lbm_jax.sim.tasks import find_task


@dataclasses.dataclass(frozen=True)
class Replayed:
    """Holds the outcome of a replay, and how it compares with the log."""

    case: Case
    rollout: Rollout  # As it went now.
    difference: float  # The largest difference from the logged states.
    reproduced: bool  # Bit for bit, with the same outcome.


def replay(
    folder: Path,
    episode: int,
    *,
    embodiment: str | None = None,
    task: str | None = None,
    robot_file: str | None = None,
    film: Path | None = None,
) -> Replayed:
    """Replays an episode of the log in `folder`, and compares its states. `film` is a video file to write."""
    if film:
        video.check_name(film)
    log = read_log(folder)
    own_task = task if task and ":" in task and not robot_file else None
    case = _choose(folder, log, embodiment, find_task(own_task).name if own_task else task)
    logged = next((each for each in case.rollouts if each.episode == episode and each.trajectory), None)
    if not logged:
        raise LbmError(f"--episode: {folder} has no episode {episode}. Give 0 to {len(case.rollouts) - 1}.")
    if case.stand_in:
        setting = cases.simulated((case.embodiment, case.stand_in, case.task), log.protocol, own_task)
    elif robot_file:
        (setting,) = cases.select_gymnasium(
            robot_file, load_robot(robot_file, case.embodiment), case.task, log.protocol
        )
    else:
        raise LbmError(f"{folder} is of a Gymnasium environment. Name the robot's file with --robot.")
    trajectory = Trajectory.load(folder / str(logged.trajectory))
    states = []
    with contextlib.closing(setting.make_scene()) as scene:
        scene.start(episode)
        for preview in trajectory.actions:
            scene.step(preview)
            states.append(scene.snapshot())
        rollout = scene.outcome()
    if logged.refusal:  # It was the policy's, and no policy runs here.
        rollout = rollout.model_copy(update={"failure": logged.failure, "refusal": logged.refusal})
    if np.shape(states) != trajectory.states.shape:
        raise LbmError(f"{folder}: the scene of {case.task} has changed since. Replay it with the code that logged it.")
    if film:
        video.write(film, [video.Clip(setting.make_scene, episode, trajectory)])
    difference = float(np.abs(states - trajectory.states).max(initial=0))
    is_same = (rollout.stages, rollout.failure) == (logged.stages, logged.failure)
    return Replayed(case, rollout, difference, is_same and difference == 0)


def _choose(folder: Path, log: Log, embodiment: str | None, task: str | None) -> Case:
    found = [case for case in log.cases if embodiment in (None, case.embodiment) and task in (None, case.task)]
    if len(found) != 1:
        held = ", ".join(f"{case.embodiment} at {case.task}" for case in log.cases)
        raise LbmError(f"{folder} holds {held}. Choose one with --embodiment and --task.")
    return found[0]
