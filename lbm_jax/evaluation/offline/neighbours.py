"""A nearest-neighbour baseline that sees the policy's states, and no image or instruction."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.distance import cdist

from lbm_jax.data.sources.selection import Subset
from lbm_jax.data.sources.source import Source
from lbm_jax.robot import representation
from lbm_jax.robot.embodiment import ActionField, Embodiment
from lbm_jax.robot.metrics import mean_distances, overall_weights

MAX_FRAMES = 50_000  # Of the training frames, evenly spaced. It bounds the time and memory.

_COUNTS = (1, 3, 10, 30, 100, 300)
_HISTORY_WEIGHTS = (0.0, 0.3, 1.0)
_TUNING_FRAMES = 256
_TUNING_STEPS = 4  # Evenly spaced over the chunk.
_BLOCK = 32  # Queries at once.


class Metric(NamedTuple):
    """Says how the distance between two frames' states is measured."""

    by_column: bool  # Each column is scaled by its own spread, or else by that of all fields of its kind and unit.
    history_weight: float  # Of the changes since the earlier states, which are scaled alike.


@dataclasses.dataclass(frozen=True)
class Choice:
    """Says how one field is predicted."""

    count: int  # The prediction is the median of this many neighbours.
    relative_to: str | None  # The state field that their chunks are moved along with.


