"""Evaluates a saved or a served policy in simulation, and writes the log."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lbm_jax.client.remote import SCHEMES, RemotePolicy
from lbm_jax.errors import LbmError
from lbm_jax.evaluation import cases, video
from lbm_jax.evaluation.batched import Job, Request, run_batched
from lbm_jax.evaluation.log import LOG_FILE, Case, Log, Protocol, Rollout
from lbm_jax.evaluation.results import Result
from lbm_jax.evaluation.rollout import Trajectory
from lbm_jax.io import atomic
from lbm_jax.parallel import usable_cores
from lbm_jax.policy.base import BasePolicy
from lbm_jax.policy.loading import load_robot
from lbm_jax.policy.manifest import BaseManifest, Code
from lbm_jax.policy.opening import open_policy
from lbm_jax.progress import notice, progress_bar
from lbm_jax.robot.embodiment import Embodiment

_EPISODES_PER_WORKER = 12  # A worker process is not worth starting for fewer episodes.


@dataclasses.dataclass(frozen=True)
class Effort:
    """Sets how many episodes to play per case, in how many environment slots and processes."""

    episodes: int
    batch_size: int = 8
    workers: int | None = None


def evaluate(
    run: str | Path,
    protocol: Protocol,
    effort: Effort,
    *,
    embodiment: str | None = None,
    task: str | None = None,
    robot_file: str | None = None,
    out: Path | None = None,
    film: Path | None = None,
    videos: bool = True,
    euler_steps: int | None = None,
    code: Code = (),
) -> list[Result]:
    """Rolls out a policy, logs to `out`, and returns a result for each robot and task.

    By default it plays every simulated robot and task that the run trained on. `film` is a video file that gets the
    first episode of each.
    """
    if film:
        video.check_name(film)
    out = out and atomic.new_folder(out)
    robot = load_robot(robot_file, embodiment) if robot_file else None
    with contextlib.ExitStack() as stack:
        policy: BasePolicy | RemotePolicy
        if str(run).startswith(SCHEMES):
            if euler_steps:
                raise LbmError("--euler-steps: the server has its own. Give the flag to `lbm serve`.")
            policy = stack.enter_context(RemotePolicy(str(run)))
        else:
            policy = open_policy(run, euler_steps, code)
            policy = policy.with_robot(robot, robot_file) if robot else policy
        settings = choose_settings(run, policy, protocol, robot, robot_file, embodiment, task)

        folder = stack.enter_context(atomic.creating_folder(out, alone=True)) if out else None
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "trajectories").mkdir()
        played = [play(policy, each, protocol, effort, folder, f"case_{n}") for n, each in enumerate(settings)]
        clips = [_clip(folder, each, case.rollouts[0]) for each, case in zip(settings, played, strict=True) if film]
        if out:
            filmed = tuple(map(functools.partial(_with_videos, folder), settings, played) if videos else played)
            versions = {each: importlib.metadata.version(each) for each in ("lbm-jax", "jax", "mujoco", "mink")}
            more = {"batch_size": effort.batch_size, "euler_steps": euler_steps, "gymnasium": robot and robot.gymnasium}
            noted = {key: repr(value) for key, value in more.items() if value}
            log = Log(policy=str(run), protocol=protocol, versions=versions, settings=noted, cases=filmed)
            atomic.write_bytes(folder / LOG_FILE, log.model_dump_json().encode())
    if film:  # Only now, since it may lie in the log's folder.
        video.write(film, clips)
    return list(map(Result.of, played))


def choose_settings(
    run: str | Path,
    policy: BasePolicy | RemotePolicy,
    protocol: Protocol,
    robot: Embodiment | None,
    robot_file: str | None,
    embodiment: str | None,
    task: str | None,
) -> list[cases.Setting]:
    """Returns the Gymnasium tasks of `robot`, or else the stand-ins' tasks, checked against the policy."""
    name = robot.name if robot else embodiment
    if isinstance(policy, RemotePolicy):
        served = policy.describe(name)
        known = [(served["embodiment"], each["embodiment"], each["task"]) for each in served["simulated"]]
    else:
        known = _trained(run, policy.manifest, name)
    if robot:
        return cases.select_gymnasium(str(robot_file), robot, task, protocol)
    settings = cases.select_simulated(run, known, name, task, protocol)
    for each in settings:
        if each.stand_in and (key := cases.misfit(policy.describe(each.embodiment), each.stand_in)):
            problem = f"the {key} of '{each.embodiment}' is not the simulated {each.stand_in}'s"
            raise LbmError(
                f"{run}: {problem}. Use its recordings: `lbm eval --offline`, or `lbm improve --recordings`."
            )
    return settings


