"""What a mixture's files alone say of its batches. No dataset is opened."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np
from jaxtyping import Float

from lbm_jax.data import mixture
from lbm_jax.data.mixture_spec import Node, load_mixture, phase_shares
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.io.schema import load_yaml
from lbm_jax.robot.layout import Layout


@dataclasses.dataclass(frozen=True)
class Outline:
    """Describes a mixture's layout, and how many cameras its samples have in each phase.

    Where sampling weights depend on dataset sizes, it assumes that the sources with most cameras get every sample.
    """

    layout: Layout
    phase_starts: tuple[int, ...]
    at_least: Float[np.ndarray, "phases counts"]  # The share of samples that have 0, 1, 2, ... cameras or more.

    @classmethod
    def of(cls, name: str, drop: frozenset[str] = frozenset()) -> Self:
        """Reads the outline of the mixture `name`, without the entries in `drop`."""
        tree = load_mixture(name).dropping(drop)
        specs = {path: load_yaml(path, SourceSpec) for path in tree.sources().values()}
        robots = [spec.load_embodiment(path) for path, spec in specs.items()]
        cameras = {path.stem: len(spec.cameras) for path, spec in specs.items()}
        at_least = np.array([_at_least(tree, cameras, step) for step in tree.phase_starts()])
        tree.check_drawable(at_least[:, 0])
        return cls(Layout.of(list({robot.name: robot for robot in robots}.values())), tree.phase_starts(), at_least)

    @property
    def most_cameras(self) -> int:
        return max(1, self.at_least.shape[1] - 1)

    def mean_cameras(self, steps: int) -> float:
        """Returns the mean number of cameras per sample, over a run of so many steps."""
        return float(phase_shares(self.phase_starts, steps) @ self.at_least[:, 1:].sum(axis=1))

    def image_capacity(self, size: int, shards: int) -> int:
        """Returns the image capacity that each shard of a batch of `size` needs, in the most demanding phase."""
        exactly = -np.diff(self.at_least, append=0)
        counts = np.arange(self.at_least.shape[1])
        return max(mixture.image_capacity(phase, counts, size, shards) for phase in exactly)


def _at_least(node: Node, cameras: Mapping[str, int], step: int) -> Float[np.ndarray, " counts"]:
    """Returns the share of a node's samples with at least 0, 1, 2, ... cameras, or zeros if it draws none at `step`."""
    if not node.entries:
        return (np.arange(max(cameras.values()) + 1) <= cameras[node.path.stem]).astype(float)
    inner = np.array([_at_least(each, cameras, step) for _, each in node.entries])
    weights = np.array([entry.weight_at(step) for entry, _ in node.entries]) * (inner[:, 0] > 0)
    if node.size_exponent:
        return inner[weights > 0].max(axis=0, initial=0)
    return (weights[:, None] / (weights.sum() or 1) * inner).sum(axis=0)
