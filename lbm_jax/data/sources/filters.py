"""A source's filters: which episodes and frames they let through."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from lbm_jax.data.sources.columns import Columns
from lbm_jax.data.sources.mapping import VectorMapping
from lbm_jax.data.sources.spec import Condition, Idle, SourceSpec
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io.schema import Key, read_lines
from lbm_jax.io.storage import local_path
from lbm_jax.robot import geometry
from lbm_jax.robot.embodiment import Embodiment

_TOP_SPEED_PERCENTILE = 98

BLOCK_FRAMES = 2**17

_SPEED_SAMPLE = 20_000


def motion(
    embodiment: Embodiment, actions: Float[np.ndarray, "frames action"], following: Float[np.ndarray, "frames action"]
) -> Float[np.ndarray, "frames parts"]:
    """Returns how far each field moves in a step. A pose has two parts, since a turn and a shift do not compare."""
    parts = []
    for field in embodiment.action:
        now, then = (np.nan_to_num(each[:, embodiment.action_columns[field.name]]) for each in (actions, following))
        if field.holds_by == "zero":
            then = np.broadcast_to(geometry.no_motion(field.size, field.rotation), now.shape).astype(now.dtype)
        if field.rotation:
            change = np.subtract(*(geometry.convert_pose(each, field.rotation, "rows") for each in (now, then)))
            parts += [change[:, :3], change[:, 3:]]
        else:
            parts.append(now - then)
    return np.stack([np.abs(part).max(axis=1) for part in parts], axis=1)


def top_speed(moves: Float[np.ndarray, "frames parts"]) -> Float[np.ndarray, " parts"]:
    """Returns each part's usual top speed.

    It is zero for one that rarely moves, such as a gripper, so that any move of it counts.
    """
    return np.percentile(moves, _TOP_SPEED_PERCENTILE, axis=0)


def is_idle(
    moving: Bool[np.ndarray, " frames"], remaining: Int[np.ndarray, " frames"], steps: int
) -> Bool[np.ndarray, " frames"]:
    """Tells which frames start a pause of more than `steps` frames.

    `moving` covers whole episodes, and `remaining` counts each frame's successors in its episode.

    The last `steps` of a pause are never idle, so the move that ends it, or the stop that ends an episode, is learned.
    """
    moves = np.concatenate([[0], np.cumsum(moving)])
    return (remaining >= steps) & (moves[np.minimum(np.arange(len(moving)) + steps + 1, len(moving))] == moves[:-1])


class Filters:
    """Evaluates a source's exclusions, conditions, idle rule and frame weights."""

    def __init__(
        self, path: Path, spec: SourceSpec, embodiment: Embodiment, columns: Columns, action: VectorMapping
    ) -> None:
        self._path = path
        self._spec = spec
        self._embodiment = embodiment
        self._columns = columns
        self._action = action
        self._index = columns.index
        self.review = columns.review
        self._excluded = self._read_exclusions()
        self._text_matches: dict[Condition, Bool[np.ndarray, " texts"]] = {}
        self._top_speed: Float[np.ndarray, " parts"] | None = None
        for group in ("keep_episodes", "keep_frames", "frame_weights"):
            for number, condition in enumerate(getattr(spec, group)):
                self._check(Key(path, (group, number)), condition)

    @property
    def key(self) -> Any:
        """Returns a cache key of everything that the kept episodes and frames depend on."""
        keys = {"keep_episodes", "keep_frames", "drop_idle"}
        moves = [self._embodiment.model_dump(), self._spec.model_dump(include={"action", "rate_hz"})]
        key = [self._columns.key, self._spec.model_dump(include=keys), self._excluded, self._spec.drop_idle and moves]
        return key + self.review.cuts + [self._spec.stride] * (self._spec.stride > 1)

    @property
    def excluded_numbers(self) -> list[int]:
        """Returns the entries of `exclude` that are episode numbers."""
        return [int(entry) for entry in self._excluded if _is_number(entry)]

    def not_excluded(self) -> Bool[np.ndarray, " episodes"]:
        """Tells which episodes `exclude` names neither by number nor by one of their text features."""
        index = self._index
        split = self._index.split
        episodes = np.arange(len(index.episode_starts) - 1)
        numbers = self.excluded_numbers
        count = split.listed + split.awaited
        if beyond := [number for number in numbers if number >= count]:
            raise LbmError(f"{self._path}: exclude: the episodes are 0 to {count - 1}. Remove {beyond[0]}.")
        excluded = index.in_split(episodes, self._spec.split) & np.isin(index.episode_numbers(episodes), numbers)
        names = {entry for entry in self._excluded if not _is_number(entry)}
        unknown = set(names)
        for key, feature in split.episode_features.items():
            if names and feature.kind == "text" and key not in split.step_features:
                texts = index.texts(key)
                excluded |= np.array([text in names for text in texts])[index.column(key)]
                unknown -= set(texts)
        if unknown and not (split.missing or split.awaited):
            raise LbmError(
                f"{self._path}: exclude: no episode has the text '{min(unknown)}'. Give its number, or the whole of "
                "one of its own text features, such as its file path."
            )
        return ~excluded

    def kept_episodes(self) -> Bool[np.ndarray, " episodes"]:
        """Tells which episodes pass `keep_episodes`. A step feature passes if any step meets the condition."""
        starts = self._index.episode_starts
        kept = np.ones(len(starts) - 1, bool)
        for condition in self._spec.keep_episodes:
            if condition.key not in self._columns.features:
                kept &= self._meets(condition, self._index.column(condition.key))
                continue
            for first, end in self._index.blocks(BLOCK_FRAMES):
                meets = self._meets(condition, self._columns[condition.key][starts[first] : starts[end]])
                kept[first:end] &= np.diff(np.append(0, np.cumsum(meets))[starts[first : end + 1] - starts[first]]) > 0
        return kept

    def kept_frames(self, frames: Int[np.ndarray, " frames"]) -> Bool[np.ndarray, " frames"]:
        """Tells which frames meet every condition of `keep_frames`."""
        kept = np.ones(len(frames), bool)
        for condition in self._spec.keep_frames:
            kept &= self._frames_meet(condition, frames)
        return kept

    def weights(self, frames: Int[np.ndarray, " frames"]) -> Float[np.ndarray, " frames"]:
        """Returns each frame's sampling weight, the product of the `frame_weights` that it meets."""
        weights = np.ones(len(frames))
        for rule in self._spec.frame_weights:
            weights[self._frames_meet(rule, frames)] *= rule.weight
        return weights

    def idle_frames(self, frames: Int[np.ndarray, " frames"], rule: Idle) -> Bool[np.ndarray, " frames"]:
        """Tells which frames are idle by `rule`. `frames` must cover whole episodes."""
        steps = max(1, round(rule.seconds * (self._spec.rate_hz or self._embodiment.rate_hz)))
        return is_idle(self.moving(frames, rule), self._last(frames) - frames, steps)

    def moving(self, frames: Int[np.ndarray, " frames"], rule: Idle) -> Bool[np.ndarray, " frames"]:
        """Tells at which frames any part of the action moves by more than the rule's tolerance."""
        if self._top_speed is None:
            sample = np.random.default_rng(0).integers(self._index.episode_starts[-1], size=_SPEED_SAMPLE)
            self._top_speed = top_speed(self._motion(np.sort(sample)))
        return (self._motion(frames) > rule.tolerance * self._top_speed).any(axis=1)

    def _last(self, frames: Int[np.ndarray, " frames"]) -> Int[np.ndarray, " frames"]:
        """Returns the last frame of each frame's trimmed episode, or the frame itself if it lies after the trim."""
        return np.maximum(frames, self.review.bounds(self._index.episode_of(frames))[1])

    def _motion(self, frames: Int[np.ndarray, " frames"]) -> Float[np.ndarray, "frames parts"]:
        following = np.minimum(frames + 1, self._last(frames))
        return motion(self._embodiment, *self._action.read(self._columns, np.stack([frames, following])))

    def _read_exclusions(self) -> list[str]:
        if not isinstance(self._spec.exclude, str):
            return list(map(str, self._spec.exclude))
        path = self._path.parent / local_path(self._spec.exclude, f"{self._path}: exclude: ")
        if not path.is_file():
            raise LbmError(f"{self._path}: exclude: there is no file {path}. Name one, or list numbers as [3, 17].")
        entries = (f" {line}".partition(" #")[0].strip() for line in read_lines(path))
        return [entry for entry in entries if entry]

    def _check(self, where: Key, condition: Condition) -> None:
        usable = {
            key: feature
            for key, feature in (self._index.split.episode_features | self._columns.features).items()
            if feature.is_indexed and (feature.kind == "text" or (feature.kind, feature.size) == ("tensor", 1))
        }
        key = condition.key
        if key not in usable:
            raise LbmError(f"{where}: the dataset has no single number or text named '{key}'. {suggest(key, usable)}")
        on_text = isinstance(condition.equals, str) or condition.contains is not None
        on_number = isinstance(condition.equals, float) or (condition.at_least, condition.at_most) != (None, None)
        if usable[key].kind == "text" and on_number:
            raise LbmError(f"{where}: '{key}' is text. Use 'contains', or 'equals' with the text in quotes.")
        if usable[key].kind == "tensor" and on_text:
            raise LbmError(f"{where}: '{key}' is a number. Use 'at_least', 'at_most', or 'equals' with a number.")

    def _frames_meet(self, condition: Condition, frames: Int[np.ndarray, " frames"]) -> Bool[np.ndarray, " frames"]:
        rows = frames if condition.key in self._columns.features else self._index.episode_of(frames)
        return self._meets(condition, self._columns[condition.key][rows])

    def _meets(self, condition: Condition, values: np.ndarray) -> Bool[np.ndarray, " rows"]:
        bare = condition.is_bare
        if values.ndim == 1:  # Rows of a table of texts.
            if condition not in self._text_matches:
                self._text_matches[condition] = np.array(
                    [
                        bool(text.strip())
                        if bare
                        else condition.equals in (None, text) and (condition.contains or "") in text
                        for text in self._index.texts(condition.key)
                    ],
                    bool,
                )
            return self._text_matches[condition][values]
        values = values[:, 0]
        meets = values != 0 if bare else np.ones(len(values), bool)
        tests = (np.equal, condition.equals), (np.greater_equal, condition.at_least), (np.less_equal, condition.at_most)
        for compare, limit in tests:
            if limit is not None:
                meets &= compare(values, limit)
        return meets


def _is_number(entry: str) -> bool:
    return entry.isdecimal() and len(entry) < 19
