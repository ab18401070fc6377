"""One closed-loop episode. The policy gets what a real robot has: images, proprioception and the instruction."""

import dataclasses
import typing
import zipfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float, UInt8

from lbm_jax.client.executor import MAX_DELAY, SMOOTHING_SECONDS, ChunkExecutor
from lbm_jax.client.safety import check_ranges
from lbm_jax.errors import LbmError, StateRefused
from lbm_jax.evaluation.log import Protocol, Rollout
from lbm_jax.robot import geometry
from lbm_jax.sim.world import fill_preview


class Scene(typing.Protocol):
    """Plays an environment one episode at a time. The same episode and actions give the same course."""

    label: str
    rate_hz: float
    preview_steps: int
    stages: tuple[str, ...]

    def start(self, episode: int) -> np.random.Generator:
        """Starts an episode, and returns the generator for the policy's noise."""

    def step(self, preview: Float[np.ndarray, "preview_steps action"]) -> None:
        """Executes the first action. The others are those planned after it."""

    def is_over(self) -> bool:
        """Tells whether the episode has ended."""

    def reward(self) -> float:
        """Returns the last step's reward. Practice's value gets it, and no policy does."""

    def outcome(self) -> Rollout:
        """Returns the episode's result so far."""

    def close(self) -> None:
        """Releases the environment."""

    # A policy gets these three.
    def prompt(self) -> str:
        """Returns the current instruction."""

    def images(self) -> dict[str, UInt8[np.ndarray, "height width 3"]]:
        """Returns the current images, by camera."""

    def state(self) -> dict[str, Float[np.ndarray, " size"]]:
        """Returns the current proprioception, by field."""

    def snapshot(self) -> Float[np.ndarray, " size"]:
        """Returns the state that is logged, against which a replay is checked."""

    def view(self, size: int) -> UInt8[np.ndarray, "height width 3"] | None:
        """Renders a frame for a video, or returns None if the scene cannot."""


MakeScene = Callable[[], Scene]  # Worker processes are sent it.


class SimulatedExecutor(ChunkExecutor):
    """Runs real-time chunking in simulated time, with a fixed inference latency.

    `naive` commits and smooths nothing: it jumps to the new chunk's action for the present.
    """

    def __init__(self, policy: Any, embodiment: str, *, speed: float, latency: float, naive: bool, seed: int) -> None:
        timing = {"latency": latency, "max_delay": latency + MAX_DELAY, "smoothing": 0 if naive else SMOOTHING_SECONDS}
        super().__init__(policy, embodiment, speed=speed, seed=seed, **timing)
        self._naive = naive
        self._delay = self._latencies[0]
        self._steps = 0
        self.held_steps = 0
        self._due: tuple[int, Future[Any], Callable[[], Any]] | None = None
        self.wanted: list[Float[np.ndarray, " action"]] = []  # Before the limits.
        self.seams: list[tuple[int, int]] = []  # Each new chunk's first step, and the first that it was free to choose.

    def step(self, observation: Mapping[str, Any]) -> Float[np.ndarray, " action"]:
        self._deliver()
        action = super().step(observation)
        self._steps = self._steps + 1
        self.held_steps = self.held_steps + bool(self.holding)
        self.wanted += [action] * (self._steps - len(self.wanted))
        return action

    def seam_accelerations(self) -> dict[str, list[float]]:
        """Returns the largest acceleration across each change of action chunk, for each field but the grippers.

        It is the largest second difference from the seam's start to its end.
        """
        actions = np.reshape(self.wanted, (-1, self._robot.width)).astype(np.float64)
        found = {}
        seams = [(start, end) for start, end in self.seams if start >= 2 and end < len(actions) - 1]
        for part in (part for part in self._robot.parts if part.kind != "gripper"):
            values = actions[:, part.columns]
            changes = np.diff(values, axis=0, prepend=0) * ~part.moving_as("switch", "flag")
            moves = {part.name: np.where(part.moving_as("step", "velocity"), values, changes)}
            if part.rotation and not part.is_step:
                turns = geometry.to_matrix(values[:, 3:], part.rotation)
                turned = geometry.from_matrix(turns @ np.roll(turns, 1, axis=0).swapaxes(1, 2), "rotvec")
                moves = {f"{part.name}/position": moves[part.name][:, :3], f"{part.name}/rotation": turned}
            for name, each in moves.items():
                sizes = np.linalg.norm(np.diff(each, axis=0), axis=1) * self.rate_hz ** (2 - (part.kind == "velocity"))
                found[name] = [float(sizes[start - 1 : end + 1].max()) for start, end in seams]
        return found

    def _now(self) -> float:
        return self._steps / self.rate_hz

    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        answer: Future[Any] = Future()
        self._due = self._steps + self._delay, answer, work
        self._deliver()
        return answer

    def _deliver(self) -> None:
        if self._due and self._due[0] <= self._steps:
            (_, answer, work) = self._due
            self._due = None
            try:
                answer.set_result(work())
            except LbmError as error:  # As on a malformed state. The robot holds still, as a real one would.
                answer.set_exception(error)

    def _infer(self, observation: Mapping[str, Any], prefix: np.ndarray | None, seed: int) -> Any:
        if prefix is not None:
            still_committed = 0 if self._naive else max(0, int(len(prefix) / self._speed) - self._delay)
            self.seams.append((self._steps, self._steps + still_committed))
        return super()._infer(observation, None if self._naive else prefix, seed)

    def _advance(self) -> Float[np.ndarray, " action"] | None:
        if (action := super()._advance()) is not None:
            self.wanted.append(action)
        return action


class Driver(typing.Protocol):
    """Supplies action chunks to a rollout. It is a policy, wherever that runs."""

    def describe(self, embodiment: str | None = None) -> dict[str, Any]:
        """Returns the policy's description of a robot."""

    def infer(
        self, observation: Mapping[str, Any], embodiment: str | None, seed: int, *, prefix: np.ndarray | None = None
    ) -> Mapping[str, Any]:
        """Returns an action chunk under `actions`. `prefix` holds the actions that are already committed."""


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """Holds a rollout's actions and states, which are enough to replay it."""

    actions: Float[np.ndarray, "steps preview_steps action"]  # Each one that was done, and those planned after it.
    states: Float[np.ndarray, "steps size"]  # After each.

    def save(self, path: Path) -> None:
        """Writes the trajectory as a compressed `.npz` file."""
        np.savez_compressed(path, actions=self.actions, states=self.states)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a trajectory that `save` wrote."""
        try:
            with np.load(path, allow_pickle=False) as file:
                return cls(file["actions"], file["states"])
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            raise LbmError(f"{path} is not a trajectory. Restore it, or evaluate again.") from None


def roll_out(policy: Driver, name: str, scene: Scene, protocol: Protocol, episode: int) -> tuple[Rollout, Trajectory]:
    """Plays one episode, until a goal is reached, the robot falls, or time is up.

    `name` is the policy's name for the robot. A state that the policy refuses also ends the episode. In real time that
    holds only for the first state: later the robot holds still.
    """
    rng = scene.start(episode)
    executor = None
    actions = []
    states = []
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
    """Yields the planned actions at each step.

    It executes the start of each chunk, and the world waits for the next.
    """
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
    """Yields the planned actions at each step, through the same executor that a real robot runs."""
    while True:
        yield np.vstack([executor.step(_Senses(scene)), executor.upcoming(scene.preview_steps - 1)])


class _Senses(Mapping[str, Any]):
    """Acts as an observation whose images are rendered only if they are read."""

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
