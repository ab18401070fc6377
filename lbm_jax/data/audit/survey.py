"""One pass over every frame of a source's index, and the findings that need it. It decodes no picture."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from lbm_jax.data.audit import findings
from lbm_jax.data.audit.dead import dead_dimensions
from lbm_jax.data.audit.findings import Finding
from lbm_jax.data.audit.sample import Steps, every_step, numbers
from lbm_jax.data.frames import Source
from lbm_jax.data.source import Idle

_FROZEN_SECONDS = 1.0
_IDLE_SHARE, _IDLE_SECONDS = 0.02, 5  # Of all frames, or in one episode. Less is the ordinary pauses of an operator.


class Survey:
    def __init__(self, source: Source) -> None:
        self._source, self._rate = source, source.rate_hz
        self._rule = source.spec.drop_idle or Idle()
        width = source.embodiment.state_size + source.embodiment.action_size
        self._instructions = source.instructions()
        self.texts, self.text_frames = self._instructions.texts, np.zeros(len(self._instructions.texts), int)
        self.lowest, self.highest = np.full(width, np.inf), np.full(width, -np.inf)  # The state, then the action.
        self.frozen: dict[str, list[int]] = {camera: [] for camera in source.spec.cameras}
        self._non_finite: list[int] = []
        self._silent: list[int] = []
        self._idle: dict[int, int] = {}  # Frames by episode.
        self._frames = 0
        for steps in every_step(source):
            self._add(steps)

    def findings(self) -> Iterator[Finding]:
        source = self._source
        if self._non_finite:
            found = numbers(source, np.array(self._non_finite))
            where, fix = findings.name_episodes(source, found), findings.exclude(source, found)
            message = f"NaN, infinity or an invalid rotation is in the state or action of {where}."
            yield Finding("non_finite", message, "Training stops at such a value. Leave them out:", fix, found)
        if repairs := source.repairs:
            found = numbers(source, repairs.episodes)
            yield Finding(
                "wild_values",
                f"Wild values ({repairs.total:,}) are in {findings.name_episodes(source, found)}: {repairs.example}.",
                "Training replaces each by the reading before it. If you distrust these episodes, leave them out:",
                findings.exclude(source, found),
                found,
            )
        yield from dead_dimensions(source, *np.split(self.highest - self.lowest, [source.embodiment.state_size]))
        idle = sum(self._idle.values())
        if idle > _IDLE_SHARE * self._frames or max(self._idle.values(), default=0) > _IDLE_SECONDS * self._rate:
            yield Finding(
                "idle",
                f"Nothing moves for over {self._rule.seconds:g} s after {idle:,} frames ({idle / self._frames:.1%}).",
                "A policy that learns them may never start. Draw no sample there:",
                findings.set_key(source, "drop_idle", self._rule.model_dump()),
                numbers(source, np.array(list(self._idle))),
            )
        if self._silent:
            yield self._missing_language()

    def _add(self, steps: Steps) -> None:
        source, finite = self._source, steps.finite
        self._frames += int(steps.kept.sum())
        # A chunk may run through any frame, but a state is read only where one starts, and at the episode's end.
        read = steps.kept | (np.diff(steps.episodes, append=-1) != 0) | ~np.isfinite(steps.action).all(axis=1)
        self._non_finite += np.unique(steps.episodes[~finite & read]).tolist()
        values = np.concatenate([steps.state, steps.action], axis=1)[finite]
        self.lowest = np.minimum(self.lowest, values.min(axis=0, initial=np.inf))
        self.highest = np.maximum(self.highest, values.max(axis=0, initial=-np.inf))

        alternatives = self._instructions.alternatives(steps.frames[steps.kept])
        self.text_frames += np.bincount(alternatives.ravel(), minlength=len(self.texts))
        self._silent += np.unique(steps.episodes[steps.kept][~alternatives.any(axis=1)]).tolist()

        idle = steps.episodes[steps.kept & finite & source.filters.idle_frames(steps.frames, self._rule)]
        self._idle |= dict(zip(*(each.tolist() for each in np.unique(idle, return_counts=True)), strict=True))

        moving = source.filters.moving(steps.frames, self._rule)
        for camera, stored in source.spec.cameras.items():
            checksums = source.index.column(stored.key)[steps.frames, 2]
            starts, lengths = _repeats(checksums, steps.episodes)
            first, last = source.review.bounds(steps.episodes[starts])
            whole = lengths == last + 1 - first
            moves = np.add.reduceat(moving & steps.kept, starts, dtype=int)
            frozen = moves > np.where(whole, 2, max(2, _FROZEN_SECONDS * self._rate))
            self.frozen[camera] += np.unique(steps.episodes[starts[frozen]]).tolist()

    def _missing_language(self) -> Finding:
        source = self._source
        features = source.index.split.episode_features | source.index.split.step_features
        unused = [
            key
            for key, feature in features.items()
            if feature.kind == "text" and not feature.ragged and key not in source.spec.language
            if any(word in key.lower() for word in ("instruction", "language", "prompt", "task"))
            if any(source.index.texts(key)[row].strip() for row in source.index.used_texts(key)[:2])
        ]
        if unused:
            advice, fix = (
                "The dataset has more text:",
                findings.set_key(source, "language", [*source.spec.language, *unused]),
            )
        else:
            advice = "They train without one. If they share a task, name it:"
            fix = findings.set_key(source, "instructions", ["what the robot does"])
        message = f"Frames in {len(self._silent):,} episode{'s' * (len(self._silent) > 1)} have no instruction."
        return Finding("missing_language", message, advice, fix, numbers(source, np.array(self._silent)))


def _repeats(
    checksums: Int[np.ndarray, " frames"], episodes: Int[np.ndarray, " frames"]
) -> tuple[Int[np.ndarray, " runs"], Int[np.ndarray, " runs"]]:
    """The starts and lengths of the runs of one and the same picture."""
    starts = np.flatnonzero((np.diff(checksums, prepend=-1) != 0) | (np.diff(episodes, prepend=-1) != 0))
    return starts, np.diff(starts, append=len(checksums))
