"""A LeRobot dataset as shards, so that training reads it in place."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lbm_jax.data.datasets.base import Dataset, EpisodeColumns, Feature, Shard, Split, distinct_ids
from lbm_jax.data.datasets.encoding import Frames
from lbm_jax.data.datasets.foreign import ABOUT, IncompleteEpisode
from lbm_jax.data.datasets.image_reader import ImageReader, Located
from lbm_jax.data.datasets.images import decode_camera_image
from lbm_jax.data.datasets.lerobot import video
from lbm_jax.data.datasets.lerobot.meta import Episode
from lbm_jax.data.datasets.lerobot.reader import Filmed, Reader, list_episodes
from lbm_jax.errors import LbmError
from lbm_jax.io import cache, storage
from lbm_jax.io.storage import Location
from lbm_jax.robot.letterbox import is_placeholder

SPLIT = "train"

_EPISODES_PER_SHARD = 32  # Where each episode has files of its own.
_TRIED_FOR_FEATURES = 20
_IN_VIDEO = "video"  # A camera's `encoding`.
_BLACK = 1, 0  # The length and checksum of every all-black frame, so that all of them count as one image.
_COUNTERS = "timestamp", "index", "frame_index", "episode_index", "task_index"  # An episode may lack them.


@dataclasses.dataclass(frozen=True)
class LeRobotShard(Shard):
    """Groups LeRobot episodes that are indexed together."""

    reader: Reader
    members: tuple[Episode, ...]

    def read_episodes(self, split: Split, entry: Path) -> Iterator[EpisodeColumns]:
        videos = _Videos(self.reader.root)
        for episode in self.members:
            try:
                yield _columns(split, episode, self.reader.read(episode), videos)
            except IncompleteEpisode as error:
                yield EpisodeColumns({}, problem=error.cause)
        videos.save(entry)

    def image_reader(self, key: str, feature: Feature, entry: Callable[[], Path]) -> ImageReader:
        if feature.encoding == _IN_VIDEO:
            return video.VideoImages(self.reader.root, entry())
        return super().image_reader(key, feature, entry)  # Parquet has no random access to single images.


def read_lerobot(root: Location) -> Dataset:
    """Lists the episodes, and reads one of them for the features. Episodes count in order, missing ones included."""
    reader, episodes, missing, column_names = list_episodes(root)
    numbers = sorted([*episodes, *missing])
    places = {number: place for place, number in enumerate(numbers)}
    common = cache.digest(repr(reader))
    shards = []
    for group, run in itertools.groupby(numbers, lambda number: _group(episodes.get(number), places[number], reader)):
        if group is not None:
            members = tuple(episodes[number] for number in run)
            stamps = [
                stamp for each in members for stamp in (*each.tables.values(), *(c.stamp for c in each.clips.values()))
            ]
            version = cache.digest(repr((common, members)))
            stamp = storage.Stamp(sum(each.size for each in set(stamps)), version)
            path = next(iter(members[0].tables))
            shards.append(LeRobotShard(path, stamp, SPLIT, places[members[0].number], len(members), reader, members))
    unfinished = ""
    if missing:
        first = min(missing)
        others = f", and {len(missing) - 1:,} more episodes lack a file" if len(missing) > 1 else ""
        remedy = f", or pass --partial to use the {len(episodes):,} whole episodes" if episodes else ""
        unfinished = f"{missing[first]} of episode {first} is missing{others}. Download it{remedy}."
    if not episodes:
        raise LbmError(unfinished or f"{root} lists no episodes. Download its meta folder again.")
    features = _features(reader, list(episodes.values()))
    left_out = {key: "no row has it, in a type that is known" for key in reader.keys.values() if key not in features}
    split = Split(
        root,
        tuple(shards),
        {key: each for key, each in sorted(features.items()) if not key.startswith(ABOUT)},
        {key: each for key, each in sorted(features.items()) if key.startswith(ABOUT)},
        listed=len(numbers),
        missing=tuple(missing.values()),
        unfinished=unfinished,
        rate_hz=reader.rate_hz,
        column_names=column_names,
        origin_ids=distinct_ids(list(map(str, numbers))),
        left_out=left_out | reader.left_out,
    )
    return Dataset(root, {SPLIT: split})


def _group(episode: Episode | None, place: int, reader: Reader) -> object:
    """Returns an episode's shard group. Episodes that share a video or table are grouped, so that it is read once."""
    if not episode:
        return None
    files = [*(clip.path for clip in episode.clips.values()), *episode.tables]
    return files[0] if reader.is_v3 else place // _EPISODES_PER_SHARD


