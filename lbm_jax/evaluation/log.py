"""The folder that an evaluation leaves: what was asked, and an entry and a trajectory for each rollout."""

import os
import time
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from lbm_jax.errors import LbmError
from lbm_jax.io.schema import Document, Schema, load_json

LOG_FILE = "eval.json"

Failure = Literal["timeout", "fall", "dropped", "other_goal", "unstable", "ended", "refused"]
_Inside = Annotated[str, pydantic.StringConstraints(pattern=r"^(trajectories|videos)/\w[\w.-]*$")]


class Protocol(Schema):
    """Holds the conditions of an evaluation: its seed, instructions, timing, disturbances and shifts."""

    seed: pydantic.NonNegativeInt = 0
    swap_instruction: bool = False
    unseen_wording: bool = False
    speed: pydantic.PositiveFloat = 1.0
    latency: float | None = None  # Seconds. With none and at the usual speed, the world waits for each chunk.
    naive: bool = False
    execute_steps: pydantic.PositiveInt | None = None  # Of each chunk, while the world waits. The default is half.
    disturb: tuple[str, ...] = ()
    shift: tuple[str, ...] = ()

    @property
    def in_real_time(self) -> bool:
        """Tells whether the world keeps moving during inference."""
        return self.latency is not None or self.speed != 1 or self.naive


class Rollout(Schema):
    """Records the outcome of one episode."""

    episode: pydantic.NonNegativeInt  # With the protocol's seed, the stand-in and the task, it decides the start.
    goal: str
    prompts: tuple[str, ...]  # In the order that the policy got them.
    succeeded: bool  # At the scene's original goal.
    stages: pydantic.NonNegativeInt  # How many of the case's stages it reached.
    failure: Failure | None = None
    score: float | None = None  # The best reward of any step, in a Gymnasium environment.
    refusal: str | None = None  # Why the policy refused a state, if that ended it.
    seconds: float
    followed: bool  # At the goal that the policy was told, which a swap makes another.
    moved_original: bool
    disturbed: tuple[str, ...] = ()  # The disturbances that happened.
    held_steps: int = 0
    seam_accelerations: dict[str, tuple[float, ...]] = pydantic.Field(default={})
    trajectory: _Inside | None = None
    video: _Inside | None = None  # The first success and the first failure have one.


class Case(Schema):
    """Holds the rollouts of one robot at one task."""

    embodiment: str  # The policy's name for the robot.
    stand_in: str | None = None  # None for a Gymnasium environment.
    task: str
    stages: tuple[str, ...] = pydantic.Field(min_length=1)  # The last one is success.
    rollouts: tuple[Rollout, ...] = pydantic.Field(min_length=1)

    @property
    def stage_counts(self) -> dict[str, int]:
        """Returns how many rollouts reached each stage."""
        return {name: sum(each.stages > before for each in self.rollouts) for before, name in enumerate(self.stages)}


class Log(Document):
    """Holds the contents of `eval.json`."""

    policy: str  # As it was named on the command line.
    protocol: Protocol
    versions: dict[str, str] = pydantic.Field({})
    settings: dict[str, str] = pydantic.Field({})  # What else can change an outcome.
    cases: tuple[Case, ...] = pydantic.Field(min_length=1)


def usual_folder(run: str | Path) -> Path | None:
    """Returns a new log folder in the run's `evals`, or else the working directory's.

    It is None if neither is writable.
    """
    homes = [Path(run).expanduser(), Path()] if os.path.isfile(os.path.expanduser(f"{run}/config.json")) else [Path()]
    home = next((each for each in homes if os.access(each, os.W_OK)), None)
    return home and home / "evals" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def read_log(folder: Path) -> Log:
    """Reads the log in a folder that `lbm eval` wrote."""
    if not (folder / LOG_FILE).is_file():
        raise LbmError(f"{folder} has no {LOG_FILE}. Name a folder that `lbm eval` wrote.")
    return load_json(folder / LOG_FILE, Log)
