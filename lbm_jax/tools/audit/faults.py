"""Finds faults of the recording itself: dead values, blank cameras, duplicates, and whatever else the index shows."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.datasets.index import Index
from lbm_jax.data.sources.selection import episode_digests, first_copies, held_out_share
from lbm_jax.data.sources.source import Source, open_dataset_of
from lbm_jax.data.sources.spec import FieldMapping, Idle
from lbm_jax.robot.codec import CodecSettings, resize
from lbm_jax.robot.embodiment import Field
from lbm_jax.robot.layout import Part
from lbm_jax.tools.audit import findings
from lbm_jax.tools.audit.findings import Finding, Kind, some
from lbm_jax.tools.audit.sample import SAMPLE_EPISODES, Steps, counterpart, every_step, kept_episodes, numbers, spread

# The range within which a part that is held still may sway.
_SWAY = {"m": 0.05, "mm": 50.0, "rad": 0.2, "deg": 10.0}
_GRIPPER_SWAY = 0.2

_FRAMES = 5  # Of each episode that is decoded.
# Shrinking averages away the noise of sensors and of codecs.
_THUMBNAIL = CodecSettings(horizon=1, image_size=32)
# Levels.
_BLACK = 12
_CHANGE = 2

_FROZEN_SECONDS = 1.0
# Idle frames as a share of all, or idle seconds in one episode. Less is the ordinary pauses of an operator.
_IDLE_SHARE = 0.02
_IDLE_SECONDS = 5


def dead_dimensions(
    source: Source, state_range: Float[np.ndarray, " state"], action_range: Float[np.ndarray, " action"]
) -> Iterator[Finding]:
    """Finds state and action values that never change but should. The ranges are each column's max minus min."""
    embodiment = source.embodiment
    driven = {}
    for field, mapping in findings.declared(source, "action"):
        ranges = action_range[embodiment.action_columns[field.name]]
        constant = _constant(field, ranges)
        if state := counterpart(embodiment, field):
            constant &= _moves(state, state_range[embodiment.state_columns[state.name]], field.size)
            driven[state.name] = _moves(field, ranges, state.size)
        elif field.kind == "pose":
            constant[3:] = False  # Nothing shows that the orientation was meant to change.
        yield from _report(source, "action", field, mapping, constant)
    for field, mapping in findings.declared(source, "state"):
        constant = _constant(field, state_range[embodiment.state_columns[field.name]])
        # One joint of many may well carry no load. A whole field that stands still is a dead sensor.
        constant &= driven.get(field.name, field.kind == "vector" or constant.all())
        yield from _report(source, "state", field, mapping, constant)


def _constant(field: Field, ranges: Float[np.ndarray, " size"]) -> Bool[np.ndarray, " size"]:
    constant = ranges == 0
    if field.kind in ("pose", "gripper"):  # A turn about one axis, or a grasp, leaves some of the values as they are.
        together = slice(3 if field.rotation else 0, None)
        constant[together] = constant[together].all()
    return constant


def _moves(field: Field, ranges: Float[np.ndarray, " size"], size: int) -> Bool[np.ndarray, " other_size"]:
    """Tells, for each of the counterpart's `size` values, whether `field` moves there by more than it may sway."""
    if field.kind == "gripper":
        return np.full(size, ranges.max() > _GRIPPER_SWAY * abs(field.stroke))
    linear, angular = (0, 0) if field.kind == "delta_pose" else (_SWAY.get(field.units or "", 0), _SWAY["rad"])
    return (
        np.append(ranges[:3] > linear, [ranges[3:].max() > angular] * (size - 3)) if field.rotation else ranges > linear
    )


def _report(
    source: Source, part: Part, field: Field, mapping: FieldMapping, constant: Bool[np.ndarray, " size"]
) -> Iterator[Finding]:
    zeros = {place for place, column in enumerate(mapping.columns or ()) if column is None}
    if dead := sorted({*np.flatnonzero(constant).tolist()} - zeros - {*mapping.constant}):
        yield Finding(
            "dead_dimension",
            f"{part}.{field.name} never changes in {some(dead, 'value')} (counted from 0).",
            "If the robot does move there, correct the key or the slice on this line. If it does not, say so:",
            findings.change_mapping(source, part, field.name, constant=sorted({*mapping.constant, *dead})),
        )


def camera_faults(source: Source, repeating: Mapping[str, Sequence[int]]) -> Iterator[Finding]:
    """Finds black and frozen cameras, by decoding a sample of the episodes.

    `repeating` has each camera's episodes with a stretch of identical images.
    """
    sampled = spread(kept_episodes(source), SAMPLE_EPISODES).tolist()
    faults: dict[str, dict[Kind, set[int]]] = {}
    for camera, stored in source.spec.cameras.items():
        black = set()
        frozen = set(repeating[camera])
        for episode in {*sampled, *spread(np.array(repeating[camera], int), SAMPLE_EPISODES).tolist()}:
            frames = source.review.frames_of(episode)
            images = _thumbnails(source, stored.key, spread(frames[source.selection.has(frames)], _FRAMES))
            if (images.max(axis=(1, 2, 3)) < _BLACK).mean() > 0.25:
                black.add(episode)
            elif np.ptp(images, axis=0).max() < _CHANGE < min(len(images), source.filters.moving(frames, Idle()).sum()):
                frozen.add(episode)
        faults[camera] = {"black_camera": black, "frozen_camera": frozen - black}
    working = {
        name: keys if len(keys := each.model_dump(exclude_defaults=True)) > 1 else each.key
        for name, each in source.spec.cameras.items()
        if len(set().union(*faults[name].values()).intersection(sampled)) <= len(sampled) / 2
    }
    for camera, kinds in faults.items():
        for kind, found in kinds.items():
            if not found:
                continue
            listed = numbers(source, np.array(sorted(found)))
            what = "is black" if kind == "black_camera" else "stays the same while the robot moves"
            if camera in working:
                advice = "leave them out:"
                fix = findings.exclude(source, listed)
            else:
                also = "" if isinstance(source.spec.embodiment, str) else ", and remove it from the embodiment's too"
                advice = f"go without this camera{also}:"
                fix = findings.set_key(source, "cameras", working)
            if kind == "black_camera" and camera in source.placeholders.cameras:
                advice = f"Training takes an all-black image for an absent camera. If the camera failed, {advice}"
            where = findings.name_episodes(source, listed)
            yield Finding(kind, f"cameras.{camera} {what} in {where}.", advice[0].upper() + advice[1:], fix, listed)