class Neighbours:
    """Predicts the median chunk of the training frames with the nearest states.

    The metric and each field's `Choice` are those that best predict training frames from the other training episodes.
    """

    def __init__(self, source: Source, history_steps: Sequence[int], steps: int) -> None:
        self._source = source
        self._robot = source.embodiment
        self._history_steps = history_steps
        self._steps = steps
        self._frames = evenly_spaced(source, "training", MAX_FRAMES)
        self._features = self._read_features(self._frames)
        self.weights = overall_weights(self._robot, source.chunks(self._frames, 1).actions[:, 0])
        self.metric, self.choices = self._tune()

    def predict(self, frames: Int[np.ndarray, " batch"]) -> Float[np.ndarray, "batch steps action"]:
        """Returns the predicted action chunk for each frame."""
        most = max(choice.count for choice in self.choices.values())
        nearest = self._nearest(self._read_features(frames), self.metric, most)
        chunks = []
        for own_state, places in zip(self._source.chunks(frames, 1).state, nearest, strict=True):
            states, actions, _ = self._source.chunks(self._frames[places], self._steps)
            parts = []
            for field in self._robot.action:
                choice = self.choices[field.name]
                alone = _alone(self._robot, field, choice.relative_to)
                values = actions[: choice.count, :, self._robot.action_columns[field.name]]
                median = np.median(representation.represent_actions(alone, values, states[: choice.count]), axis=0)
                parts.append(representation.restore_actions(alone, median[None], own_state[None])[0])
            chunks.append(np.concatenate(parts, axis=-1))
        return np.array(chunks)

    def _read_features(self, frames: Int[np.ndarray, " batch"]) -> Float[np.ndarray, "batch frames state"]:
        """Reads the state, and then its change since each earlier one. That is 0 before an episode's start."""
        now = representation.represent_state(self._robot, self._source.chunks(frames, 1).state)[:, None]
        if not self._history_steps:
            return now
        history = self._source.history(frames, self._history_steps)
        changes = now - representation.represent_state(self._robot, history.states)
        return np.concatenate([now, changes * history.known[..., None]], axis=1)

    def _nearest(
        self,
        features: Float[np.ndarray, "batch frames state"],
        metric: Metric,
        count: int,
        avoided: Int[np.ndarray, " batch"] | None = None,
    ) -> Int[np.ndarray, "batch count"]:
        """Returns the positions of the nearest training frames, in order, outside each query's `avoided` episode."""
        scale = self._scale(metric)
        queries, known = ((each * scale).reshape(len(each), scale.size) for each in (features, self._features))
        episodes = self._source.index.episode_of(self._frames)
        # Equal states would otherwise all find the first episode's frames.
        shuffled = np.random.default_rng(0).permutation(len(known))
        known = known[shuffled].astype(np.float64)
        found = []
        for rows in _blocks(len(queries), _BLOCK):
            apart = cdist(queries[rows], known, "sqeuclidean")
            if avoided is not None:
                apart[avoided[rows, None] == episodes[shuffled]] = np.inf
            closest = np.argpartition(apart, count - 1, axis=1)[:, :count]
            order = np.argsort(np.take_along_axis(apart, closest, axis=1), axis=1)
            found.append(shuffled[np.take_along_axis(closest, order, axis=1)])
        return np.concatenate(found)

    def _scale(self, metric: Metric) -> Float[np.ndarray, "frames state"]:
        variance = self._features.var(axis=0, dtype=np.float64)
        if not metric.by_column:
            kinds = [f"{field.kind} {field.units}" for field in self._robot.state for _ in range(field.encoded_size)]
            for kind in set(kinds):
                alike = np.array(kinds) == kind
                variance[:, alike] = variance[:, alike].mean(axis=1, keepdims=True)
        scale = 1 / np.sqrt(np.where(variance > 1e-12, variance, np.inf))
        scale[1:] *= metric.history_weight
        return scale

    def _tune(self) -> tuple[Metric, dict[str, Choice]]:
        episodes = self._source.index.episode_of(self._frames)
        others = len(episodes) - np.unique(episodes, return_counts=True)[1].max()
        counts = [count for count in _COUNTS if count <= max(others, 1)]
        queries = np.unique(np.linspace(0, len(episodes) - 1, _TUNING_FRAMES).astype(int))
        weights = _HISTORY_WEIGHTS if self._history_steps else (0.0,)
        metrics = list(itertools.starmap(Metric, itertools.product((False, True), weights)))
        nearest = [self._nearest(self._features[queries], each, counts[-1], episodes[queries]) for each in metrics]
        states, actions, recorded = self._read_some_steps()

        totals = dict.fromkeys(metrics, 0.0)
        choices: dict[Metric, dict[str, Choice]] = {metric: {} for metric in metrics}
        for field in self._robot.action:
            values = actions[..., self._robot.action_columns[field.name]]
            errors: dict[Metric, dict[Choice, float]] = {metric: {} for metric in metrics}
            for anchor in _anchors(self._robot, field):
                alone = _alone(self._robot, field, anchor)
                encoded = representation.represent_actions(alone, values, states)
                for (metric, places), count in itertools.product(zip(metrics, nearest, strict=True), counts):
                    medians = [
                        np.median(encoded[places[rows, :count]], axis=1) for rows in _blocks(len(places), _BLOCK)
                    ]
                    predicted = representation.restore_actions(alone, np.concatenate(medians), states[queries])
                    found = mean_distances(alone, values[queries], predicted, recorded[queries])
                    errors[metric][Choice(count, anchor)] = sum(self.weights[part] * found[part] for part in found)
            for metric, by_choice in errors.items():
                choices[metric][field.name] = min(by_choice, key=by_choice.__getitem__)
                totals[metric] += min(by_choice.values())
        best = min(totals, key=totals.__getitem__)
        return best, choices[best]

    def _read_some_steps(self) -> list[np.ndarray]:
        """Reads the training frames' states, and a few steps of their chunks with whether each was recorded."""
        steps = np.unique(((np.arange(_TUNING_STEPS) + 0.5) * self._steps / _TUNING_STEPS).astype(int))
        blocks = []
        for rows in _blocks(len(self._frames), 1024):
            states, actions, recorded = self._source.chunks(self._frames[rows], self._steps)
            # An episode may be shorter than the first of these steps, and something must count.
            blocks.append((states, actions[:, steps], recorded[:, steps] | (steps == steps[0])))
        return [np.concatenate(part) for part in zip(*blocks, strict=True)]


def evenly_spaced(source: Source, subset: Subset, most: int) -> Int[np.ndarray, " frames"]:
    """Returns up to `most` evenly spaced frames of a subset, from its first to its last."""
    total = source.frame_count(subset)
    return source.selection.frames(subset, np.linspace(0, total - 1, min(most, total)).round().astype(int))


def _anchors(robot: Embodiment, field: ActionField) -> list[str | None]:
    """Lists None, and the state field that an action field most plausibly follows, if there is one."""
    is_pose = field.kind == "pose"
    fitting = [
        each.name for each in robot.state if (each.kind == "pose", each.encoded_size) == (is_pose, field.encoded_size)
    ]
    named = [name for name in (field.relative_to, field.holds_by, field.name) if name in fitting]
    return [None] if field.kind == "delta_pose" else [None, *(named or fitting)[:1]]


def _alone(robot: Embodiment, field: ActionField, anchor: str | None) -> Embodiment:
    """Returns the robot with only that action field, which is relative to `anchor`."""
    return robot.model_copy(update={"action": (field.model_copy(update={"relative_to": anchor}),)})


def _blocks(total: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, total, size))
