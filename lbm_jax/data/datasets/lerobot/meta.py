"""The `meta` folder of a LeRobot dataset: its features, its tasks, and the files that hold each episode."""

import collections
import dataclasses
import io
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from lbm_jax.data.datasets.foreign import MAX_EPISODES, Foreign, is_placeholder_file, natural_order, reading
from lbm_jax.data.datasets.lerobot.video import Clip
from lbm_jax.errors import LbmError
from lbm_jax.io import storage
from lbm_jax.io.schema import load_json, read_json, validate
from lbm_jax.io.storage import Location

INFO = "meta/info.json"

_MAX_LINE = 16 * 2**20
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d{0,2})d)?\}")
_NOT_RECORDED = storage.Stamp(0, "")


class Declared(Foreign):
    """Describes a feature as `info.json` declares it."""

    dtype: str
    shape: tuple[NonNegativeInt, ...] = ()
    names: Any = None
    info: dict[str, Any] = pydantic.Field({})
    video_info: dict[str, Any] = pydantic.Field({})  # As `info` was first called.

    @pydantic.field_validator("dtype")
    @classmethod
    def _fold_case(cls, dtype: str) -> str:
        return dtype.lower()

    @pydantic.field_validator("shape", mode="before")
    @classmethod
    def _read_shape(cls, shape: Any) -> Any:
        """Reads unknown dimensions as 0. That does no harm, since a column's size is taken from its rows."""
        lengths = shape if isinstance(shape, list) else [shape]
        return [each if isinstance(each, int) and each > 0 else 0 for each in lengths]

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")

    @property
    def is_depth(self) -> bool:
        """Tells whether a camera is flagged as a depth map, or has one channel."""
        flags = self.video_info | self.info
        is_flagged = flags.get("is_depth_map") or flags.get("video.is_depth_map")
        return self.is_camera and bool(is_flagged or 1 in self.shape[::2] or len(self.shape) == 2)

    @property
    def column_names(self) -> tuple[str, ...]:
        """Returns `names` flattened. It may be a list, a list of lists, `{group: list}` or `{name: column}`."""
        names = self.names
        if isinstance(names, dict):
            numbered = all(isinstance(column, int) for column in names.values())
            names = sorted(names, key=names.__getitem__) if numbered else list(names.values())
        parts = [each if isinstance(each, list) else [each] for each in names] if isinstance(names, list) else []
        return tuple(name for part in parts for name in part if isinstance(name, str))


class Info(Foreign):
    """Holds the contents of `meta/info.json`."""

    codebase_version: Literal["v2.0", "v2.1", "v3.0"]
    fps: float = pydantic.Field(gt=0, le=100_000)
    features: dict[str, Declared]
    data_path: str = pydantic.Field(max_length=1000)
    video_path: str = pydantic.Field(default="", max_length=1000)
    chunks_size: PositiveInt = 1000
    total_episodes: NonNegativeInt = 0


class _Listed(Foreign):
    episode_index: NonNegativeInt
    length: NonNegativeInt = 0
    tasks: Any = None


class _Place(Foreign):
    """Says where v3.0 keeps an episode's rows, or one of its videos."""

    chunk_index: NonNegativeInt
    file_index: NonNegativeInt
    from_timestamp: NonNegativeFloat = 0
    to_timestamp: NonNegativeFloat = 0


@dataclasses.dataclass(frozen=True)
class Episode:
    """Describes one episode: its length and the files that hold it."""

    number: int
    length: int
    tables: Mapping[Location, storage.Stamp]
    clips: Mapping[str, Clip]  # By the name of each video feature.
    tasks: tuple[str, ...] = ()
    notes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Any other text in its row of the metadata.


