"""The robot's own executor in simulated time, where each request takes a given number of steps."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
from jaxtyping import Float

from lbm_jax.client.executor import MAX_DELAY, SMOOTHING_SECONDS, ChunkExecutor
from lbm_jax.errors import LbmError
from lbm_jax.robot import geometry


class SimulatedExecutor(ChunkExecutor):
    """`naive` commits and smooths nothing: it jumps to the new chunk's action for the present."""

    def __init__(self, policy: Any, embodiment: str, *, speed: float, latency: float, naive: bool, seed: int) -> None:
        timing = {"latency": latency, "max_delay": latency + MAX_DELAY, "smoothing": 0 if naive else SMOOTHING_SECONDS}
        super().__init__(policy, embodiment, speed=speed, seed=seed, **timing)
        self._naive, self._delay, self._steps, self.held_steps = naive, self._latencies[0], 0, 0
        self._due: tuple[int, Future[Any], Callable[[], Any]] | None = None
        self.wanted: list[Float[np.ndarray, " action"]] = []  # Before the limits.
        self.seams: list[tuple[int, int]] = []  # Each new chunk's first step, and the first that it was free to choose.

    def step(self, observation: Mapping[str, Any]) -> Float[np.ndarray, " action"]:
        self._deliver()
        action = super().step(observation)
        self._steps, self.held_steps = self._steps + 1, self.held_steps + bool(self.holding)
        self.wanted += [action] * (self._steps - len(self.wanted))
        return action

    def seam_accelerations(self) -> dict[str, list[float]]:
        """For each field but the grippers, the largest second difference from each seam's start to its end."""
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
            (_, answer, work), self._due = self._due, None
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