def _features(reader: Reader, episodes: list[Episode]) -> dict[str, Feature]:
    """Describes the first episode that can be read. The rows are trusted over what `info.json` declares."""
    errors = []
    for episode in episodes[:_TRIED_FOR_FEATURES]:
        try:
            found = reader.read(dataclasses.replace(episode, clips={}))
            features = {key: _describe(key, values, episode) for key, values in found.items()}
        except IncompleteEpisode as error:
            errors.append(f"Episode {episode.number}: {error.cause}")
            continue
        cameras = [reader.keys[name] for name in episode.clips]
        return features | dict.fromkeys(cameras, Feature("image", (None, None, 3), "uint8", _IN_VIDEO))
    raise LbmError(f"{errors[0]}. None of the first {len(errors)} can be read. Download the dataset again.")


def _describe(key: str, values: Any, episode: Episode) -> Feature:
    if isinstance(values, Frames):
        image = next(iter(values.images))
        try:
            image = decode_camera_image(image) if isinstance(image, bytes) else image
        except OSError:
            raise IncompleteEpisode(next(iter(episode.tables)), f"has an unreadable '{key}'") from None
        return Feature("image", image.shape, image.dtype.name)
    if isinstance(values, str | list):
        return Feature("text")
    array = np.asarray(values)
    return Feature("tensor", array.shape[1:], "float32" if array.dtype.kind == "f" else array.dtype.name)


def _columns(split: Split, episode: Episode, found: dict[str, Any], videos: "_Videos") -> EpisodeColumns:
    """Fits an episode to the split's features. Floats that it lacks are NaN, which only matters if they are used."""
    path = next(iter(episode.tables))
    rows = next(len(each) for each in found.values() if isinstance(each, list))
    steps: dict[str, Any] = {}
    for key, feature in split.step_features.items():
        values = found.get(key)
        if not feature.is_indexed:
            continue
        if values is None and feature.kind == "text":
            values = [""] * rows
        elif values is None and feature.kind == "tensor" and (feature.dtype == "float32" or key in _COUNTERS):
            values = np.full((rows, feature.size), np.nan if feature.dtype == "float32" else 0)
        elif values is None:
            raise IncompleteEpisode(path, f"has no '{key}', unlike the first episode")
        if isinstance(values, Filmed):
            values = videos.locate(values)
        elif isinstance(values, Frames):
            values = list(values.images)
        elif feature.kind == "tensor":
            values = _as_feature(np.asarray(values), feature, rows, path, key)
        steps[key] = values
    metadata = {key: found.get(key, "" if each.kind == "text" else 0) for key, each in split.episode_features.items()}
    return EpisodeColumns(steps, metadata)


def _as_feature(values: np.ndarray, feature: Feature, rows: int, path: Location, key: str) -> np.ndarray:
    has_fractions = values.dtype.kind == "f" and (values % 1).any()
    if values.size != rows * feature.size or (has_fractions and feature.dtype != "float32"):
        raise IncompleteEpisode(path, f"has a '{key}' of another size or type than the first episode's")
    return values.astype(feature.dtype)


class _Videos:
    """Collects the packets of a shard's videos in one table. A frame's `offset` is its row there."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._starts: dict[Location, int] = {}
        self._streams: list[tuple[str, video.Stream]] = []
        self._packets = [np.zeros(0, video.PACKET)]

    def locate(self, filmed: Filmed) -> Located:
        path, scanned, rows = filmed
        identities = video.identities(scanned.packets, rows)
        # This also shows that the video can be decoded at all.
        if is_placeholder(next(video.decode_frames(path, scanned, rows[:1]))):
            identities[[is_placeholder(each) for each in video.decode_frames(*filmed)]] = _BLACK
        if path not in self._starts:
            self._starts[path] = sum(map(len, self._packets))
            self._packets.append(scanned.packets.copy())
            self._packets[-1]["video"] = len(self._streams)
            self._streams.append((str(path).removeprefix(str(self._root)).lstrip("/"), scanned.stream))
        return Located(np.column_stack([self._starts[path] + rows, identities]))

    def save(self, entry: Path) -> None:
        np.save(entry / video.PACKETS_FILE, np.concatenate(self._packets))
        (entry / video.VIDEOS_FILE).write_text(json.dumps(self._streams))
