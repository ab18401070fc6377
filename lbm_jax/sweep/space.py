"""The mixtures and configs that a sweep may try."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pydantic
from jaxtyping import Float

from lbm_jax.data.mixture_spec import Node
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io.schema import Key, Schema
from lbm_jax.sweep.spec import Bounds, Range

OTHERS = "others"  # The group of the sources that no other has.
# The labels of candidates that depend on earlier results.
OPTIMUM = "optimum"
SUGGESTED = "suggested"

_TOLERANCE = 1e-6
_TRACE = 1e-9  # Of a weight, so that a group can take what the others' bounds leave.


class Candidate(Schema):
    """Holds one point of the search space: the groups' shares, and any changes to the config."""

    label: str
    shares: dict[str, float]  # By group.
    keys: dict[str, Any] = pydantic.Field({})  # Of the config.


@dataclasses.dataclass(frozen=True)
class Space:
    """Describes the shares and config keys that a sweep may vary.

    Within a group, sources keep the proportions that they have in the baseline.
    """

    groups: dict[str, Bounds]
    sources: tuple[str, ...]
    parts: Float[np.ndarray, "groups sources"]  # Each row adds up to 1.
    base_shares: Float[np.ndarray, " groups"]
    keys: dict[str, Range]
    base_values: dict[str, Any]  # Of the keys.

    @classmethod
    def of(
        cls,
        where: Key,
        groups: Mapping[str, Bounds],
        tree: Node,
        baseline: Mapping[str, float],
        keys: Mapping[str, Range],
        base_values: Mapping[str, Any],
    ) -> Self:
        """Builds the space and checks its bounds. `baseline` has each source's probability."""
        owners = _owners(where, groups, tree)
        owner = [owners.get(name, OTHERS) for name in baseline]
        groups = (
            {**groups, OTHERS: groups.get(OTHERS, Bounds())}
            if OTHERS in owner
            else {name: groups[name] for name in groups if name != OTHERS}
        )
        for key, total in (
            ("min", sum(each.min for each in groups.values())),
            ("max", sum(each.max for each in groups.values())),
        ):
            if (total - 1) * (1 if key == "min" else -1) > _TOLERANCE:
                remedy = "Lower" if key == "min" else "Raise"
                raise LbmError(f"{where}: each group's '{key}' adds up to {total:g}, and shares to 1. {remedy} some.")
        members = np.equal.outer(list(groups), owner)
        probabilities = np.array(list(baseline.values()))
        shares = members @ probabilities
        parts = members * np.where(shares[:, None] > 0, probabilities, 1)
        parts /= parts.sum(axis=1, keepdims=True)
        return cls(groups, tuple(baseline), parts, shares, dict(keys), dict(base_values))

    @property
    def low(self) -> Float[np.ndarray, " groups"]:
        """Returns each group's lower bound."""
        return np.array([each.min for each in self.groups.values()])

    @property
    def high(self) -> Float[np.ndarray, " groups"]:
        """Returns each group's upper bound."""
        return np.array([each.max for each in self.groups.values()])

    @property
    def dimensions(self) -> int:
        """Returns the number of free shares and keys."""
        is_pinned = min(1 - self.low.sum(), self.high.sum() - 1) < _TOLERANCE
        return (0 if is_pinned else int((self.low < self.high).sum()) - 1) + len(self.keys)

    @property
    def baseline(self) -> Candidate:
        """Returns the starting mixture as a candidate. It may lie outside the bounds."""
        return self.candidate("baseline", self.base_shares)

    def candidate(
        self, label: str, shares: Float[np.ndarray, " groups"], keys: Mapping[str, Any] | None = None
    ) -> Candidate:
        """Builds a candidate from an array of shares, in the order of the groups."""
        return Candidate(
            label=label, shares=dict(zip(self.groups, shares.tolist(), strict=True)), keys=dict(keys or {})
        )

    def shares(self, candidate: Candidate) -> Float[np.ndarray, " groups"]:
        """Returns a candidate's shares as an array, in the order of the groups."""
        return np.array([candidate.shares[name] for name in self.groups])

    def weights(self, candidate: Candidate) -> dict[str, float]:
        """Returns every source's probability, zeros included."""
        return dict(zip(self.sources, (self.shares(candidate) @ self.parts).tolist(), strict=True))

    def allows(self, candidate: Candidate) -> bool:
        """Tells whether a candidate's shares are within the bounds."""
        shares = self.shares(candidate)
        return bool((np.abs(shares - shares.clip(self.low, self.high)) <= _TOLERANCE).all())

    def reach(self, group: str) -> tuple[float, float]:
        """Returns a group's least and greatest share, given the others' bounds too."""
        own = self.groups[group]
        least, most = np.round([1 - self.high.sum() + own.max, 1 - self.low.sum() + own.min], 9).clip(own.min, own.max)
        return float(least), float(most)

    def bounded(self, weights: Float[np.ndarray, "*rows groups"]) -> Float[np.ndarray, "*rows groups"]:
        """Returns shares in the proportions of `weights`, except where a bound clips them."""
        return _scaled(weights, self.low, self.high)

    def completed(self, fixed: Mapping[str, float]) -> Float[np.ndarray, " groups"] | None:
        """Returns shares with the `fixed` ones set and the rest split as in the baseline, or None if out of bounds."""
        low, high = (
            np.array([fixed.get(*pair) for pair in zip(self.groups, each, strict=True)])
            for each in (self.low, self.high)
        )
        if max(low.sum() - 1, 1 - high.sum(), *(self.low - low), *(high - self.high)) > _TOLERANCE:
            return None
        return _scaled(self.base_shares, low, high)

    def moved(self, group: str, share: float) -> Float[np.ndarray, " groups"]:
        """Returns the baseline's shares with one group moved to `share`, which must be within its `reach`."""
        shares = self.completed({group: share})
        assert shares is not None
        return shares

    def draw_shares(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count groups"]:
        """Draws shares from Dirichlets, as in RegMix: some near the middle, and some nearly all on one group."""
        centre = (self.base_shares + 1 / len(self.groups)) / 2  # So that a small group is also tried large.
        concentration = len(self.groups) * np.exp(rng.uniform(math.log(0.3), math.log(3), (count, 1)))
        return self.bounded(rng.gamma(concentration * centre))

    def key_value(self, key: str, place: float) -> Any:
        """Returns a config key's value at `place`, which runs from 0 to 1 over its range."""
        span = self.keys[key]
        if span.min is None or span.max is None:
            return span.values[min(int(place * len(span.values)), len(span.values) - 1)]
        value = span.min * (span.max / span.min) ** place if span.log else span.min + place * (span.max - span.min)
        value = min(max(float(f"{value:.4g}"), span.min), span.max)
        return round(value) if isinstance(self.base_values[key], int) else value

    def most_of(self, chosen: Float[np.ndarray, " sources"]) -> Float[np.ndarray, " sources"]:
        """Returns the allowed probabilities that give most to the sources that are marked with 1."""
        shares = self.low
        for group in np.argsort(-self.parts @ chosen, kind="stable"):
            shares[group] = min(self.high[group], shares[group] + max(0, 1 - shares.sum()))
        return shares @ self.parts


def _owners(where: Key, groups: Mapping[str, Bounds], tree: Node) -> dict[str, str]:
    """Returns each named source's group."""
    nodes = {node.path.stem: node for node in list(tree.walk())[1:]}
    owners = dict[str, str]()
    for group, bounds in groups.items():
        for name in bounds.sources or [group] * (group != OTHERS or group in nodes):
            if name not in nodes:
                raise LbmError(f"{where / group}: the mixture has no '{name}'. {suggest(name, nodes)}")
            for source in nodes[name].sources():
                if owners.setdefault(source, group) != group:
                    raise LbmError(f"{where / group}: '{source}' is in '{owners[source]}' too. Keep it in one group.")
    return owners


def _scaled(
    weights: Float[np.ndarray, "*rows groups"], low: Float[np.ndarray, " groups"], high: Float[np.ndarray, " groups"]
) -> Float[np.ndarray, "*rows groups"]:
    """Bisects for the factor at which the clipped weights add up to 1."""
    weights = weights / np.maximum(weights.max(axis=-1, keepdims=True), 1e-300) + _TRACE
    least = np.full_like(weights[..., :1], -60)
    most = np.full_like(weights[..., :1], 30)
    for _ in range(60):
        middle = (least + most) / 2
        over = (weights * np.exp(middle)).clip(low, high).sum(axis=-1, keepdims=True) >= 1 - 1e-12
        least = np.where(over, least, middle)
        most = np.where(over, middle, most)
    return (weights * np.exp(most)).round(7).clip(low, high)
