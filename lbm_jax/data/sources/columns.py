"""A source's numeric columns: those of its index, and those computed from them an episode at a time and cached."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float, Int

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.index import Index
from lbm_jax.data.datasets.table import Rows, Table
from lbm_jax.data.sources.curation import Review
from lbm_jax.errors import LbmError, in_users_code
from lbm_jax.io import atomic, cache, plugins
from lbm_jax.io.plugins import code_digest

VALUE_KEY = "value"
ADVANTAGE_KEY = "advantage"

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


def save_values(
    path: Path,
    index: Index,
    frames: Int[np.ndarray, " frames"],
    values: Float[np.ndarray, " frames"],
    advantages: Float[np.ndarray, " frames"],
) -> None:
    """Writes the file that a source names as `values`. The index's other frames get the lowest of both."""
    total = index.episode_starts[-1]
    arrays = {VALUE_KEY: np.zeros(total, np.float32), ADVANTAGE_KEY: np.full(total, -1, np.float32)}
    arrays[VALUE_KEY][frames] = values
    arrays[ADVANTAGE_KEY][frames] = advantages
    digest = np.frombuffer(index.digest().encode(), np.uint8)
    atomic.write_bytes(path, safetensors.numpy.save(arrays | {"dataset": digest}))


def add_values(columns: Columns, name: str, source: Path) -> None:
    """Adds the columns of a file that `save_values` wrote for this very dataset."""
    path = source.parent / name
    try:
        content = path.read_bytes()
        arrays = safetensors.numpy.load(content)
        values = {key: arrays[key] for key in (VALUE_KEY, ADVANTAGE_KEY)}
        digest = arrays["dataset"].tobytes()
    except (OSError, KeyError, safetensors.SafetensorError):
        raise LbmError(f"{source}: values: {path} is missing or damaged. Restore it, or remove the key.") from None
    if digest != columns.index.digest().encode():
        raise LbmError(
            f"{source}: values: the dataset has changed since {path} was written. Run `lbm improve` in a new --workdir."
        )
    recipe = ["values", hashlib.sha256(content).hexdigest()]
    columns.derive(recipe, lambda frames: {key: each[frames, None] for key, each in values.items()})
