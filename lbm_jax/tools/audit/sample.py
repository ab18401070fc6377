"""The parts of a source that the audit looks at: only what its filters keep, so that a fix clears its finding."""

import dataclasses
from collections.abc import Iterator
from typing import get_args

import numpy as np
from jaxtyping import Bool, Float, Int

from lbm_jax.data.sources.filters import BLOCK_FRAMES
from lbm_jax.data.sources.selection import Subset
from lbm_jax.data.sources.source import Source
from lbm_jax.robot.embodiment import Embodiment, Field

SAMPLE_EPISODES = 200


@dataclasses.dataclass(frozen=True)
class Steps:
    """Holds all the frames of some episodes, in the embodiment's terms."""

    embodiment: Embodiment
    frames: Int[np.ndarray, " frames"]
    episodes: Int[np.ndarray, " frames"]
    kept: Bool[np.ndarray, " frames"]
    state: Float[np.ndarray, "frames state"]
    action: Float[np.ndarray, "frames action"]

    @property
    def finite(self) -> Bool[np.ndarray, " frames"]:
        """Tells which frames have a finite state and action."""
        return np.isfinite(self.state).all(axis=1) & np.isfinite(self.action).all(axis=1)

    def where(self, chosen: Bool[np.ndarray, " frames"]) -> "Steps":
        """Returns only the chosen frames."""
        return Steps(
            self.embodiment,
            *(each[chosen] for each in (self.frames, self.episodes, self.kept, self.state, self.action)),
        )

    def pairs(self, lag: int = 1) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
        """Returns the pairs of rows that are `lag` steps apart in one episode, as (earlier, later)."""
        earlier = np.arange(max(len(self.frames) - lag, 0))
        earlier = earlier[(self.episodes[earlier] == self.episodes[earlier + lag])]
        return earlier, earlier + lag

    def of_state(self, field: Field) -> Float[np.ndarray, "frames size"]:
        """Returns a state field's values."""
        return self.state[:, self.embodiment.state_columns[field.name]]

    def of_action(self, field: Field) -> Float[np.ndarray, "frames size"]:
        """Returns an action field's values."""
        return self.action[:, self.embodiment.action_columns[field.name]]


def counterpart(embodiment: Embodiment, field: Field) -> Field | None:
    """Returns the state field that an action field drives: the one it names, its namesake, or its kind's only one."""
    kind = "pose" if field.rotation else field.kind
    alike = [each for each in embodiment.state if each.kind == kind and (field.rotation or each.size == field.size)]
    names = {field.name, getattr(field, "relative_to", None), getattr(field, "hold", None)}
    alone = len(alike) == 1 and sum(each.kind == field.kind for each in embodiment.action) == 1 and kind != "vector"
    return next((each for each in alike if alone or each.name in names), None)


def kept_episodes(source: Source) -> Int[np.ndarray, " episodes"]:
    """Returns the training and held-out episodes that the filters keep, in order."""
    return np.sort(np.concatenate([source.selection.episodes(subset) for subset in get_args(Subset)]))


def spread(items: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` evenly spaced items."""
    return items[np.unique(np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int))]


def every_step(source: Source) -> Iterator[Steps]:
    """Yields the steps of all kept episodes in blocks, so that memory does not grow with the dataset."""
    episodes = kept_episodes(source)
    for first, end in source.index.blocks(BLOCK_FRAMES):
        if len(chosen := episodes[np.searchsorted(episodes, first) : np.searchsorted(episodes, end)]):
            yield read_steps(source, chosen)


def sampled_steps(source: Source) -> Steps:
    """Returns the steps of evenly spaced episodes, without those episodes that have NaN or infinity."""
    steps = read_steps(source, spread(kept_episodes(source), SAMPLE_EPISODES))
    return steps.where(~np.isin(steps.episodes, steps.episodes[~steps.finite]))


def read_steps(source: Source, episodes: Int[np.ndarray, " episodes"]) -> Steps:
    """Reads the state and action at every frame of these episodes, after trimming."""
    frames = np.concatenate([source.review.frames_of(each) for each in episodes])
    state, action = (each.read(source.columns, frames) for each in (source.state, source.action))
    return Steps(
        source.embodiment, frames, source.index.episode_of(frames), source.selection.has(frames), state, action
    )


def numbers(source: Source, episodes: Int[np.ndarray, " episodes"]) -> tuple[int, ...]:
    """Returns the episodes' numbers for `exclude`, omitting those of a held-out split, which it cannot name."""
    episodes = np.unique(episodes).astype(int)
    return tuple(source.index.episode_numbers(episodes[source.index.in_split(episodes, source.spec.split)]).tolist())
