"""A source's instructions."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from lbm_jax.data.datasets.index import Index
from lbm_jax.data.sources.curation import Review, SpokenFrames
from lbm_jax.data.sources.spec import SourceSpec


class Instructions:
    """Maps frames to rows of a table that a mixture's sources share. Its row 0 is no text."""

    def __init__(self, index: Index, spec: SourceSpec, review: Review, rows: dict[str, int] | None = None) -> None:
        """Adds the source's instructions to `rows`, or to a table of its own."""
        self._rows = rows = rows or {"": 0}
        self._index = index
        self._row_of = {}
        for key in spec.language:
            texts = index.texts(key)
            self._row_of[key] = np.zeros(len(texts), np.int32)
            for own in index.used_texts(key):
                self._row_of[key][own] = rows.setdefault(texts[own].strip(), len(rows))
        self._fallbacks = np.array([rows.setdefault(text.strip(), len(rows)) for text in spec.instructions], np.int32)
        self._edges, self._added, self._replaced = _stretches(review.spans(), rows)

    @functools.cached_property
    def texts(self) -> list[str]:
        """Returns the table's instructions, by row."""
        return list(self._rows)

    def alternatives(self, frames: Int[np.ndarray, " batch"]) -> Int[np.ndarray, "batch alternatives"]:
        """Returns the rows of all the instructions that each frame may get, padded with 0."""
        index = self._index
        columns = [np.zeros(len(frames), np.int32)]
        for key, row_of in self._row_of.items():
            columns.append(
                row_of[index.column(key)[frames if key in index.split.step_features else index.episode_of(frames)]]
            )
        stored = np.stack(columns, axis=1)
        stretches = np.searchsorted(self._edges, frames, side="right")
        own = np.concatenate([stored, self._fallbacks * ~stored.any(axis=1, keepdims=True)], axis=1)
        return np.concatenate([own * ~self._replaced[stretches, None], self._added[stretches]], axis=1)

    def choose(self, frames: Int[np.ndarray, " batch"], rng: np.random.Generator) -> Int[np.ndarray, " batch"]:
        """Draws one of each frame's non-empty instructions, or 0 where it has none."""
        alternatives = self.alternatives(frames)
        best = np.argmax(rng.uniform(1, 2, alternatives.shape) * (alternatives > 0), axis=1)
        return alternatives[np.arange(len(frames)), best]


def _stretches(
    spans: Sequence[SpokenFrames], rows: dict[str, int]
) -> tuple[Int[np.ndarray, " edges"], Int[np.ndarray, "stretches overlap"], Bool[np.ndarray, " stretches"]]:
    """Cuts the frames wherever a span starts or ends. A stretch has its spans' rows, and whether one replaces."""
    edges = np.unique(np.array([span[:2] for span in spans], np.int64))
    texts: list[list[int]] = [[] for _ in range(len(edges) + 1)]
    replaced = np.zeros(len(texts), bool)
    for span in spans:
        first, end = np.searchsorted(edges, span[:2], side="right")
        replaced[first:end] |= span.replace
        for each in texts[first:end]:
            each.append(rows.setdefault(span.text, len(rows)))
    overlap = max(map(len, texts))
    return edges, np.array([each + [0] * (overlap - len(each)) for each in texts], np.int32), replaced
