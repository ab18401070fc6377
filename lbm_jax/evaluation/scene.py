"""What a rollout needs of a simulator."""

import typing
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, UInt8

from lbm_jax.evaluation.log import Rollout


class Scene(typing.Protocol):
    """One episode at a time. The same episode and actions give the same course."""

    label: str
    rate_hz: float
    preview_steps: int
    stages: tuple[str, ...]

    def start(self, episode: int) -> np.random.Generator:
        """Returns the source of the policy's noise."""

    def step(self, preview: Float[np.ndarray, "preview_steps action"]) -> None:
        """Does the first action."""

    def is_over(self) -> bool: ...

    def outcome(self) -> Rollout: ...

    def close(self) -> None: ...

    # A policy gets these three.
    def prompt(self) -> str: ...

    def images(self) -> dict[str, UInt8[np.ndarray, "height width 3"]]: ...

    def state(self) -> dict[str, Float[np.ndarray, " size"]]: ...

    def snapshot(self) -> Float[np.ndarray, " size"]:
        """For the log, to check a replay by."""

    def view(self, size: int) -> UInt8[np.ndarray, "height width 3"] | None:
        """For a video."""


MakeScene = Callable[[], Scene]  # Worker processes are sent it.
