"""Reads a LeRobot episode's rows under this project's keys. Training in place and the import both use it."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.encoding import MAX_STEP_VALUES, Frames
from lbm_jax.data.datasets.foreign import ABOUT, LANGUAGE, IncompleteEpisode, key_part, reading
from lbm_jax.data.datasets.images import channels_last
from lbm_jax.data.datasets.lerobot import meta, video
from lbm_jax.data.datasets.lerobot.meta import Episode
from lbm_jax.errors import LbmError
from lbm_jax.io import storage
from lbm_jax.io.storage import Location

SUBTASK = "language_subtask"
REPHRASING = "language_rephrasing"

_RENAMED = {"actions": "action", "state": "observation/state", "next.reward": "reward"}
_ANNOTATIONS = "language_persistent"  # Its rows have a `style`, a `content` and the `timestamp` from which they hold.
_CODED_TEXT = re.compile(r"annotation\..*(task|instruction|description)")  # GR00T's columns of indices of tasks.
_PLAIN_TYPES = re.compile(r"video|image|string|str|bool|u?int\d*|float\d*|double")
_WHOLE_TABLE_BYTES = 2**26  # A smaller table is kept, unpacked, for its next episode.


class Filmed(NamedTuple):
    """Locates a camera's frames within a video."""

    path: Location
    video: video.Video
    packets: Int[np.ndarray, " steps"]

    def frames(self) -> Frames:
        """Returns the frames, which are decoded as they are iterated."""
        return Frames(video.decode_frames(*self))


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads episodes from their tables and videos. It is kept small, since each worker gets a copy."""

    root: Location
    rate_hz: float
    is_v3: bool
    keys: dict[str, str]  # From LeRobot's to ours.
    tasks: dict[int, str]
    subtasks: dict[int, str]
    notes: tuple[str, ...]  # The text that episodes have in the metadata.
    left_out: dict[str, str]  # The reason, by our key.

    def read(self, episode: Episode) -> dict[str, Any]:
        """Returns the features by key. A camera is `Filmed` or `Frames`. It raises `IncompleteEpisode`."""
        path = next(iter(episode.tables))
        table = self._rows(episode)
        with reading(path):
            features = self._features(episode, path, table)
            times = _times(table, self.rate_hz)
        for name, clip in episode.clips.items():
            scanned = video.scan_video(clip.path, clip.stamp)
            features[self.keys[name]] = Filmed(clip.path, scanned, video.match_rows(clip, scanned, times, self.rate_hz))
        return features

    def _rows(self, episode: Episode) -> pa.Table:
        parts = []
        for path, stamp in episode.tables.items():
            with reading(path):
                if self.is_v3 and stamp.size > _WHOLE_TABLE_BYTES:
                    with storage.open_stream(path) as file:
                        parts.append(pq.read_table(file, filters=[("episode_index", "=", episode.number)]))
                    continue
                table = _whole_table(path, stamp)
                parts.append(
                    table.filter(_numbers(table["episode_index"]).ravel() == episode.number) if self.is_v3 else table
                )
        if not sum(map(len, parts)):
            raise IncompleteEpisode(path, f"has no rows of episode {episode.number}")
        if len(parts) > 1 and "frame_index" in parts[0].column_names:
            counted = np.concatenate([_numbers(part["frame_index"]).ravel() for part in parts])
            if len(np.unique(counted)) < len(counted):
                raise IncompleteEpisode(path, f"and another table both have the rows of episode {episode.number}")
        return pa.concat_tables(parts, promote_options="permissive")

    def _features(self, episode: Episode, path: Location, table: pa.Table) -> dict[str, Any]:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        keys = {name: self.keys.get(name) or key_part(name) for name in columns}
        features: dict[str, Any] = {
            f"{ABOUT}file_path": str(path).removeprefix(f"{self.root}").lstrip("/"),
            f"{ABOUT}episode_id": episode.number,
            **{ABOUT + key_part(name): episode.notes.get(name, "") for name in self.notes},
        }
        if "next.success" in columns and keys["next.success"] not in self.left_out:
            features[f"{ABOUT}success"] = bool(np.any(columns["next.success"].to_pylist()))
        features["task" if LANGUAGE in keys.values() else LANGUAGE] = self._instructions(episode, path, table)
        if "subtask_index" in columns and self.subtasks:
            features[SUBTASK] = _looked_up(columns["subtask_index"], self.subtasks)
        if _ANNOTATIONS in columns:
            features |= _annotations(columns[_ANNOTATIONS], _times(table, self.rate_hz))
        for name, column in columns.items():
            key = keys[name]
            if _CODED_TEXT.match(name) and pa.types.is_integer(_innermost(column.type)) and key not in self.left_out:
                features[f"{key}_text"] = _looked_up(column, self.tasks)
            if key in self.left_out or name in episode.clips:
                continue
            if pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
                features[key] = Frames(self._images(f"{path}: '{name}'", column))
            elif (values := _values(column, f"'{key}'", path)) is not None:
                features.setdefault(key, values)
        return features

    def _instructions(self, episode: Episode, path: Location, table: pa.Table) -> list[str]:
        """Returns each row's task, or else the episode's own."""
        own = episode.tasks[0] if episode.tasks else ""
        if "task_index" not in table.column_names or (own and not self.tasks):
            return [own] * len(table)
        indices = _numbers(table["task_index"]).ravel().tolist()
        for unknown in sorted(set(indices) - self.tasks.keys()) if len(episode.tasks) != 1 else ():
            raise IncompleteEpisode(path, f"is unreadable: its task_index {unknown} is not in meta/tasks")
        return [self.tasks.get(each, own) for each in indices]

    def _images(self, where: str, column: pa.ChunkedArray) -> Iterator[bytes]:
        for cell in column:
            image = cell.as_py() or {}
            if image.get("bytes") or not image.get("path"):
                yield image.get("bytes") or b""
                continue
            path = self.root / meta.inside(where, image["path"])
            try:
                with storage.open_stream(path) as file:
                    content = file.read()
            except FileNotFoundError:  # Not an episode's own problem, which the index would remember.
                raise LbmError(f"{path} is missing. Download the dataset's images.") from None
            yield content


class Listing(NamedTuple):
    """Holds what `list_episodes` found."""

    reader: Reader
    episodes: dict[int, Episode]  # Those whose files are all there, by their number.
    missing: dict[int, Location]  # An absent file of each other episode.
    column_names: dict[str, tuple[str, ...]]


def list_episodes(root: Location, exclude: Collection[str] = ()) -> Listing:
    """Reads the metadata, and finds the episodes' files. `exclude` has the keys of features to leave out."""
    found = meta.Meta(root)
    features = found.info.features
    keys = _keys(features)
    left_out = {}
    column_names = {}
    for name, feature in features.items():
        if reason := "--exclude" if keys[name] in exclude else _unsupported(name, feature):
            left_out[keys[name]] = reason
        elif not feature.is_camera and 0 < len(feature.column_names) == math.prod(feature.shape):
            column_names[keys[name]] = feature.column_names
    videos = [name for name, each in features.items() if each.dtype == "video" and keys[name] not in left_out]
    listed, unlisted = found.episodes(videos)
    filmed = {name for episode in listed.values() for name, clip in episode.clips.items() if clip.stamp.size}
    for name in set(videos) - filmed - found.measured_features() if filmed and len(filmed) < len(videos) else ():
        left_out[keys[name]] = "it has no videos"  # Some datasets declare a camera that they never had.
    missing = dict.fromkeys(unlisted, root / "meta/episodes/chunk-*/file-*.parquet")
    episodes = {}
    for number, episode in listed.items():
        clips = {name: clip for name, clip in episode.clips.items() if keys[name] not in left_out}
        files = [*episode.tables.items(), *((clip.path, clip.stamp) for clip in clips.values())]
        if absent := [path for path, stamp in files if not stamp.size]:
            missing[number] = absent[0]
        else:
            episodes[number] = dataclasses.replace(episode, clips=clips)
    notes = tuple(
        sorted({name for episode in listed.values() for name in episode.notes} - {"file_path", "episode_id", "success"})
    )
    tasks = found.texts("task")
    reader = Reader(root, found.info.fps, found.is_v3, keys, tasks, found.texts("subtask"), notes, left_out)
    return Listing(reader, episodes, missing, column_names)