def play(
    policy: BasePolicy | RemotePolicy,
    setting: cases.Setting,
    protocol: Protocol,
    effort: Effort,
    log: Path | None = None,
    stem: str = "",
    earlier: Sequence[Rollout] = (),
) -> Case:
    """Plays one setting's episodes, except for those that have an `earlier` rollout.

    Trajectories are saved in the folder `log`, with names that start with `stem`.
    """
    with contextlib.closing(setting.make_scene()) as scene:  # Mistakes show before any worker starts.
        stages = scene.stages
    name = setting.embodiment
    rollouts = list(earlier)
    done = frozenset(each.episode for each in earlier)
    job = Job(setting.make_scene, policy.describe(name), protocol, effort.episodes, effort.batch_size, log, stem, done)
    workers = effort.workers or max(1, min(usable_cores(), effort.episodes // _EPISODES_PER_WORKER))
    with (
        contextlib.closing(run_batched(job, functools.partial(_answer, policy, name, job.slots), workers)) as ended,
        progress_bar(f"Evaluating {name} at {setting.task}", effort.episodes, len(earlier)) as update,
    ):
        for rollout in ended:
            rollouts.append(rollout)
            update(len(rollouts))
    rollouts.sort(key=lambda rollout: rollout.episode)
    if refusals := [rollout.refusal for rollout in rollouts if rollout.refusal]:
        notice(f"{len(refusals)} of {len(rollouts)} episodes failed on a refused state. The first: {refusals[0]}")
    return Case(embodiment=name, stand_in=setting.stand_in, task=setting.task, stages=stages, rollouts=tuple(rollouts))


def _answer(
    policy: BasePolicy | RemotePolicy, name: str, slots: int, asked: Mapping[int, Request]
) -> dict[int, np.ndarray]:
    if isinstance(policy, RemotePolicy):
        return {
            slot: policy.infer(seen, name, seed, prefix=prefix)["actions"]
            for slot, (seen, seed, prefix) in asked.items()
        }
    # Another size of batch would round differently, so a slot that has ended keeps its row.
    filler = next(iter(asked.values()))
    observations, seeds, prefixes = zip(*(asked.get(slot, filler) for slot in range(slots)), strict=True)
    chunks = policy.infer_batch(observations, name, seeds, prefixes=prefixes)["actions"]
    return {slot: chunks[slot] for slot in asked}


def _trained(run: str | Path, manifest: BaseManifest, embodiment: str | None) -> list[cases.Trained]:
    if embodiment:
        manifest.check_drives(embodiment, f"--embodiment: {run}")
    every = manifest.sources + (manifest.inherited if embodiment else ())
    sources = [each for each in every if each.embodiment in manifest.embodiments]
    return [(each.embodiment, each.simulated.embodiment, each.simulated.task) for each in sources if each.simulated]


def _clip(folder: Path, setting: cases.Setting, rollout: Rollout) -> video.Clip:
    return video.Clip(setting.make_scene, rollout.episode, Trajectory.load(folder / str(rollout.trajectory)))


def _with_videos(folder: Path, setting: cases.Setting, case: Case) -> Case:
    """Writes videos of the first success and the first failure, and returns the case with their paths."""
    rollouts = list(case.rollouts)
    for first in {each.succeeded: each for each in reversed(rollouts)}.values():
        name = f"videos/{Path(str(first.trajectory)).stem}.mp4"
        video.write(folder / name, [_clip(folder, setting, first)])
        rollouts[first.episode] = first.model_copy(update={"video": name})
    return case.model_copy(update={"rollouts": tuple(rollouts)})
