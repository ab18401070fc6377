"""The rig that a robot provides to be teleoperated, and the checks that keep its mistakes from the recording."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from lbm_jax.client import safety
from lbm_jax.client.robot import Robot
from lbm_jax.errors import LbmError, in_users_code
from lbm_jax.io.plugins import find_file
from lbm_jax.policy import observation as checks
from lbm_jax.robot.codec import RgbImage
from lbm_jax.robot.embodiment import Embodiment


class Rig(abc.ABC):
    """Connects a robot to teleoperation.

    One thread calls every method. It keeps the robot's rate, so only `reset` and `close` may wait.
    """

    closed: Mapping[str, Sequence[float]] = {}  # By gripper, where not every joint goes to the embodiment's `closed`.

    @abc.abstractmethod
    def reset(self, attempt: int) -> Float[np.ndarray, " action"]:
        """Brings the robot to rest for a new episode, and returns the action that it rests at."""

    @abc.abstractmethod
    def observe(self) -> Mapping[str, Any]:
        """Returns `images`, `state` and `prompt`, as a policy takes them.

        The prompt may be a list of up to three wordings.
        """

    @abc.abstractmethod
    def step(self, chunk: Float[np.ndarray, "steps action"]) -> None:
        """Executes the first action. The others are planned after it, so that a humanoid can lean before a step."""

    def views(self, headset: bool) -> Mapping[str, UInt8[np.ndarray, "height width 3"]] | None:
        """Returns the operator's views, or None for the observation's images.

        The eyes are `head_left` and `head_right`.
        """
        return None

    def outcome(self) -> bool | None:
        """Returns True to end the episode as a success, False to end it as a failure, or None to go on."""
        return None

    def close(self) -> None:  # noqa: B027
        """Releases the robot. It is called last, even after an error."""


@dataclasses.dataclass(frozen=True)
class Seen:
    """Holds a checked observation, with the wordings of its instruction."""

    images: dict[str, RgbImage]
    state: dict[str, Float[np.ndarray, " size"]]
    wordings: list[str]


class CheckedRig:
    """Wraps a rig, checks what it returns, and turns its exceptions into errors that name it.

    `source` is the user's `FILE.py:CLASS`, and `instruction` replaces the rig's own.
    """

    def __init__(self, rig: Rig, embodiment: Embodiment, source: str | None, instruction: str | None) -> None:
        self._rig = rig
        self.embodiment = embodiment
        self._source = source
        self._instruction = instruction
        self.robot = Robot.of(embodiment.describe() | {"chunk_steps": 1, "history_steps": ()})
        self._shapes: dict[str, tuple[int, ...]] | None = None

    @property
    def has_outcome(self) -> bool:
        """Tells whether the rig judges episodes itself."""
        return type(self._rig).outcome is not Rig.outcome

    def closed(self, gripper: str, size: int) -> Float[np.ndarray, " size"] | None:
        """Returns the rig's own closed position for a gripper, or None if it gives none."""
        with self._calling():
            return (
                _vector(f"closed['{gripper}']", self._rig.closed[gripper], size)
                if gripper in self._rig.closed
                else None
            )

    def reset(self, attempt: int) -> Float[np.ndarray, " action"]:
        """Resets the rig, and returns its resting action after checking its size and rotations."""
        with self._calling():
            rest = _vector("what reset returns", self._rig.reset(attempt), self.robot.width)
            for part in self.robot.parts:
                if part.rotation and not safety.is_rotation(rest[part.columns][3:], part.rotation):
                    raise LbmError(
                        f"what reset returns has no rotation in '{part.name}'. Give xyz and {part.rotation}."
                    )
            return rest

    def observe(self) -> Seen:
        """Returns a copy of the rig's observation, checked against the embodiment and the first image sizes."""
        with self._calling():
            given = self._rig.observe()
            values = checks.read_state("observe()", given, self.embodiment)
            state = {name: values[columns] for name, columns in self.embodiment.state_columns.items()}
            safety.check_rotations(self.robot, state)
            cameras = self._shapes or [name for name in self.embodiment.cameras if name in given.get("images", ())]
            images = checks.read_images("observe()", given, self.embodiment, [list(cameras)])
            if not images:
                raise LbmError("observe()['images'] is empty. Give at least one of the embodiment's cameras.")
            shapes = {name: image.shape for name, image in images.items()}
            self._shapes = self._shapes or shapes
            if shapes != self._shapes:
                raise LbmError(f"observe()['images'] were {self._shapes}, and are {shapes}. Keep their sizes.")
            prompt = given.get("prompt") if self._instruction is None else self._instruction
            if not isinstance(prompt, Sequence) or (not prompt and prompt != ""):
                raise LbmError("observe() has no 'prompt'. Give one there, or pass --instruction.")
            texts = [prompt] if isinstance(prompt, str) else prompt
            wordings = [checks.read_prompt({"prompt": text}) for text in texts]
            return Seen({name: image.copy() for name, image in images.items()}, state, wordings)

    def step(self, chunk: Float[np.ndarray, "steps action"]) -> None:
        """Sends the rig a copy of the action chunk."""
        with self._calling():
            self._rig.step(chunk.copy())

    def views(self, headset: bool) -> Mapping[str, RgbImage] | None:
        """Returns the rig's views for the operator, checked to be RGB images."""
        with self._calling():
            views = self._rig.views(headset)
            for name, image in (views or {}).items():
                if getattr(image, "dtype", None) != np.uint8 or image.shape[2:] != (3,) or not image.size:
                    raise LbmError(f"views()['{name}'] is no image. Give uint8 RGB, [height, width, 3].")
            return views

    def outcome(self) -> bool | None:
        """Returns whether the episode succeeded, or None while it goes on."""
        with self._calling():
            return None if (outcome := self._rig.outcome()) is None else bool(outcome)

    def close(self) -> None:
        """Closes the rig."""
        with self._calling():
            self._rig.close()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The user's own code.
            if not self._source:  # A stand-in's task may be the user's too.
                raise LbmError(f"--task: {type(error).__name__}: {error}") from error
            if isinstance(error, LbmError):
                raise LbmError(f"--rig: {self._source}: {error}") from None
            raise LbmError(f"--rig: {in_users_code(find_file('--rig', self._source), error)}") from None


def _vector(what: str, given: Any, size: int) -> Float[np.ndarray, " size"]:
    with contextlib.suppress(TypeError, ValueError):
        if (values := np.array(given, np.float64)).shape == (size,) and np.isfinite(values).all():
            return values
    raise LbmError(f"{what} is not {size} finite numbers. Give them in the embodiment's order.")