def _keys(features: Mapping[str, meta.Declared]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for name, feature in features.items():
        rest = name.removeprefix("observation.")
        literal = f"observation/{key_part(rest)}" if rest != name else key_part(name)
        camera = f"observation/{key_part(rest.removeprefix('images.'))}"
        natural = camera if feature.is_camera or _is_image_array(feature) else _RENAMED.get(name, literal)
        taken = natural in keys.values() or natural.replace("/", ".") in features.keys() - {name}
        keys[name] = literal if taken else natural
        while list(keys.values()).count(keys[name]) > 1:  # As for `action.left` and `action_left`.
            keys[name] += "_2"
    return keys


def _is_image_array(feature: meta.Declared) -> bool:
    return Feature("tensor", feature.shape, feature.dtype).is_plainly_an_image


def _unsupported(name: str, feature: meta.Declared) -> str | None:
    if feature.is_camera:
        return "it is not a colour image" if feature.is_depth else None
    if name == _ANNOTATIONS:
        return f"its subtasks and rephrasings are '{SUBTASK}' and '{REPHRASING}'"
    if not _PLAIN_TYPES.fullmatch(feature.dtype):
        return f"its type, {feature.dtype:.40}, is not known"
    if math.prod(feature.shape) > MAX_STEP_VALUES and not _is_image_array(feature):
        return f"it has more than {MAX_STEP_VALUES} values a step"
    return None


@functools.lru_cache(maxsize=2)
def _whole_table(path: Location, stamp: storage.Stamp) -> pa.Table:
    with storage.open_stream(path) as file:
        return pq.ParquetFile(file).read(use_threads=False)


def _innermost(kind: pa.DataType) -> pa.DataType:
    kind = getattr(kind, "storage_type", kind)
    return _innermost(kind.value_type) if hasattr(kind, "value_type") else kind


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Returns `[rows, ...]`, with NaN for a float that is empty. It raises ValueError if the rows differ in shape."""
    values = column.combine_chunks()
    values = getattr(values, "storage", values)
    present = pc.is_valid(values).to_numpy(zero_copy_only=False)
    values = values.drop_null()
    shape = [len(values)]
    while hasattr(values, "flatten") and values.type.num_fields == 1:
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) > 1:
            raise ValueError("is not one array, since its rows differ in length")
        shape.append(lengths[0] if lengths else 0)
        values = values.flatten()
    if not pa.types.is_floating(values.type) and (values.null_count or not present.all()):
        raise ValueError("holds values that are empty")
    numbers = values.to_numpy(zero_copy_only=False).reshape(shape)
    if present.all():
        return numbers
    whole = np.full((len(present), *shape[1:]), np.nan, numbers.dtype)
    whole[present] = numbers
    return whole


def _values(column: pa.ChunkedArray, name: str, path: Location) -> Any:
    """Returns a column's numbers, texts or images, or None for any other type."""
    kind = _innermost(column.type)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        cells = column.to_pylist()
        return [" ".join(filter(None, each)) if isinstance(each, list) else each or "" for each in cells]
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return None
    try:
        numbers = _numbers(column)
    except ValueError as error:
        if not re.match(r"'(action|observation/state)", name):  # Such as a list of contacts. Few policies need it.
            return None
        raise IncompleteEpisode(path, f"is unreadable: {name} {error}") from None
    if Feature("tensor", numbers.shape[1:], numbers.dtype.name).is_plainly_an_image:
        return Frames(list(map(channels_last, numbers)))
    return numbers.astype(np.int64) if numbers.dtype.kind in "iu" else numbers


def _times(table: pa.Table, rate_hz: float) -> Float[np.ndarray, " rows"]:
    if "timestamp" not in table.column_names:
        return np.arange(len(table)) / rate_hz
    return _numbers(table["timestamp"]).astype(float).reshape(len(table))


def _looked_up(column: pa.ChunkedArray, texts: Mapping[int, str]) -> list[str]:
    return [texts.get(each[0] if isinstance(each, list) else each, "") for each in column.to_pylist()]


def _annotations(column: pa.ChunkedArray, times: Float[np.ndarray, " rows"]) -> dict[str, list[str]]:
    """Gives each step the subtask that last began, and the rephrasings in turn, so that each is drawn as often."""
    subtasks = []
    rephrasings = []
    for step, (cell, time) in enumerate(zip(column.to_pylist(), times, strict=True)):
        rows = [row for row in cell or () if row.get("content")]
        begun = [row for row in rows if row.get("style") == "subtask" and (row.get("timestamp") or 0) <= time + 1e-4]
        subtasks.append(max(begun, key=lambda row: row.get("timestamp") or 0)["content"] if begun else "")
        others = [row["content"] for row in rows if row.get("style") == "task_aug"]
        rephrasings.append(others[step % len(others)] if others else "")
    return {SUBTASK: subtasks, REPHRASING: rephrasings}
