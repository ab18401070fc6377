"""Evaluates a saved policy on the simulated robots."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lbm_jax.errors import LbmError, suggest
from lbm_jax.evaluation.results import Result
from lbm_jax.evaluation.rollout import Protocol, roll_out
from lbm_jax.evaluation.video import open_video
from lbm_jax.policy.bundle import Manifest
from lbm_jax.policy.fetching import open_bundle
from lbm_jax.policy.inference import Policy
from lbm_jax.progress import progress_bar
from lbm_jax.robot.embodiment import Embodiment, Field
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.tasks import find_task
from lbm_jax.sim.world import World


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
    bundle = open_bundle(run)
    cases = _select(run, bundle.manifest, embodiment, task)
    if video and (video.suffix != ".mp4" or video.is_dir()):
        raise LbmError(f"--video: {video} is not an MP4 file's name. Give one that ends in .mp4.")
    policy, results = Policy(bundle, euler_steps), []

    def act(name: str, observation: Mapping[str, Any], seed: int) -> np.ndarray:
        return policy.infer(observation, name, seed)["actions"]

    with open_video(video) if video else contextlib.nullcontext() as watcher:
        for name, stand_in, task_name in cases:
            chosen = find_task(task_name)
            world, outcomes = World(find_stand_in(stand_in), chosen.add_scene), []
            _check_fit(run, bundle.manifest.layout.embodiment(name), world.embodiment)
            acting, history = functools.partial(act, name), policy.history_steps(name)
            with progress_bar(f"Evaluating {name}", episodes) as update:
                for episode in range(episodes):
                    watch = watcher(world) if watcher and episode == 0 else None
                    outcomes.append(roll_out(acting, world, chosen, protocol, episode, watch, history))
                    update(episode + 1)
            results.append(Result.of(name, task_name, outcomes))
    return results


def _check_fit(run: str | Path, robot: Embodiment, simulated: Embodiment) -> None:
    """The robot's file may have been edited since `lbm init` drafted it from a recording."""

    def forms(fields: Sequence[Field]) -> list[tuple[Any, ...]]:
        return [(each.name, each.size, each.rotation, each.units, each.open, each.closed) for each in fields]

    fits = {
        "rate_hz": robot.rate_hz == simulated.rate_hz,
        "action": forms(robot.action) == forms(simulated.action),
        "state": set(forms(robot.state)) <= set(forms(simulated.state)),
    }
    for key in (key for key in fits if not fits[key]):
        raise LbmError(f"{run}: the {key} of '{robot.name}' is not the simulated {simulated.name}'s. Pass --offline.")


def _select(
    run: str | Path, manifest: Manifest, embodiment: str | None, task: str | None
) -> list[tuple[str, str, str]]:
    """The policy's name for a robot, its stand-in's, and a task."""
    if embodiment and embodiment not in manifest.layout.names:
        raise LbmError(f"--embodiment: {run} has no '{embodiment}'. {suggest(embodiment, manifest.layout.names)}")
    if task:
        find_task(task)
    sources = manifest.sources + (manifest.inherited if embodiment else ())
    trained = dict.fromkeys(
        (each.embodiment, each.simulated.embodiment, each.simulated.task)
        for each in sources
        if each.simulated and embodiment in (None, each.embodiment)
    )
    if embodiment and task:
        return [(embodiment, find_stand_in(next((each[1] for each in trained), embodiment)).embodiment, task)]
    if not (cases := [each for each in trained if task in (None, each[2])]):
        raise LbmError(
            f"{run} trained on no simulated recording{f' of {embodiment or task}' if embodiment or task else ''}. "
            "Name both a simulated --embodiment and a --task, or pass --offline."
        )
    return cases
