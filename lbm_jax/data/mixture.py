"""An opened mixture: its sources, their probabilities at each step, and how many samples each gives to a batch."""

import bisect
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from lbm_jax.data.mixture_spec import Node, load_mixture, phase_shares
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.selection import episode_digests
from lbm_jax.data.sources.source import PlannedSource, Source
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io.schema import load_yaml
from lbm_jax.progress import notice
from lbm_jax.robot.embodiment import Embodiment


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Holds the opened sources, and their probabilities in each phase of the schedule."""

    sources: tuple[Source, ...]
    phase_starts: tuple[int, ...]  # Steps, from 0.
    phases: Float[np.ndarray, "phases sources"]
    dropped: tuple[str, ...] = ()

    @property
    def embodiments(self) -> list[Embodiment]:
        """Returns the robots in order of appearance.

        A weight of zero keeps its robot, so the layout does not depend on the weights.
        """
        return list({source.embodiment.name: source.embodiment for source in self.sources}.values())

    @property
    def cameras(self) -> Int[np.ndarray, " sources"]:
        """Returns each source's number of cameras."""
        return np.array([len(source.spec.cameras) for source in self.sources])

    def probabilities(self, step: int) -> Float[np.ndarray, " sources"]:
        """Returns each source's probability at a training step."""
        return self.phases[bisect.bisect_right(self.phase_starts, step) - 1]

    def mean_probabilities(self, steps: int) -> Float[np.ndarray, " sources"]:
        """Returns each source's mean probability over a run of `steps` steps."""
        return phase_shares(self.phase_starts, steps) @ self.phases


def open_mixture(mixture: str | Node, access: Access | None = None) -> Mixture:
    """Opens and indexes the sources of a mixture, given as a name, a path or a tree."""
    whole = load_mixture(mixture) if isinstance(mixture, str) else mixture
    access = access or Access()
    tree = present(whole, access)
    planned = [PlannedSource.load(path, access) for path in tree.sources().values()]
    _check_embodiments(planned)
    sources = _open_apart(planned)
    frames = {source.name: source.frame_count("training") for source in sources}
    starts = tree.phase_starts()
    phases = np.array([_probabilities(tree, frames, step) for step in starts])
    dropped = tuple(name for name in whole.sources() if name not in frames)
    tree.check_drawable(phases.sum(axis=1))
    if dropped:
        shares = ", ".join(f"{name} {share:.4g}" for name, share in zip(frames, phases[0], strict=True))
        notice(f"Dropped {', '.join(dropped)}. The probabilities are now: {shares}.")
    return Mixture(sources, starts, phases, dropped)


def mean_probabilities(tree: Node, steps: int, access: Access) -> dict[str, float]:
    """Returns each source's mean probability over a run. Opens the datasets only if weights depend on their sizes."""
    if any(node.size_exponent for node in tree.walk()):
        mixture = open_mixture(tree, access)
    else:
        starts = tree.phase_starts()
        frames = dict.fromkeys(tree.sources(), 1)
        mixture = Mixture((), starts, np.array([_probabilities(tree, frames, step) for step in starts]))
    tree.check_drawable(mixture.phases.sum(axis=1))
    return dict(zip(tree.sources(), mixture.mean_probabilities(steps).tolist(), strict=True))


def present(whole: Node, access: Access) -> Node:
    """Returns the mixture without its dropped sources, and checks that every other source has its folder."""
    wanted = whole.dropping(access.drop)
    for name in sorted(set(access.datasets) - set(whole.sources())):
        raise LbmError(f"--dataset: {whole.path} has no '{name}'. {suggest(name, whole.sources())}")
    found = {name: access.find(path, load_yaml(path, SourceSpec).dataset) for name, path in wanted.sources().items()}
    missing = {name: message for name, message in found.items() if isinstance(message, str)}
    tree = wanted.without(frozenset(missing))
    if not tree or (missing and not access.drop_missing):
        first, *others = missing
        also = f" Also missing: {', '.join(others)}." if others else ""
        raise LbmError(
            f"{missing[first]}{also}{' To go without, pass --drop SOURCE or --drop-missing.' if tree else ''}"
        )
    return tree