def _thumbnails(source: Source, key: str, frames: Int[np.ndarray, " frames"]) -> UInt8[np.ndarray, "frames 32 32 3"]:
    samples = read_samples([{key: image} for image in source.index.images(key, frames)])
    return np.array([resize(sample[key], _THUMBNAIL) for sample in samples])


def duplicates(source: Source) -> Iterator[Finding]:
    """Finds repeated episodes, within the source's split and between splits."""
    index = source.index
    spec = source.spec
    episodes = kept_episodes(source)
    episodes = episodes[index.in_split(episodes, spec.split)]
    digests = episode_digests(index, spec)[episodes]
    is_copy = first_copies(digests) != np.arange(len(episodes))
    if is_copy.any():
        found = numbers(source, episodes[is_copy])
        message = f"Earlier episodes are repeated by {source.name_episodes(found)}."
        advice = "They count more than once. Leave them out:"
        yield Finding("duplicate_episodes", message, advice, findings.exclude(source, found), found)
    for name, split in open_dataset_of(source.path, spec, index.split.folder).splits.items():
        if name == spec.split or not split.shards:
            continue
        others = episode_digests(Index(split), spec)
        count = len(others)
        if name == spec.held_out_split and (repeats := (first_copies(others) != np.arange(count)).sum()):
            message = f"{repeats:,} of the {count:,} episodes of the split '{name}' repeat earlier ones."
            advice = f"They count twice in the held-out loss. To validate on a share of '{spec.split}':"
            yield Finding("duplicate_episodes", message, advice, findings.exclude(source, ()))
        shared = others[np.isin(others, digests) & (others != 0)]
        if not len(shared) or (name == spec.held_out_split and spec.group_duplicates):  # Then each is used only once.
            continue
        found = numbers(source, episodes[np.isin(digests, shared)])
        message = f"{len(shared):,} of the {count:,} episodes of the split '{name}' are also in '{spec.split}'."
        if len(found) <= len(episodes) / 2:
            advice = f"A loss on '{name}' is held out only without {source.name_episodes(found)}:"
            fix = findings.exclude(source, found)
        else:
            advice = f"A loss on '{name}' is not held out. Validate on a share of '{spec.split}' only:"
            share = findings.set_key(source, "held_out", held_out_share(index, spec) or 0.05)
            fix = findings.exclude(source, ()) if name == spec.held_out_split else share
        yield Finding("split_overlap", message, advice, fix, found)


class Survey:
    """Scans every step of a source once, without decoding images, and collects what the checks need."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._rate = source.rate_hz
        self._rule = source.spec.drop_idle or Idle()
        width = source.embodiment.state_size + source.embodiment.action_size
        self._instructions = source.instructions()
        self.texts = self._instructions.texts
        self.text_frames = np.zeros(len(self._instructions.texts), int)
        # The state, then the action.
        self.lowest = np.full(width, np.inf)
        self.highest = np.full(width, -np.inf)
        self.frozen: dict[str, list[int]] = {camera: [] for camera in source.spec.cameras}
        self._non_finite: list[int] = []
        self._silent: list[int] = []
        self._idle: dict[int, int] = {}  # Frames by episode.
        self._frames = 0
        for steps in every_step(source):
            self._add(steps)

    def findings(self) -> Iterator[Finding]:
        """Yields the scan's findings: non-finite, wild and dead values, idle frames, and missing instructions."""
        source = self._source
        if self._non_finite:
            found = numbers(source, np.array(self._non_finite))
            where = findings.name_episodes(source, found)
            fix = findings.exclude(source, found)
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
        source = self._source
        finite = steps.finite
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
            advice = "The dataset has more text:"
            fix = findings.set_key(source, "language", [*source.spec.language, *unused])
        else:
            advice = "They train without one. If they share a task, name it:"
            fix = findings.set_key(source, "instructions", ["what the robot does"])
        message = f"Frames in {len(self._silent):,} episode{'s' * (len(self._silent) > 1)} have no instruction."
        return Finding("missing_language", message, advice, fix, numbers(source, np.array(self._silent)))


def _repeats(
    checksums: Int[np.ndarray, " frames"], episodes: Int[np.ndarray, " frames"]
) -> tuple[Int[np.ndarray, " runs"], Int[np.ndarray, " runs"]]:
    """Returns the starts and lengths of the runs of identical images."""
    starts = np.flatnonzero((np.diff(checksums, prepend=-1) != 0) | (np.diff(episodes, prepend=-1) != 0))
    return starts, np.diff(starts, append=len(checksums))
