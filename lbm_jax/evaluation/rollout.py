"""One closed-loop episode. The policy gets what a real robot has: pictures, proprioception and the instruction."""

import dataclasses
import typing
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from lbm_jax.client.safety import check_ranges
from lbm_jax.errors import LbmError, StateRefused
from lbm_jax.evaluation.log import Protocol, Rollout
from lbm_jax.evaluation.real_time import SimulatedExecutor
from lbm_jax.evaluation.scene import Scene
from lbm_jax.sim.world import fill_preview


class Driver(typing.Protocol):
    """A policy, wherever it runs."""

    def describe(self, embodiment: str | None = None) -> dict[str, Any]: ...

    def infer(
        self, observation: Mapping[str, Any], embodiment: str | None, seed: int, *, prefix: np.ndarray | None = None
    ) -> Mapping[str, Any]: ...


@dataclasses.dataclass(frozen=True)
class Trajectory:
    actions: Float[np.ndarray, "steps preview_steps action"]  # Each one that was done, and those planned after it.
    states: Float[np.ndarray, "steps size"]  # After each.

    def save(self, path: Path) -> None:
        np.savez_compressed(path, actions=self.actions, states=self.states)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path, allow_pickle=False) as file:
                return cls(file["actions"], file["states"])
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            raise LbmError(f"{path} is not a trajectory. Restore it, or evaluate again.") from None


def roll_out(policy: Driver, name: str, scene: Scene, protocol: Protocol, episode: int) -> tuple[Rollout, Trajectory]:
    """`name` is the policy's for the robot. It ends when a goal is reached, the robot falls, or time is up.

    A state that the policy refuses ends it too. In real time only the first does: later the robot holds still.
    """
    rng, executor, actions, states = scene.start(episode), None, [], []
    if protocol.in_real_time:
        timing: Any = {"speed": protocol.speed, "latency": protocol.latency or 0, "naive": protocol.naive}
        executor = SimulatedExecutor(policy, name, seed=int(rng.integers(2**31)), **timing)
    chunks = _in_real_time(executor, scene) if executor else _waiting(policy, name, scene, rng, protocol)
    refused = {}
    try:
        while not scene.is_over():
            actions.append(fill_preview(next(chunks), scene.preview_steps).astype(np.float32))
            scene.step(actions[-1])
            states.append(scene.snapshot())
    except StateRefused as error:
        refused = {"failure": "refused", "refusal": str(error)}
    outcome = scene.outcome().model_copy(update=refused)
    if executor:
        timing = {"held_steps": executor.held_steps, "seam_accelerations": executor.seam_accelerations()}
        outcome = Rollout(**dict(outcome) | timing)
    return outcome, Trajectory(np.array(actions), np.array(states))


def _waiting(
    policy: Driver, name: str, scene: Scene, rng: np.random.Generator, protocol: Protocol
) -> Iterator[np.ndarray]:
    """Executes the start of each chunk, and the world waits for the next."""
    described = policy.describe(name)
    history = described["history_steps"]
    steps = 0
    seen = {}
    while True:
        seen[steps] = {"images": scene.images(), "state": scene.state()}
        earlier = {"history": [seen[steps - back] for back in history if back <= steps]} if history else {}
        observation = seen[steps] | {"prompt": scene.prompt()} | earlier
        check_ranges(described.get("state", ()), observation)  # Here it fails one episode, and not a whole batch.
        chunk = policy.infer(observation, name, int(rng.integers(2**31)))["actions"]
        executed = protocol.execute_steps or max(1, len(chunk) // 2)
        if executed > len(chunk):
            raise LbmError(f"--execute-steps: a chunk has {len(chunk)} actions. Give at most that many.")
        for done in range(executed):
            yield chunk[done:]
            steps += 1
            if any((steps + back) % executed == 0 for back in history):  # Only such frames are rendered.
                seen[steps] = {"images": scene.images(), "state": scene.state()}


def _in_real_time(executor: SimulatedExecutor, scene: Scene) -> Iterator[np.ndarray]:
    """Through the executor that a robot runs."""
    while True:
        yield np.vstack([executor.step(_Senses(scene)), executor.upcoming(scene.preview_steps - 1)])


class _Senses(Mapping[str, Any]):
    """An observation whose pictures are rendered only if they are read."""

    def __init__(self, scene: Scene) -> None:
        self._parts: dict[str, Callable[[], Any]] = {
            "images": scene.images,
            "state": scene.state,
            "prompt": scene.prompt,
        }

    def __getitem__(self, key: str) -> Any:
        return self._parts[key]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)
