"""What a robot provides to be teleoperated."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8


class Rig(abc.ABC):
    """One thread calls every method. It keeps the robot's rate, so only `reset` and `close` may wait."""

    closed: Mapping[str, Sequence[float]] = {}  # By gripper, where not every joint goes to the embodiment's `closed`.

    @abc.abstractmethod
    def reset(self, attempt: int) -> Float[np.ndarray, " action"]:
        """Brings the robot to rest for a new episode, and returns the action that it rests at."""

    @abc.abstractmethod
    def observe(self) -> Mapping[str, Any]:
        """`images`, `state` and `prompt`, as a policy takes them. The prompt may be a list of up to three wordings."""

    @abc.abstractmethod
    def step(self, chunk: Float[np.ndarray, "steps action"]) -> None:
        """Does the first action. The others are planned after it, so that a humanoid can lean before a step."""

    def views(self, headset: bool) -> Mapping[str, UInt8[np.ndarray, "height width 3"]] | None:
        """What the operator sees, if not the observation's images. The eyes are `head_left` and `head_right`."""
        return None

    def outcome(self) -> bool | None:
        """True ends the episode as a success, and False as a failure."""
        return None

    def close(self) -> None:  # noqa: B027
        """It is called last, also after an error."""
