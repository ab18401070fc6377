"""A mixture file: sources and other mixtures, with weights that may change at given steps."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pydantic
from jaxtyping import Float

from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import builtin
from lbm_jax.io.schema import Document, Schema, has_key, load_yaml

MAX_NESTING = 8
MAX_ENTRIES = 1000  # With nested mixtures expanded.

Weight = Annotated[float, pydantic.Field(ge=0, le=1e12)]


class Entry(Schema):
    """Names one source or nested mixture, with its weight."""

    source: str | None = None
    mixture: str | None = None
    weight: Weight = 1.0
    # The weight from each of these steps on.
    schedule: dict[Annotated[int, pydantic.Field(gt=0, lt=2**31)], Weight] = pydantic.Field(default={})

    @pydantic.model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.source is None) == (self.mixture is None):
            raise ValueError("give either 'source' or 'mixture'")
        return self

    def weight_at(self, step: int) -> float:
        """Returns the weight that the schedule gives at a training step."""
        return self.schedule.get(max((start for start in self.schedule if start <= step), default=0), self.weight)


class MixtureSpec(Document):
    """Holds a mixture file. Each weight is multiplied by its entry's frame count to the power `size_exponent`."""

    description: str = ""
    sources: tuple[Entry, ...] = pydantic.Field(min_length=1)
    size_exponent: float = pydantic.Field(default=0.0, ge=0, le=2)

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        for step in sorted({0}.union(*(entry.schedule for entry in self.sources))):
            if not any(entry.weight_at(step) for entry in self.sources):
                raise ValueError(
                    f"sources: every weight is zero{f' from step {step}' * bool(step)}. Raise at least one"
                )
        return self


@dataclasses.dataclass(frozen=True)
class Node:
    """Represents a mixture with its entries, or a source with none."""

    path: Path
    size_exponent: float = 0
    entries: tuple[tuple[Entry, "Node"], ...] = ()

    def walk(self) -> Iterator["Node"]:
        """Yields this node and all its descendants, depth first."""
        yield self
        for _, node in self.entries:
            yield from node.walk()

    def sources(self) -> dict[str, Path]:
        """Returns the sources' files by name, in order of appearance."""
        return {node.path.stem: node.path for node in self.walk() if not node.entries}

    def phase_starts(self) -> tuple[int, ...]:
        """Returns step 0 and every step at which a weight changes, in order."""
        return tuple(sorted({0}.union(*(entry.schedule for node in self.walk() for entry, _ in node.entries))))

    def check_drawable(self, totals: Iterable[float]) -> None:
        """Checks that no phase's total probability is zero, which only dropping sources can cause."""
        if not all(totals):
            raise LbmError(f"{self.path}: without what is dropped, every weight is zero at some step. Raise one.")

    def fixed_at(self, step: int) -> "Node":
        """Returns the mixture with that step's weights throughout."""
        entries = tuple(
            (entry.model_copy(update={"weight": entry.weight_at(step), "schedule": {}}), node.fixed_at(step))
            for entry, node in self.entries
        )
        return dataclasses.replace(self, entries=entries)

    def dropping(self, names: frozenset[str]) -> "Node":
        """Returns the mixture without the entries that `--drop` names.

        Raises if one is unknown or no source is left.
        """
        members = {node.path.stem for node in list(self.walk())[1:]}
        for name in sorted(names - members):
            raise LbmError(f"--drop: {self.path} has no '{name}'. {suggest(name, members)}")
        if not (left := self.without(names)):
            raise LbmError(f"--drop: no source of {self.path} is left. Drop fewer.")
        return left

    def without(self, names: frozenset[str]) -> "Node | None":
        """Returns the mixture without the named entries, or None if no source is left."""
        left = [(entry, node.without(names)) for entry, node in self.entries if node.path.stem not in names]
        entries = tuple((entry, node) for entry, node in left if node)
        return dataclasses.replace(self, entries=entries) if entries or not self.entries else None


def phase_shares(starts: Sequence[int], steps: int) -> Float[np.ndarray, " phases"]:
    """Returns the share of a run's steps that falls in each phase."""
    steps = steps or 1
    return np.diff(np.minimum([*starts, steps], steps)) / steps


def load_mixture(name: str) -> Node:
    """Reads a mixture by its built-in name or path. A robot's file is a mixture of one."""
    return _with_distinct_names(_load(builtin.find("mixture", name), (), iter(range(MAX_ENTRIES))))


def mixture_around(source: Path, others: Node | None = None, share: float = 0) -> Node:
    """Returns a mixture of one source, with `share` of the samples from `others`."""
    entries = [(Entry(source=str(source), weight=1 - share), Node(source))]
    if others:
        entries.append((Entry(mixture=str(others.path), weight=share), others))
    return _with_distinct_names(Node(source, entries=tuple(entries)))


def _with_distinct_names(tree: Node) -> Node:
    files = tree.sources()
    for node in tree.walk():
        if not node.entries and node.path.resolve() != files[node.path.stem].resolve():
            raise LbmError(f"{tree.path}: {node.path} and {files[node.path.stem]} have the same name. Rename one.")
    return tree


def _load(path: Path, parents: tuple[Path, ...], budget: Iterator[Any]) -> Node:
    if path.resolve() in parents or len(parents) >= MAX_NESTING:
        raise LbmError(f"{path} contains itself, or lies more than {MAX_NESTING} mixtures deep. Flatten the mixture.")
    if not has_key(path, "sources") and any(has_key(path, key) for key in ("dataset", "embodiment")):
        return mixture_around(path)
    spec = load_yaml(path, MixtureSpec)
    entries = []
    for entry in spec.sources:
        if next(budget, None) is None:
            raise LbmError(f"{path}: sources: the whole mixture has more than {MAX_ENTRIES} entries. Use fewer.")
        if entry.source is not None:
            node = Node(builtin.find("source", entry.source, named_in=path))
        else:
            inner = builtin.find("mixture", entry.mixture or "", named_in=path)
            node = _load(inner, (*parents, path.resolve()), budget)
        entries.append((entry, node))
    names = [node.path.stem for _, node in entries if not node.entries]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise LbmError(f"{path}: sources: two are named '{repeated[0]}'. Remove one, or rename its file.")
    return Node(path, spec.size_exponent, tuple(entries))
