"""A source's errors beside those of the baselines, and what changes when one input is replaced."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.evaluation.offline.neighbours import Neighbours, evenly_spaced
from lbm_jax.evaluation.offline.observations import Replay, with_images_of
from lbm_jax.evaluation.results import Interval, ratio_interval
from lbm_jax.robot.metrics import Quantity, distances, median_chunks

ENOUGH_EPISODES = 8

_OVERALL = Quantity("", "")
_IMAGES = "images"  # The swap of all the cameras at once.


@dataclasses.dataclass(frozen=True)
class Swap:
    """Holds the effect of replacing one input: how far the action chunk moves, and its error then."""

    change: float  # From the chunk for the true observation.
    error: float


@dataclasses.dataclass(frozen=True)
class FieldScore:
    """Holds one field's errors and baselines. Intervals are at 95%, over episodes, and one episode gives none."""

    units: str
    error: float  # Of the median of the sampled chunks.
    interval: Interval | None
    neighbours: float
    neighbours_difference: Interval | None  # Of `error - neighbours`.
    other_images: float | None  # The error with another frame's images. None with no camera.
    other_images_difference: Interval | None  # Of `other_images - error`.
    hold_still: float
    last_command: float
    swaps: dict[str, Swap]  # `seed`, `instruction` and `camera/NAME`.


@dataclasses.dataclass(frozen=True)
class Score:
    """Holds one source's scores. Its fields are the keys of `lbm eval --offline --json`."""

    source: str
    embodiment: str
    episodes: int
    samples: int
    draws: int
    overall: FieldScore
    fields: dict[str, FieldScore]
    neighbours_settings: dict[str, Any]
    warnings: list[str]

    @classmethod
    def of(cls, replay: Replay, samples: int, advance: Callable[[], None]) -> Self:
        """Scores evenly spaced held-out frames. Other instructions and images come from frames of the same source."""
        source = replay.source
        frames = evenly_spaced(source, "held_out", samples)
        sampled = _sample(replay, frames, advance)
        baseline = Neighbours(source, replay.history_steps, steps=sampled[None].shape[2])
        fields = _compare(replay, frames, sampled, baseline)
        episodes = len(np.unique(source.index.episode_of(frames)))
        warnings = []
        if episodes < ENOUGH_EPISODES:
            remedy = (
                "Raise --samples" if episodes < source.episode_count("held_out") else "Raise held_out and train again"
            )
            warnings.append(
                f"{source.name}: {episodes} held-out episode{'s are' if episodes > 1 else ' is'} too few to rank "
                f"policies, since episodes differ widely. {remedy}, to score at least {ENOUGH_EPISODES}."
            )
        choices = {name: dataclasses.asdict(choice) for name, choice in baseline.choices.items()}
        return cls(
            source=source.name,
            embodiment=source.embodiment.name,
            episodes=episodes,
            samples=len(frames),
            draws=replay.draws,
            overall=fields.pop(_OVERALL.name),
            fields=fields,
            neighbours_settings=baseline.metric._asdict() | {"fields": choices},
            warnings=warnings,
        )

    def tables(self) -> list[tuple[str, list[str], list[list[str]]]]:
        """Returns the title, headings and rows of each table."""
        errors = []
        changes = []
        for name, each in [*self.fields.items(), ("All fields", self.overall)]:
            values = each.error, each.neighbours, each.hold_still, each.last_command
            policy, *baselines = map(_number, values)
            interval = " to ".join(map(_number, np.maximum(each.interval, 0))) if each.interval else "-"
            errors.append([name, each.units, policy, interval, *baselines])
            changes.append([name, each.units, *(_number(swap.change) for swap in each.swaps.values())])
        gaps = [
            [
                name,
                each.units,
                _percent(each.error, each.neighbours, each.neighbours_difference),
                _percent(each.other_images, each.error, each.other_images_difference),
            ]
            for name, each in [*self.fields.items(), ("All fields", self.overall)]
        ]
        episodes = f"{self.episodes} held-out episode{'s' * (self.episodes != 1)}"
        return [
            (
                f"Mean error of the median of {self.draws} chunks, on {self.samples} frames of {episodes}",
                ["Field", "Units", "Policy", "95% interval", "Neighbours", "Holding still", "Last command"],
                errors,
            ),
            (
                "Differences in that error, with 95% intervals",
                ["Field", "Units", "Policy against neighbours", "With another frame's images"],
                gaps,
            ),
            ("Mean change of a sampled chunk with another", ["Field", "Units", *self.overall.swaps], changes),
        ]


