"""A source's instructions."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from lbm_jax.data.index import Index
from lbm_jax.data.metadata import Split
from lbm_jax.data.source import SourceSpec


def with_coded_text(split: Split, keys: Sequence[str]) -> Split:
    """Reads those of `keys` that are vectors of integers as text: UTF-8 bytes, padded with zeros."""
    coded = {
        key: dataclasses.replace(feature, kind="text")
        for key, feature in split.step_features.items()
        if key in keys and feature.kind == "tensor" and "int" in feature.dtype and len(feature.shape) == 1
    }
    return dataclasses.replace(split, step_features=split.step_features | coded)


class Instructions:
    """Maps frames to rows of a table that a mixture's sources share. Its row 0 is no text."""

    def __init__(self, index: Index, spec: SourceSpec, rows: dict[str, int] | None = None) -> None:
        """Adds the source's instructions to `rows`, or to a table of its own."""
        self._rows = rows = rows or {"": 0}
        self._index, self._row_of = index, {}
        for key in spec.language:
            texts = index.texts(key)
            self._row_of[key] = np.zeros(len(texts), np.int32)
            for own in index.used_texts(key):
                self._row_of[key][own] = rows.setdefault(texts[own].strip(), len(rows))
        self._fallbacks = np.array([rows.setdefault(text.strip(), len(rows)) for text in spec.instructions], np.int32)

    @functools.cached_property
    def texts(self) -> list[str]:
        """By row."""
        return list(self._rows)

    def alternatives(self, frames: Int[np.ndarray, " batch"]) -> Int[np.ndarray, "batch alternatives"]:
        index, columns = self._index, [np.zeros(len(frames), np.int32)]
        for key, row_of in self._row_of.items():
            columns.append(
                row_of[index.column(key)[frames if key in index.split.step_features else index.episode_of(frames)]]
            )
        stored = np.stack(columns, axis=1)
        return np.concatenate([stored, self._fallbacks * ~stored.any(axis=1, keepdims=True)], axis=1)

    def choose(self, frames: Int[np.ndarray, " batch"], rng: np.random.Generator) -> Int[np.ndarray, " batch"]:
        """One of each frame's non-empty instructions, or 0 where it has none."""
        alternatives = self.alternatives(frames)
        best = np.argmax(rng.uniform(1, 2, alternatives.shape) * (alternatives > 0), axis=1)
        return alternatives[np.arange(len(frames)), best]
