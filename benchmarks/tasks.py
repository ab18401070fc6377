"""The simulator's own figures: its experts, policies that cannot succeed, and the humanoid's balance."""

import argparse
import collections
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from lbm_jax.evaluation.log import Protocol
from lbm_jax.evaluation.rollout import roll_out
from lbm_jax.evaluation.stand_in_scene import StandInScene
from lbm_jax.parallel import ordered_map, usable_cores
from lbm_jax.sim.balance import FEET
from lbm_jax.sim.demonstration import perform, world_of
from lbm_jax.sim.disturbances import push
from lbm_jax.sim.episode import ALL, Episode, episode_rng
from lbm_jax.sim.robots import STAND_INS
from lbm_jax.sim.script import Script
from lbm_jax.sim.tasks import TASKS
from lbm_jax.sim.world import World

PAIRS = [(task.name, robot) for task in TASKS.values() for robot in task.robots]


class Aimless:
    """Holds the home action, or moves through random ones near it: `spread` is in metres for a position."""

    def __init__(self, world: World, spread: float) -> None:
        self._last = self._home = world.home_action
        self._spreads = np.concatenate(
            [
                spread * np.array([1] * 3 + [2] * 6 if each.rotation else [5] * each.size)
                for each in world.embodiment.action
            ]
        )
        for name in world.embodiment.action_columns.keys() & {"torso", *FEET}:  # A fall at once would show little.
            self._spreads[world.embodiment.action_columns[name]] /= 10

    def describe(self, embodiment: str | None = None) -> dict[str, Any]:
        return {"history_steps": []}

    def infer(self, observation: Mapping[str, Any], embodiment: str | None, seed: int, **_: Any) -> dict[str, Any]:
        start, self._last = self._last, np.random.default_rng(seed).normal(self._home, self._spreads)
        return {"actions": np.linspace(start, self._last, 24)[np.minimum(np.arange(48), 23)]}


FOOT_NOISE = 0.008  # Metres.


def expert(task: str, robot: str, seed: int, number: int, disturb: tuple[str, ...] = ()) -> Episode:
    rng = episode_rng("evaluate", robot, seed, number)
    episode = Episode(world_of(robot, task), TASKS[task], number, rng, disturb)
    collections.deque(perform(episode, Script(episode.world, episode.start, rng)), 0)
    return episode


def measure(episodes: int, seed: int, pair: tuple[str, str]) -> dict[str, Any]:
    (task, robot), counts, protocol = pair, collections.Counter[str](), Protocol(seed=seed)
    scene = StandInScene(robot, task, protocol)
    for number in range(episodes):
        for key, disturb in (("expert", ()), ("disturbed", (ALL,))):
            episode = expert(task, robot, seed, number, disturb)
            counts[key] += episode.progress.done and not episode.broke_off
        counts.update(episode.disturbed)
        for key, spread in (("still", 0.0), ("random", 0.1)):
            counts[key] += roll_out(Aimless(scene.world, spread), robot, scene, protocol, number)[0].succeeded
    return {"task": task, "robot": robot, **counts}


@functools.cache
def open_floor() -> World:
    return World(STAND_INS["atlas"], lambda spec: None)


def walks(rng: np.random.Generator, heading: float) -> bool:
    """Six steps, in chunks as a policy gives them. Each foot position has noise of its own, and so has each chunk."""
    world, way = open_floor(), 0.6 * np.array([np.cos(heading), np.sin(heading)])
    world.reset(world.home_action, {})
    goal = [world.position(foot)[:2] + way for foot in FEET]
    plan = next(Script(world, world.home_action, rng).walk(*way))
    plan = np.pad(plan, ((0, 48), (0, 0)), "edge")
    for start in range(0, len(plan), 24):
        chunk = plan[start : start + 48].copy()
        for foot in FEET:
            offsets = rng.normal(0, FOOT_NOISE, (len(chunk), 3)) + rng.normal(0, FOOT_NOISE, 3)
            chunk[:, world.embodiment.action_columns[foot]][:, :3] += offsets
        for step in range(min(24, len(chunk))):
            world.step(chunk[step:])
            if world.has_fallen:
                return False
    return bool(np.allclose([world.position(foot)[:2] for foot in FEET], goal, atol=0.06))


def withstands(newtons: float, heading: float) -> bool:
    world = open_floor()
    world.reset(world.home_action, {})
    pushing = push(world, newtons * np.array([np.cos(heading), np.sin(heading)]), 0.5)
    for _ in range(120):
        next(pushing, None)
        world.step(world.home_action)
        if world.has_fallen:
            return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, headings = np.random.default_rng(arguments.seed), np.arange(20) * np.pi / 10
    balance = {f"{newtons} N": sum(withstands(newtons, each) for each in headings) for newtons in (100, 125, 150)}
    print(json.dumps({"trials": len(headings), "walks": sum(walks(rng, each) for each in headings)} | balance))
    pairs = [pair for pair in PAIRS if pair[0] in arguments.tasks]
    for row in ordered_map(functools.partial(measure, arguments.episodes, arguments.seed), pairs, usable_cores()):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