def _sample(
    replay: Replay, frames: Int[np.ndarray, " batch"], advance: Callable[[], None]
) -> dict[str | None, Float[np.ndarray, "draws batch steps action"]]:
    """Samples chunks for the true observations, under None, and with each input swapped."""
    donors = replay.source.selection.draw("training", max(len(frames), 200), np.random.default_rng(0), None)
    sampled = collections.defaultdict(list)
    for frame, donor in zip(frames.tolist(), donors.tolist(), strict=False):
        observation = replay.observe(frame)
        other = replay.observe(donor)
        cameras = list(observation["images"])
        variants: dict[str | None, Mapping[str, Any]] = {None: observation}
        if prompt := replay.other_instruction(frame, donors):
            variants["instruction"] = observation | {"prompt": prompt}
        variants |= {f"camera/{camera}": with_images_of(observation, other, [camera]) for camera in cameras}
        if len(cameras) > 1:
            variants[_IMAGES] = with_images_of(observation, other, cameras)
        for name, variant in variants.items():
            sampled[name].append(replay.sample(frame, variant))
        advance()
    return {name: np.stack(chunks, axis=1) for name, chunks in sampled.items() if len(chunks) == len(frames)}


def _compare(
    replay: Replay,
    frames: Int[np.ndarray, " batch"],
    sampled: Mapping[str | None, Float[np.ndarray, "draws batch steps action"]],
    baseline: Neighbours,
) -> dict[str, FieldScore]:
    """Scores each field, and all of them under the name of `_OVERALL`."""
    source = replay.source
    robot = source.embodiment
    state, actions, recorded = source.chunks(frames, sampled[None].shape[2])
    episodes = np.unique(source.index.episode_of(frames), return_inverse=True)[1]
    steps = np.bincount(episodes, recorded.sum(axis=1))

    def totals(first: np.ndarray, second: np.ndarray) -> dict[Quantity, Float[np.ndarray, " episodes"]]:
        """Sums the distances over each episode's recorded steps."""
        found = distances(robot, first, second)
        sums = {part: np.bincount(episodes, np.where(recorded, each, 0).sum(axis=1)) for part, each in found.items()}
        return sums | {_OVERALL: np.sum([baseline.weights[part] * each for part, each in sums.items()], axis=0)}

    def mean(sums: Float[np.ndarray, " episodes"]) -> float:
        return float(sums.sum() / steps.sum())

    first = sampled[None][0]
    errors = {name: totals(actions, median_chunks(robot, chunks, state)) for name, chunks in sampled.items()}
    swaps = {"seed": (totals(first, sampled[None][1]), totals(actions, sampled[None][1]))}
    swaps |= {
        name: (totals(first, each[0]), errors[name]) for name, each in sampled.items() if name and name != _IMAGES
    }
    blind = errors.get(_IMAGES) or next((errors[name] for name in swaps if name.startswith("camera/")), None)
    neighbours = totals(actions, baseline.predict(frames))
    still = totals(actions, source.holding_still(frames)[:, None])
    last = totals(actions, source.last_command(frames)[:, None])
    return {
        part.name: FieldScore(
            units=part.units,
            error=mean(error),
            interval=ratio_interval(error, steps),
            neighbours=mean(neighbours[part]),
            neighbours_difference=ratio_interval(error - neighbours[part], steps),
            other_images=mean(blind[part]) if blind else None,
            other_images_difference=ratio_interval(blind[part] - error, steps) if blind else None,
            hold_still=mean(still[part]),
            last_command=mean(last[part]),
            swaps={name: Swap(mean(change[part]), mean(swapped[part])) for name, (change, swapped) in swaps.items()},
        )
        for part, error in errors[None].items()
    }


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _percent(value: float | None, reference: float, difference: Interval | None) -> str:
    """Shows how far `value` lies from `reference`, and the interval of that difference, as shares of `reference`."""
    if value is None or not reference:
        return "-"
    interval = " ({:+.0%} to {:+.0%})".format(*np.divide(difference, reference)) if difference else ""
    return f"{value / reference - 1:+.0%}{interval}"