def _open_apart(planned: Sequence[PlannedSource]) -> tuple[Source, ...]:
    """Opens the sources so that none trains on a copy of an episode that another holds out."""
    sources = list(map(Source, planned))
    digests = {
        number: episode_digests(source.index, source.spec)
        for number, source in enumerate(sources)
        if source.spec.group_duplicates and len(sources) > 1
    }
    held = {each for n in digests for each in digests[n][sources[n].selection.episodes("held_out")].tolist() if each}
    for number, own in digests.items():
        if shared := held.intersection(own[sources[number].selection.episodes("training")].tolist()):
            sources[number] = Source(planned[number], shared)
    return tuple(sources)


def _check_embodiments(sources: Sequence[PlannedSource]) -> None:
    first_with: dict[str, PlannedSource] = {}
    for source in sources:
        first = first_with.setdefault(source.embodiment.name, source)
        if first.embodiment != source.embodiment:
            raise LbmError(
                f"{first.path} and {source.path} use different embodiments that are both named "
                f"'{source.embodiment.name}'. Change 'name' in one of them."
            )


def _probabilities(node: Node, frames: Mapping[str, int], step: int) -> Float[np.ndarray, " sources"]:
    """Returns each source's probability at `step`, or all zeros if the node has none to draw.

    A nested mixture shares its weight among its own sources.
    """
    if not node.entries:
        return np.array([name == node.path.stem for name in frames], float)
    inner = np.array([_probabilities(each, frames, step) for _, each in node.entries])
    sizes = np.array([sum(frames[name] for name in each.sources()) for _, each in node.entries], float)
    weights = np.array([entry.weight_at(step) for entry, _ in node.entries]) * sizes**node.size_exponent
    weights *= inner.any(axis=1)
    return weights / (weights.sum() or 1) @ inner


def preview(mixture: Mixture, steps: int, batch_size: int) -> dict[str, Any]:
    """Summarises what a run would draw from each source. A source's `probability` is its mean over the run."""
    sources = {
        source.name: {
            "embodiment": source.embodiment.name,
            "checked": source.spec.checked,
            "probability": mean,
            "schedule": dict(zip(mixture.phase_starts, phases, strict=True)),
            "episodes": source.episode_count("training"),
            "frames": source.frame_count("training"),
            "held_out_frames": source.frame_count("held_out"),
            "filtered_frames": source.selection.filtered_frames,
            "epochs": mean * steps * batch_size / source.frame_count("training"),
        }
        for source, mean, phases in zip(
            mixture.sources, mixture.mean_probabilities(steps).tolist(), mixture.phases.T.tolist(), strict=True
        )
    }
    return {"steps": steps, "batch_size": batch_size, "sources": sources, "dropped": list(mixture.dropped)}


def draw_sources(
    probabilities: Float[np.ndarray, " sources"], cameras: Int[np.ndarray, " sources"], size: int, offset: float
) -> Int[np.ndarray, " size"]:
    """Draws each sample's source by systematic sampling from one uniform `offset` in [0, 1).

    Each count is within one of its expectation.

    Sources with more cameras come first. The count of all those with at least k cameras is then also within one of its
    expectation, which `image_capacity` relies on.
    """
    order = np.argsort(-cameras, kind="stable")
    order = order[probabilities[order] > 0]
    edges = source_spans(probabilities, cameras, size)[order[:-1], 1]
    return order[np.searchsorted(edges, np.arange(size) + offset, side="right")]


def source_spans(
    probabilities: Float[np.ndarray, " sources"], cameras: Int[np.ndarray, " sources"], size: int
) -> Float[np.ndarray, "sources 2"]:
    """Returns where each source's stretch of a batch starts and ends. A place in two stretches has either source."""
    order = np.argsort(-cameras, kind="stable")
    edges = np.cumsum([0, *probabilities[order]]) * size
    return np.column_stack([edges[:-1], edges[1:]])[np.argsort(order)]


def deal(size: int, shards: int) -> Int[np.ndarray, " size"]:
    """Returns each row's place in the draw. Shards take turns, and so get nearly equal numbers of images."""
    return np.arange(size).reshape(-1, shards).T.ravel()


def image_capacity(
    probabilities: Float[np.ndarray, "*cases sources"], cameras: Int[np.ndarray, " sources"], size: int, shards: int
) -> int:
    """Returns the most images that any shard can be dealt. It is at least 1, so that the arrays are never empty.

    Of several cases, each number of cameras takes its worst.
    """
    capacity = 0
    cases = np.atleast_2d(probabilities)
    for count in range(1, cameras[cases.any(axis=0)].max() + 1):
        samples = min(size, int(size * cases[:, cameras >= count].sum(axis=1).max() + 1e-6) + 1)
        capacity += -(-samples // shards)
    return max(capacity, 1)
