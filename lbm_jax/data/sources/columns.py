"""A source's numeric columns: those of its index, and those computed from them an episode at a time and cached."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.index import Index
from lbm_jax.data.datasets.table import Rows, Table
from lbm_jax.data.sources.curation import Review
from lbm_jax.errors import LbmError, in_users_code
from lbm_jax.io import cache, plugins
from lbm_jax.io.plugins import code_digest

_VERSION = 1


class Columns:
    """Looks up a source's columns by key, whether stored or derived."""

    def __init__(self, index: Index, review: Review) -> None:
        self.index = index
        self.review = review
        self.key = index.key
        self.features = dict(index.split.step_features)
        self._derived: dict[str, Table] = {}

    def __getitem__(self, key: str) -> np.ndarray:
        return self._derived[key][key] if key in self._derived else self.index.column(key)

    def derive(self, recipe: Any, compute: Callable[[Int[np.ndarray, " steps"]], Rows]) -> None:
        """Adds the `[steps, values]` arrays that `compute` gives for each whole episode.

        `recipe` identifies `compute` in the cache key.
        """

        def episodes() -> Iterator[Rows]:
            return (
                compute(self.index.frames_of(each)) for each in np.diff(self.index.episode_starts).nonzero()[0].tolist()
            )

        self.key = cache.digest([_VERSION, self.key, recipe])
        table = Table.cached("derived", self.key, episodes)
        for key, values in table.items():
            self._derived[key] = table
            self.features[key] = Feature("tensor", values.shape[1:], values.dtype.name)


def apply_transform(columns: Columns, name: str, source: Path) -> None:
    """Adds the columns that a user's transform computes, cached by its code.

    `name` is `module:function` or `file.py:function`.
    """
    name = plugins.anchored(name, source.parent)
    function_name = name.rpartition(":")[2]
    where = f"{source}: transform"
    path = plugins.find_file(where, name)
    stored = {key: each for key, each in columns.features.items() if each.is_numbers}
    load = functools.cache(lambda: vars(plugins.load_module(where, name)))
    sizes: dict[str, int] = {}

    def compute(frames: Int[np.ndarray, " steps"]) -> Rows:
        episode = {key: columns[key][frames].reshape(-1, *each.shape) for key, each in stored.items()}
        functions = load()
        try:
            result = {key: np.asarray(values, np.float32) for key, values in functions[function_name](episode).items()}
        except Exception as error:  # The function is the user's own code.
            raise LbmError(
                f"{where}: {in_users_code(path, error)}. "
                f"It needs a function '{function_name}' that takes and returns a dict of an episode's arrays."
            ) from None
        found = {key: values[0].size for key, values in result.items() if values.shape[:1] == frames.shape}
        sizes.update(sizes or found)
        if found != sizes or len(found) < len(result):
            shapes = {key: values.shape for key, values in result.items()}
            raise LbmError(
                f"{where}: for an episode of {len(frames)} steps it returned {shapes}. Return the same features for "
                "every episode, with a row for each step."
            )
        return {key: values.reshape(len(frames), -1) for key, values in result.items()}

    columns.derive([function_name, code_digest(path)], compute)
