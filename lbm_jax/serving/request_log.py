"""A server's requests as RLDS: a step for each, and an episode for each connection."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Semaphore
from typing import Any

import numpy as np

from lbm_jax.data.datasets.writer import EpisodeWriter
from lbm_jax.progress import notice
from lbm_jax.robot.codec import CodecSettings, resize
from lbm_jax.robot.embodiment import Embodiment

EPISODE_STEPS = 100  # A longer connection goes on in a new episode, so that memory stays flat.

_WAITING_EPISODES = 16


class RequestLog:
    """Records requests in a background thread. A failure or a slow disk costs log entries, and delays no robot."""

    def __init__(self, folder: Path, robot: Embodiment, settings: CodecSettings) -> None:
        self._folder = folder
        self._robot = robot
        self._settings = settings
        self._thread = ThreadPoolExecutor(1)
        self._capacity = Semaphore(_WAITING_EPISODES)
        with EpisodeWriter(folder):  # To refuse a wrong folder now.
            pass

    def close(self) -> None:
        """Waits until the pending episodes are written."""
        self._thread.shutdown()

    @contextlib.contextmanager
    def connection(self) -> Iterator[Callable[[Mapping[str, Any], np.ndarray, Mapping[str, float]], None]]:
        """Yields a function that records one connection's requests: each observation, action chunk and figures."""
        steps: list[dict[str, Any]] = []
        began = time.time()

        def record(observation: Mapping[str, Any], chunk: np.ndarray, figures: Mapping[str, float]) -> None:
            steps.append(self._step(observation, chunk, figures) | {"seconds": time.time() - began})
            if len(steps) == EPISODE_STEPS:
                self._hand_over(steps, began)

        try:
            yield record
        finally:
            self._hand_over(steps, began)

    def _step(self, observation: Mapping[str, Any], chunk: np.ndarray, figures: Mapping[str, float]) -> dict[str, Any]:
        step: dict[str, Any] = {"chunk": chunk, "language_instruction": observation["prompt"], **figures}
        step["seed"] = str(step["seed"])  # It may be too large for any of RLDS's numbers.
        for field in self._robot.state:
            step[f"observation/state/{field.name}"] = np.array(observation["state"][field.name], np.float32, ndmin=1)
        for camera in self._robot.cameras:
            image = observation["images"].get(camera)
            side = self._settings.image_size
            seen = np.zeros((side, side, 3), np.uint8) if image is None else resize(image, self._settings)
            step[f"observation/images/{camera}"] = np.array(seen)  # A view would keep the whole message.
        return step

    def _hand_over(self, steps: list[dict[str, Any]], began: float) -> None:
        if steps and self._capacity.acquire(blocking=False):
            self._thread.submit(self._write, steps.copy(), began)
        elif steps:
            notice(f"--log: {self._folder} cannot keep up, and misses {len(steps)} requests.")
        steps.clear()

    def _write(self, steps: list[dict[str, Any]], began: float) -> None:
        try:
            columns = {key: [step[key] for step in steps] for key in steps[0]}
            arrays = {key: each if isinstance(each[0], str) else np.array(each) for key, each in columns.items()}
            with EpisodeWriter(self._folder) as writer:  # Closing it makes the episode last through a crash.
                writer.add(arrays, {"connected_at": f"{began:.3f}"})
        except Exception as error:  # Nobody waits for this thread's result.
            notice(f"--log: {len(steps)} requests were not recorded. {error}")
        finally:
            self._capacity.release()