class Meta:
    """Reads a dataset's metadata, checked against the files that are there. Each folder is listed once."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.info = load_json(root / INFO, Info)
        self.is_v3 = self.info.codebase_version == "v3.0"
        self._listings: dict[str, storage.Listing] = {}
        self._by_stem: dict[str, dict[str, str]] = {}

    def stamp(self, name: str) -> storage.Stamp | None:
        """Returns a file's stamp, or None if it is absent or only a stand-in for a download."""
        folder, file = posixpath.split(name)
        stamp = self._list(folder).files.get(file)
        return None if not stamp or is_placeholder_file(self.root / name, stamp.size) else stamp

    def texts(self, kind: str) -> dict[int, str]:
        """Returns the "task" or "subtask" of each index, or none if the dataset has no such file."""
        rows: list[tuple[str, Any]] = []
        if self.stamp(name := f"meta/{kind}s.parquet"):
            with reading(self.root / name), storage.open_stream(self.root / name) as file:
                rows = [(str(self.root / name), row) for row in pq.read_table(file, use_threads=False).to_pylist()]
        elif self.stamp(name := f"meta/{kind}s.jsonl"):
            rows = list(self._json_lines(name))
        texts = {}
        for where, row in rows:
            # In parquet the text is a pandas index, which has no name in most releases.
            text = row.get(kind, row.get("__index_level_0__")) if isinstance(row, dict) else None
            if not isinstance(text, str) or not isinstance(row.get(f"{kind}_index"), int):
                raise LbmError(f"{where} needs a '{kind}_index' and its '{kind}'. Restore the file from its origin.")
            texts[row[f"{kind}_index"]] = text
        return texts

    def measured_features(self) -> set[str]:
        """Lists the features with statistics, which shows that they were recorded."""
        stats: Any = {}
        if self.stamp(name := "meta/episodes_stats.jsonl"):
            stats = next((row.get("stats") for _, row in self._json_lines(name) if isinstance(row, dict)), {})
        elif self.stamp(name := "meta/stats.json"):
            stats = read_json(self.root / name)
        return set(stats) if isinstance(stats, dict) else set()

    def episodes(self, videos: list[str]) -> tuple[dict[int, Episode], list[int]]:
        """Returns the listed episodes in order, and the numbers of those whose metadata is not downloaded.

        A file that is missing has a stamp of size 0.
        """
        counts = self._count_rows() if self.is_v3 else {}
        found = {}
        for where, row in self._episode_rows():
            listed = validate(where, _Listed, row)
            number = listed.episode_index
            if number in found:
                raise LbmError(f"{where}: episode {number} is listed twice. Remove one.")
            tables = counts.get(number) or {self._locate("data_path", "data", number, where, row)[0]: listed.length}
            if self.is_v3 and sum(tables.values()) < listed.length and (absent := self._next_table(where, row, tables)):
                tables = tables | {absent: 0}  # Its rows go on in a table that is not downloaded.
            clips = {}
            for key in videos:
                name, span = self._locate("video_path", f"videos/{key}", number, where, row, video_key=key)
                clips[key] = Clip(self.root / name, self.stamp(name) or _NOT_RECORDED, span)
            tasks = listed.tasks if isinstance(listed.tasks, list) else [listed.tasks]
            found[number] = Episode(
                number,
                sum(tables.values()),
                {self.root / name: self.stamp(name) or _NOT_RECORDED for name in tables},
                clips,
                tuple(each for each in tasks if isinstance(each, str)),
                {key: each for key, each in row.items() if isinstance(each, str) and key != "tasks"},
            )
        expected = range(min(self.info.total_episodes, MAX_EPISODES))
        unlisted = [each for each in expected if each not in found] if len(found) < len(expected) else []
        for number in () if self.is_v3 else unlisted:  # An episode that was removed from the list leaves no table.
            if self.stamp(name := self._locate("data_path", "data", number, "", {})[0]):
                raise LbmError(
                    f"{self.root / 'meta/episodes.jsonl'} lacks episode {number}, which {INFO} counts. Download the "
                    f"meta folder again, or remove {name} if it is not wanted."
                )
        unlisted = unlisted if self.is_v3 else []
        return _with_neighbours(dict(sorted(found.items()))), unlisted

    def _list(self, folder: str) -> storage.Listing:
        if folder not in self._listings:
            self._listings[folder] = storage.list_folder(self.root / folder) or storage.Listing({}, [])
        return self._listings[folder]

    def _walk(self, folder: str, suffix: str, depth: int = 3) -> list[str]:
        listing = self._list(folder)
        names = [f"{folder}/{name}" for name in listing.files if name.endswith(suffix) and name[0] != "."]
        for name in listing.folders if depth else ():
            names += self._walk(f"{folder}/{name}", suffix, depth - 1) if name[0] != "." else []
        return sorted(names, key=natural_order)

    def _episode_rows(self) -> Iterator[tuple[str, Any]]:
        """Yields `(where, row)` for each episode's metadata. `where` locates the row in error messages."""
        if not self.is_v3:
            if not self.stamp("meta/episodes.jsonl"):
                raise LbmError(f"{self.root / 'meta/episodes.jsonl'} is missing. Download the whole meta folder.")
            yield from self._json_lines("meta/episodes.jsonl")
            return
        for name in filter(self.stamp, self._walk("meta/episodes", ".parquet")):
            with reading(path := self.root / name), storage.open_stream(path) as stream:
                file = pq.ParquetFile(stream)
                columns = [each for each in file.schema_arrow.names if not each.startswith("stats/")]
                rows = file.read(columns, use_threads=False).to_pylist()
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows))

    def _count_rows(self) -> dict[int, dict[str, int]]:
        """Finds each episode's rows in all the tables, as LeRobot does. Its own converter has left stale indices."""
        counts: dict[int, dict[str, int]] = collections.defaultdict(dict)
        top = inside(f"{self.root / INFO}: data_path", self.info.data_path).partition("/")[0]
        for name in filter(self.stamp, self._walk(top, ".parquet")):
            try:
                with reading(self.root / name), storage.open_stream(self.root / name) as file:
                    column = pq.ParquetFile(file).read(["episode_index"], use_threads=False)[0]
                    found = pc.value_counts(pc.list_flatten(column) if column.type.num_fields else column)
            except LbmError:  # Reading the episodes that the metadata puts there will name it.
                continue
            for each in found.to_pylist():
                counts[each["values"]][name] = each["counts"]
        return counts

    def _locate(
        self, key: str, prefix: str, number: int, where: str, row: Mapping[str, Any], **camera: str
    ) -> tuple[str, tuple[float, float] | None]:
        """Returns the name of an episode's file, and its span if the file is shared."""
        if self.is_v3:
            at = validate(
                f"{where}, {prefix}", _Place, {each: row.get(f"{prefix}/{each}") for each in _Place.model_fields}
            )
            values = {"chunk_index": at.chunk_index, "file_index": at.file_index}
            return self._fill(key, values | camera), (at.from_timestamp, at.to_timestamp)
        name = self._fill(key, {"episode_index": number, "episode_chunk": number // self.info.chunks_size} | camera)
        return name if self.stamp(name) else self._search(name, number, *camera.values()) or name, None

    def _next_table(self, where: str, row: Mapping[str, Any], tables: Mapping[str, int]) -> str | None:
        """Returns the table that the metadata names for an episode, if it is absent and the rows lie in others."""
        name, _ = self._locate("data_path", "data", row["episode_index"], where, row)
        return None if name in tables or self.stamp(name) else name

    def _search(self, name: str, number: int, camera: str = "") -> str | None:
        """Finds an episode's own file where the template is wrong about its chunk, its padding or its folders."""
        top = name.partition("/")[0]
        if top not in self._by_stem:
            self._by_stem[top] = {}
            for each in self._walk(top, posixpath.splitext(name)[1]):
                if found := re.search(r"episode_0*(\d+)\.\w+$", each):
                    for folder in (*each.split("/")[1:-1], ""):
                        key = f"{folder}/{found[1]}"
                        self._by_stem[top][key] = "" if key in self._by_stem[top] else each  # Two are ambiguous.
        spellings = camera, camera.removeprefix("observation.images.")
        return next(filter(None, (self._by_stem[top].get(f"{each}/{number}") for each in spellings)), None)

    def _fill(self, key: str, values: Mapping[str, Any]) -> str:
        """Fills one of the templates, which are not trusted with `str.format`."""
        template = getattr(self.info, key)
        aliases = {"chunk_index": "episode_chunk", "episode_chunk": "chunk_index", "image_key": "video_key"}

        def substitute(found: re.Match[str]) -> str:
            value = values.get(found[1], values.get(aliases.get(found[1], ""), found[0]))
            return format(value, f"{found[2] or ''}d") if isinstance(value, int) else value

        text = _PLACEHOLDER.sub(substitute, template)
        if not text or "{" in text or "}" in text:
            known = ", ".join(f"{{{name}}}" for name in values)
            raise LbmError(f"{self.root / INFO}: {key} is '{template:.100}'. Give a path that uses only {known}.")
        return inside(f"{self.root / INFO}: {key}", text)

    def _json_lines(self, name: str) -> Iterator[tuple[str, Any]]:
        with io.TextIOWrapper(storage.open_stream(self.root / name), "utf-8-sig", "surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
                where = f"{self.root / name}, line {number}"
                try:
                    row = json.loads(line.encode()) if line.strip() else None
                except (ValueError, RecursionError):
                    raise LbmError(f"{where} is not one JSON object in UTF-8. Restore it from its origin.") from None
                if row is not None:
                    yield where, row


def inside(where: str, text: str) -> str:
    """Returns a path within the dataset. Links are not resolved, since a Hugging Face cache is made of them."""
    name = posixpath.normpath(text.replace("\\", "/"))
    if name.startswith("/") or ".." in name.split("/") or "\0" in text:
        raise LbmError(f"{where} leads outside the dataset, to {text!r:.100}. Give a path within its folder.")
    return name


def _with_neighbours(episodes: dict[int, Episode]) -> dict[int, Episode]:
    """Returns the episodes with each clip of a shared video given its position among that video's other clips."""
    sharing = collections.defaultdict(list)
    for episode in episodes.values():
        for key, clip in episode.clips.items():
            if clip.span:
                sharing[key, clip.path].append((clip.span, episode.number))
    clips = {number: dict(episode.clips) for number, episode in episodes.items()}
    for (key, _), members in sharing.items():
        members.sort(key=lambda each: (each[0][0], each[1]))
        before = np.cumsum([0, *(episodes[number].length for _, number in members)]).tolist()
        following = [*(span[0] for span, _ in members[1:]), np.inf]
        for (_, number), rows, start in zip(members, before, following, strict=False):
            clips[number][key] = dataclasses.replace(
                clips[number][key],
                next_start=start,
                rows_before=rows,
                rows_in_all=before[-1],
                last_end=members[-1][0][1],
            )
    return {number: dataclasses.replace(episode, clips=clips[number]) for number, episode in episodes.items()}
