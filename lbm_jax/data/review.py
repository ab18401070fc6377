"""A review's decisions, in terms of an index's episodes and frames."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from lbm_jax.data.index import Index
from lbm_jax.data.review_file import Decision
from lbm_jax.errors import LbmError
from lbm_jax.files import cache
from lbm_jax.files.paths import Location


class SpokenFrames(NamedTuple):
    start: int
    end: int  # Excluded.
    text: str
    replace: bool


class Review:
    """Decisions about other splits, or about shards that are missing, are passed over."""

    def __init__(self, index: Index, path: Location, decisions: Sequence[Decision]) -> None:
        self._index = index
        self._decisions = _by_episode(index, path, decisions)
        trims = {episode: each.trim for episode, each in self._decisions.items() if each.trim}
        self._trimmed = np.array(list(trims), np.int64)
        self._trims = index.episode_starts[self._trimmed, None] + np.array([*trims.values()], np.int64).reshape(-1, 2)

    @property
    def cuts(self) -> list[tuple[int, bool, tuple[int, int] | None]]:
        """All that the kept frames depend on."""
        return [(n, each.rejected, each.trim) for n, each in self._decisions.items() if each.rejected or each.trim]

    def digest(self) -> str:
        """Empty if nothing is decided."""
        entries = [each.model_dump(exclude_defaults=True) for each in self._decisions.values()]
        return cache.digest(entries)[:8] if entries else ""

    def accepted(self) -> Bool[np.ndarray, " episodes"]:
        accepted = np.ones(len(self._index.episode_starts) - 1, bool)
        accepted[[episode for episode, each in self._decisions.items() if each.rejected]] = False
        return accepted

    def bounds(
        self, episodes: Int[np.ndarray, "*batch"]
    ) -> tuple[Int[np.ndarray, "*batch"], Int[np.ndarray, "*batch"]]:
        """Their first and last frames, once trimmed."""
        first, end = self._index.episode_starts[episodes], self._index.episode_starts[episodes + 1]
        if len(self._trimmed):
            rows = np.minimum(np.searchsorted(self._trimmed, episodes), len(self._trimmed) - 1)
            found = self._trimmed[rows] == episodes
            first, end = np.where(found, self._trims[rows, 0], first), np.where(found, self._trims[rows, 1], end)
        return first, end - 1

    def frames_of(self, episode: int) -> Int[np.ndarray, " steps"]:
        first, last = self.bounds(np.array(episode))
        return np.arange(int(first), int(last) + 1)

    def spans(self) -> list[SpokenFrames]:
        """The parts of the added instructions that are neither rejected nor trimmed away."""
        spans = []
        for episode, decision in self._decisions.items():
            origin, (low, high) = int(self._index.episode_starts[episode]), decision.trim or (0, decision.steps)
            for each in () if decision.rejected else decision.instructions:
                if (start := max(each.start, low)) < (end := min(each.end, high)):
                    spans.append(SpokenFrames(origin + start, origin + end, each.text, each.replace))
        return spans


def _by_episode(index: Index, path: Location, decisions: Sequence[Decision]) -> dict[int, Decision]:
    """In the index's order."""
    places = {each.identity: number for number, each in enumerate(decisions) if not each.is_empty}
    if not places:
        return {}
    names = ((shard.split, shard.first + offset) for shard in index.split.shards for offset in range(shard.episodes))
    found, lengths = {}, np.diff(index.episode_starts)
    for episode, name in enumerate(names):
        if name in places:
            found[episode] = decision = decisions[places[name]]
            if decision.steps != lengths[episode]:
                raise LbmError(
                    f"{path}: episodes.{places[name]}.steps: episode {decision.episode} of '{decision.split}' had "
                    f"{decision.steps} steps when it was reviewed, and has {lengths[episode]} in {index.split.folder}. "
                    "Remove the entry, or use the dataset that was reviewed."
                )
    return found
