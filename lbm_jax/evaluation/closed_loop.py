"""Evaluates a saved policy on the simulated robots."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lbm_jax.client.remote import RemotePolicy
from lbm_jax.errors import LbmError, suggest
from lbm_jax.evaluation.results import Result
from lbm_jax.evaluation.rollout import Outcome, Protocol, roll_out, roll_out_in_real_time
from lbm_jax.evaluation.video import Watcher, open_video
from lbm_jax.policy.bundle import Manifest
from lbm_jax.policy.fetching import open_bundle
from lbm_jax.policy.inference import Policy
from lbm_jax.progress import progress_bar
from lbm_jax.robot.embodiment import load_embodiment
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.tasks import find_task
from lbm_jax.sim.tasks.task import Task
from lbm_jax.sim.world import World

Case = tuple[str, str, str]  # The policy's name for a robot, its stand-in's, and a task.


def evaluate(
    run: str | Path,
    protocol: Protocol,
    episodes: int,
    *,
    embodiment: str | None = None,
    task: str | None = None,
    video: Path | None = None,
    euler_steps: int | None = None,
) -> list[Result]:
    """By default, every simulated robot and task that the run trained on. `video` gets the first episode of each."""
    if video and (video.suffix != ".mp4" or video.is_dir()):
        raise LbmError(f"--video: {video} is not an MP4 file's name. Give one that ends in .mp4.")
    with contextlib.ExitStack() as stack:
        policy: Policy | RemotePolicy
        if str(run).startswith(("ws://", "wss://")):
            if euler_steps:
                raise LbmError("--euler-steps: the server has its own. Give the flag to `lbm serve`.")
            policy = stack.enter_context(RemotePolicy(str(run)))
            cases = _select(run, _served(policy.describe(embodiment)), embodiment, task)
        else:
            bundle = open_bundle(run)
            cases = _select(run, _trained(run, bundle.manifest, embodiment), embodiment, task)
            policy = Policy(bundle, euler_steps)
        watcher = stack.enter_context(open_video(video)) if video else None
        for name, stand_in, _ in cases:
            if key := misfit(policy.describe(name), stand_in):
                raise LbmError(f"{run}: the {key} of '{name}' is not the simulated {stand_in}'s. Pass --offline.")
        return [play(policy, case, protocol, episodes, watcher) for case in cases]


def play(
    policy: Policy | RemotePolicy,
    case: Case,
    protocol: Protocol,
    episodes: int,
    watcher: Callable[[World], Watcher] | None = None,
) -> Result:
    name, task = case[0], find_task(case[2])
    world, outcomes = World(find_stand_in(case[1]), task.add_scene), []
    with progress_bar(f"Evaluating {name}", episodes) as update:
        for episode in range(episodes):
            watch = watcher(world) if watcher and episode == 0 else None
            outcomes.append(_episode(policy, name, world, task, protocol, episode, watch))
            update(episode + 1)
    return Result.of(name, task.name, outcomes)


def misfit(described: Mapping[str, Any], stand_in: str) -> str | None:
    """The key in which a robot differs from its stand-in. Its file may have been edited since `lbm init` drafted it."""
    simulated = load_embodiment(find_stand_in(stand_in).embodiment)

    def forms(robot: Mapping[str, Any], part: str) -> list[tuple[Any, ...]]:
        return [tuple(map(each.get, ("name", "size", "rotation", "units", "open", "closed"))) for each in robot[part]]

    own = simulated.model_dump()
    fits = {
        "rate_hz": described["rate_hz"] == simulated.rate_hz,
        "action": forms(described, "action") == forms(own, "action"),
        "state": set(forms(described, "state")) <= set(forms(own, "state")),
    }
    return next((key for key in fits if not fits[key]), None)


def _episode(
    policy: Policy | RemotePolicy,
    name: str,
    world: World,
    task: Task,
    protocol: Protocol,
    episode: int,
    watch: Watcher | None,
) -> Outcome:
    if protocol.in_real_time:
        return roll_out_in_real_time(policy, name, world, task, protocol, episode, watch)

    def act(observation: Mapping[str, Any], seed: int) -> np.ndarray:
        return policy.infer(observation, name, seed)["actions"]

    return roll_out(act, world, task, protocol, episode, watch, policy.describe(name)["history_steps"])


def _served(description: Mapping[str, Any]) -> list[Case]:
    return [(description["embodiment"], each["embodiment"], each["task"]) for each in description["simulated"]]


def _trained(run: str | Path, manifest: Manifest, embodiment: str | None) -> list[Case]:
    if embodiment and embodiment not in manifest.layout.names:
        raise LbmError(f"--embodiment: {run} has no '{embodiment}'. {suggest(embodiment, manifest.layout.names)}")
    sources = manifest.sources + (manifest.inherited if embodiment else ())
    return [(each.embodiment, each.simulated.embodiment, each.simulated.task) for each in sources if each.simulated]


def _select(run: str | Path, known: list[Case], embodiment: str | None, task: str | None) -> list[Case]:
    if task:
        find_task(task)
    trained = dict.fromkeys(each for each in known if embodiment in (None, each[0]))
    if embodiment and task:
        return [(embodiment, find_stand_in(next((each[1] for each in trained), embodiment)).embodiment, task)]
    if not (cases := [each for each in trained if task in (None, each[2])]):
        raise LbmError(
            f"{run} trained on no simulated recording{f' of {embodiment or task}' if embodiment or task else ''}. "
            "Name both a simulated --embodiment and a --task, or pass --offline."
        )
    return cases
