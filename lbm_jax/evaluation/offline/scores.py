"""A source's errors beside those of holding still, and what changes when one input is replaced."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

from lbm_jax.evaluation.offline.replay import Replay, with_camera_of
from lbm_jax.robot.accuracy import mean_distances


@dataclasses.dataclass(frozen=True)
class Swap:
    change: float  # From the chunk for the true observation.
    error: float


@dataclasses.dataclass(frozen=True)
class FieldScore:
    units: str
    error: float
    hold_still: float
    last_command: float
    swaps: dict[str, Swap]  # `seed`, `instruction` and `camera/NAME`.


@dataclasses.dataclass(frozen=True)
class Score:
    """Its fields are the keys of `lbm eval --offline --json`."""

    source: str
    embodiment: str
    episodes: int
    samples: int
    fields: dict[str, FieldScore]

    @classmethod
    def of(cls, replay: Replay, samples: int, advance: Callable[[], None]) -> Self:
        """On evenly spaced held-out frames. Other instructions and pictures come from frames of the same source."""
        source, rng = replay.source, np.random.default_rng(0)
        positions = np.unique(np.linspace(0, source.frame_count("held_out") - 1, samples).round().astype(int))
        frames = source.selection.frames("held_out", positions)
        donors = source.selection.draw("training", max(len(frames), 200), rng, None)
        chunks, swapped = [], collections.defaultdict(list)
        for frame, donor in zip(frames.tolist(), donors.tolist(), strict=False):
            observation, other = replay.observe(frame), replay.observe(donor)
            chunks.append(replay.predict(frame, observation))
            swapped["seed"].append(replay.predict(frame, observation, draw=1))
            if prompt := replay.other_instruction(frame, donors):
                swapped["instruction"].append(replay.predict(frame, observation | {"prompt": prompt}))
            for camera in observation["images"]:
                swapped[f"camera/{camera}"].append(replay.predict(frame, with_camera_of(observation, other, camera)))
            advance()

        predicted, robot = np.array(chunks), source.embodiment
        _, actions, recorded = source.chunks(frames, predicted.shape[1])
        errors = mean_distances(robot, actions, predicted, recorded)
        still = mean_distances(robot, actions, source.holding_still(frames)[:, None], recorded)
        last = mean_distances(robot, actions, source.last_command(frames)[:, None], recorded)
        swaps = {
            name: [mean_distances(robot, np.array(each), other, recorded) for other in (predicted, actions)]
            for name, each in swapped.items()
            if len(each) == len(frames)
        }
        fields = {
            part.name: FieldScore(
                part.units,
                error,
                still[part],
                last[part],
                {name: Swap(a[part], b[part]) for name, (a, b) in swaps.items()},
            )
            for part, error in errors.items()
        }
        return cls(source.name, robot.name, len(np.unique(source.index.episode_of(frames))), len(frames), fields)

    def tables(self) -> list[tuple[str, list[str], list[list[str]]]]:
        """Each has a title, headings and rows."""
        fields, swaps = self.fields.items(), next(iter(self.fields.values())).swaps
        errors = [
            [name, each.units, *map(_number, (each.error, each.hold_still, each.last_command))] for name, each in fields
        ]
        changes = [[name, each.units, *(_number(swap.change) for swap in each.swaps.values())] for name, each in fields]
        episodes = f"{self.episodes} held-out episode{'s' * (self.episodes != 1)}"
        return [
            (
                f"Mean error over the chunk, on {self.samples} frames of {episodes}",
                ["Field", "Units", "Policy", "Holding still", "Repeating the last command"],
                errors,
            ),
            ("Mean change of the chunk with another", ["Field", "Units", *swaps], changes),
        ]


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"
