"""Which of a model's weights training changes."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from lbm_jax.model.params import Weights


@dataclasses.dataclass(frozen=True)
class Partition:
    """By path. An array that is named in none of these is trained whole."""

    fixed: frozenset[str] = frozenset()
    rows: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)  # Only these rows are trained.
    ranks: Mapping[str, int] = dataclasses.field(default_factory=dict)  # A product of two thin matrices is added.

    def frozen(self, weights: Weights) -> Weights:
        return {path: each for path, each in weights.items() if path in {*self.fixed, *self.rows, *self.ranks}}

    def trained(self, weights: Weights, seed: int) -> Weights:
        """At the start, where `join` gives `weights` again."""
        trained = {path: each for path, each in weights.items() if path not in {*self.fixed, *self.ranks}}
        trained |= {path: weights[path][np.array(rows)] for path, rows in self.rows.items()}
        for number, (path, rank) in enumerate(self.ranks.items()):
            *layers, inputs, outputs = weights[path].shape
            key = jax.random.fold_in(jax.random.key(seed), number)
            trained[f"{path}/down"] = jax.random.normal(key, (*layers, inputs, rank)) * inputs**-0.5
            trained[f"{path}/up"] = jnp.zeros((*layers, rank, outputs))
        return trained

    def join(self, trained: Weights, frozen: Weights) -> Weights:
        """The model's own weights, with LoRA's products merged into them."""
        weights = frozen | trained
        for path, rows in self.rows.items():
            weights[path] = frozen[path].at[np.array(rows)].set(trained[path])
        for path in self.ranks:
            weights[path] = frozen[path] + weights.pop(f"{path}/down") @ weights.pop(f"{path}/up")
        return weights


ALL_TRAINED = Partition()
