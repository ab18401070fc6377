"""Records a task's scripted expert as an RLDS dataset."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.episodes import open_dataset
from lbm_jax.data.datasets.provenance import RECORDING_FILE, TELEOP_FILE, Recording, check_out, read_recording
from lbm_jax.data.datasets.rlds.writer import DatasetWriter
from lbm_jax.errors import LbmError
from lbm_jax.io import atomic
from lbm_jax.parallel import ordered_map, usable_cores
from lbm_jax.progress import progress_bar
from lbm_jax.robot.embodiment import Embodiment, load_embodiment
from lbm_jax.sim.cameras import RENDERER
from lbm_jax.sim.demonstration import LANGUAGE_KEYS, MISTAKE_KEY, checked_task, demonstrate, world_of
from lbm_jax.sim.episode import check_disturbances
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.world import IMAGE_SIZE

_MAX_FAILURES_IN_A_ROW = 50
_EPISODES_PER_WORKER = 8  # A worker process is not worth starting for fewer episodes.


@dataclasses.dataclass(frozen=True)
class Recorded:
    """Counts a recording's kept episodes, and the attempts that they took."""

    episodes: int
    attempts: int


def step_features(robot: Embodiment, images: Mapping[str, tuple[int, ...]]) -> dict[str, Feature]:
    """Returns the step features of an expert's or an operator's recording, as the stand-ins' sources read them.

    `images` has each camera's shape.
    """
    return {
        **{f"observation/{camera}": Feature("image", shape, "uint8") for camera, shape in images.items()},
        **({"observation/state": Feature("tensor", (robot.state_size,), "float32")} if robot.state else {}),
        "action": Feature("tensor", (robot.action_size,), "float32"),
        **dict.fromkeys(("reward", "discount"), Feature("tensor", (), "float32")),
        **dict.fromkeys(LANGUAGE_KEYS, Feature("text")),
    }


def record(
    embodiment: str,
    task: str,
    episodes: int,
    out: Path,
    seed: int = 0,
    disturb: tuple[str, ...] = (),
    reaction: float = 0,
    jostle: float = 0,
) -> Recorded:
    """Writes the expert's first `episodes` successful attempts to `out`, and resumes if it holds some of them.

    `reaction` and `jostle` are as in `demonstrate`.
    """
    robot = find_stand_in(embodiment)
    spec = load_embodiment(embodiment)
    found = checked_task(task, embodiment, with_expert=True)
    check_disturbances(disturb, [(world_of(embodiment, task), found)])
    if reaction and not disturb:
        raise LbmError("--reaction: there is nothing to react to. Add --disturb.")
    how = {"renderer": RENDERER, "seed": seed, "disturb": disturb, "reaction": reaction, "jostle": jostle}
    _claim(out, Recording.model_validate({"embodiment": embodiment, "task": found.name, **how}))
    features = {
        **step_features(spec, dict.fromkeys(robot.cameras, (IMAGE_SIZE, IMAGE_SIZE, 3))),
        **({MISTAKE_KEY: Feature("tensor", (), "bool")} if reaction else {}),
    }
    about = {"episode_metadata/attempt": Feature("tensor", (), "int64"), "episode_metadata/goal": Feature("text")}
    description = f"Scripted demonstrations of {found.name} on a MuJoCo stand-in for {embodiment}. Not real robot data."
    with DatasetWriter(out, f"{embodiment}_{found.name}", features, about, description=description) as writer:
        attempts = failures = 0
        if writer.episodes:
            attempts = int(np.asarray(open_dataset(out)[-1].metadata["episode_metadata/attempt"])) + 1
        workers = min(usable_cores(), (episodes - writer.episodes) // _EPISODES_PER_WORKER)
        attempt = functools.partial(demonstrate, embodiment, task, seed, disturb, reaction=reaction, jostle=jostle)
        with (
            closing(ordered_map(attempt, itertools.count(attempts), workers)) as results,
            progress_bar(f"Recording {embodiment}", max(episodes, writer.episodes), writer.episodes) as update,
        ):
            while writer.episodes < episodes:
                result = next(results)
                failures = 0 if result.succeeded else failures + 1
                if result.succeeded:
                    writer.add(
                        result.steps, {"episode_metadata/attempt": attempts, "episode_metadata/goal": result.goal}
                    )
                elif failures == _MAX_FAILURES_IN_A_ROW:
                    raise LbmError(f"--task: the expert of {task} failed {failures} times in a row. Correct it.")
                attempts += 1
                update(writer.episodes)
        return Recorded(writer.episodes, attempts)


def _claim(out: Path, recording: Recording) -> None:
    check_out(out, RECORDING_FILE)
    if (out / TELEOP_FILE).exists():
        raise LbmError(f"--out: {out} holds teleoperated episodes, which only `lbm teleop` adds to. Name a new folder.")
    existing = read_recording(out)
    if existing and existing.renderer != recording.renderer:
        raise LbmError(f"--out: {out} was drawn by another renderer, '{existing.renderer}'. Name a new folder.")
    if existing and existing != recording:
        raise LbmError(
            f"--out: {out} holds a recording of {existing.task} on {existing.embodiment} with seed {existing.seed}"
            f"{' and --disturb ' + ','.join(existing.disturb) if existing.disturb else ''}"
            f"{f' --reaction {existing.reaction:g}' if existing.reaction else ''}"
            f"{f' --jostle {existing.jostle:g}' if existing.jostle else ''}. "
            "Repeat those options to continue it, or name a new folder."
        )
    atomic.write_json(out / RECORDING_FILE, recording.model_dump())
