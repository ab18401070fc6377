"""LeRobot datasets of v2.0, v2.1 and v3.0, read without the `lerobot` package."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lbm_jax.data.datasets.encoding import MAX_STEP_VALUES, Frames
from lbm_jax.data.datasets.lerobot import meta
from lbm_jax.data.datasets.lerobot.video import Clip, frames_of_rows
from lbm_jax.errors import LbmError
from lbm_jax.io.schema import load_json, validate
from lbm_jax.tools.importers.origin import (
    ABOUT,
    AGAIN,
    LANGUAGE,
    MAX_EPISODES,
    Features,
    Origin,
    OriginEpisode,
    is_missing,
    key_part,
    reading,
)

_CAMERAS = ("video", "image")
_RENAMED = {"actions": "action", "state": "observation/state", "next.reward": "reward"}


@dataclasses.dataclass(frozen=True)
class _Dataset:
    root: Path
    rate_hz: float
    keys: dict[str, str]  # From LeRobot's to ours.
    tasks: dict[int, str]
    left_out: frozenset[str]


def list_lerobot(root: Path, exclude: Collection[str]) -> Origin:
    info = load_json(root / meta.INFO, meta.Info)
    keys = _keys(info.features)
    origin = Origin(rate_hz=info.fps)
    for name, feature in info.features.items():
        if reason := "--exclude" if keys[name] in exclude else _unsupported(feature):
            origin.left_out[keys[name]] = reason
        elif feature.dtype not in _CAMERAS and 0 < len(names := _names(feature.names)) == math.prod(feature.shape):
            origin.column_names[keys[name]] = names
    videos = [
        name for name, each in info.features.items() if each.dtype == "video" and keys[name] not in origin.left_out
    ]
    listed = {}
    for where, row in meta.episode_rows(root, info):
        episode = validate(where, meta.Listed, row)
        if episode.episode_index in listed:
            raise LbmError(f"{where}: episode {episode.episode_index} is listed twice. Remove one.")
        listed[episode.episode_index] = (episode, *_files(root, info, videos, episode.episode_index, where, row))
    if len(listed) < info.total_episodes and info.codebase_version == "v3.0":
        unlisted = (str(number) for number in range(min(info.total_episodes, MAX_EPISODES)) if number not in listed)
        origin.missing |= dict.fromkeys(unlisted, root / "meta/episodes/chunk-*/file-*.parquet")
    missing = functools.cache(is_missing)
    filmed = [name for name in videos if any(not missing(clips[name].path) for _, _, clips in listed.values())]
    if filmed and filmed != videos:  # Some datasets declare a camera that they never had.
        for name in set(videos) - set(filmed) - meta.measured_features(root):
            origin.left_out[keys[name]] = "it has no videos"
    dataset = _Dataset(root, info.fps, keys, meta.read_tasks(root, info), frozenset(origin.left_out))
    for number, (episode, table, clips) in sorted(listed.items()):
        clips = {keys[name]: clip for name, clip in clips.items() if keys[name] not in origin.left_out}
        if absent := next(filter(missing, [table, *(clip.path for clip in clips.values())]), None):
            origin.missing[str(number)] = absent
        else:
            read = functools.partial(_read, dataset, number, table, clips, info.codebase_version == "v3.0")
            origin.episodes.append(OriginEpisode(str(number), episode.length, read))
    return origin


def _keys(features: Mapping[str, meta.Declared]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for name, feature in features.items():
        rest = name.removeprefix("observation.")
        literal = f"observation/{key_part(rest)}" if rest != name else key_part(name)
        camera = f"observation/{key_part(rest.removeprefix('images.'))}"
        natural = camera if feature.dtype in _CAMERAS else _RENAMED.get(name, literal)
        taken = natural in keys.values() or natural.replace("/", ".") in features.keys() - {name}
        keys[name] = literal if taken else natural
    return keys


def _unsupported(feature: meta.Declared) -> str | None:
    if feature.dtype not in _CAMERAS:
        return (
            f"it has more than {MAX_STEP_VALUES} values a step" if math.prod(feature.shape) > MAX_STEP_VALUES else None
        )
    is_depth = (feature.video_info | feature.info).get("video.is_depth_map") or 1 in feature.shape[::2]
    return "it is not a colour image" if is_depth or len(feature.shape) == 2 else None


def _names(names: Any) -> tuple[str, ...]:
    """They come as a list, a list of lists, `{group: list}` or `{name: column}`."""
    if isinstance(names, dict):
        numbered = all(isinstance(column, int) for column in names.values())
        names = sorted(names, key=names.__getitem__) if numbered else list(names.values())
    parts = [each if isinstance(each, list) else [each] for each in names] if isinstance(names, list) else []
    return tuple(name for part in parts for name in part if isinstance(name, str))


def _files(
    root: Path, info: meta.Info, videos: list[str], number: int, where: str, row: Mapping[str, Any]
) -> tuple[Path, dict[str, Clip]]:
    def locate(key: str, prefix: str, **camera: str) -> Clip:
        template = getattr(info, key)
        if info.codebase_version == "v3.0":
            at = meta.place(where, row, prefix)
            path = meta.fill(root, key, template, chunk_index=at.chunk_index, file_index=at.file_index, **camera)
            return Clip(path, (at.from_timestamp, at.to_timestamp))
        values: dict[str, int | str] = {"episode_index": number, "episode_chunk": number // info.chunks_size, **camera}
        path = meta.fill(root, key, template, **values)
        # NVIDIA's GR00T sets name the chunk by the episode in the template, though not on disk.
        if "chunk-{episode_index" in template and not path.exists():
            path = meta.fill(root, key, template.replace("chunk-{episode_index", "chunk-{episode_chunk"), **values)
        return Clip(path)

    clips = {name: locate("video_path", f"videos/{name}", video_key=name) for name in videos}
    return locate("data_path", "data").path, clips


def _read(dataset: _Dataset, number: int, path: Path, clips: dict[str, Clip], shared: bool) -> Features:
    with reading(path), pa.OSFile(str(path)) as file:
        keys = {name: dataset.keys.get(name) or key_part(name) for name in pq.read_schema(file).names}
        needed = [
            name for name, key in keys.items() if key not in dataset.left_out or key in ("timestamp", "task_index")
        ]
        rows = [("episode_index", "=", number)] if shared else None
        table = pq.read_table(file, columns=needed, filters=rows, use_threads=False)
        for name in {"timestamp", "task_index"} - keys.keys():
            raise LbmError(f"{path} has no column '{name}'. {AGAIN}")
        times = np.array(table["timestamp"].to_pylist(), float).reshape(len(table))
        tasks = np.array(table["task_index"].to_pylist(), int).reshape(len(table)).tolist()
    if not len(table):
        raise LbmError(f"{path} has no rows of episode {number}. {AGAIN}")
    for task in set(tasks) - dataset.tasks.keys():
        raise LbmError(f"{path}: task_index {task} is not in meta/tasks. Download the meta folder again.")
    yield f"{ABOUT}file_path", path.relative_to(dataset.root).as_posix()
    yield f"{ABOUT}episode_id", number
    if "next.success" in needed:
        yield f"{ABOUT}success", bool(np.any(table["next.success"].to_pylist()))
    yield "task" if LANGUAGE in keys.values() else LANGUAGE, [dataset.tasks[task] for task in tasks]
    for name in needed:
        column = table[name]
        if pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
            yield keys[name], Frames(_images(dataset.root, f"{path}: '{name}'", column))
        elif keys[name] not in clips:
            is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
            yield keys[name], (column.fill_null("") if is_text else column).to_pylist()
    for key, clip in clips.items():
        yield key, Frames(frames_of_rows(clip, times, dataset.rate_hz))


def _images(root: Path, where: str, column: pa.ChunkedArray) -> Iterator[bytes]:
    for cell in column:
        image = cell.as_py() or {}
        if image.get("bytes") or not image.get("path"):
            yield image.get("bytes") or b""
        else:
            yield meta.inside(root, where, image["path"]).read_bytes()
