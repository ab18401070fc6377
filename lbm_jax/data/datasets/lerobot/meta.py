"""The `meta` folder of a LeRobot dataset: its features, its tasks, and the files of each episode."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from lbm_jax.errors import LbmError
from lbm_jax.io.schema import read_json, validate
from lbm_jax.tools.importers.origin import Foreign, is_missing, natural_order, reading

INFO = "meta/info.json"
_MAX_LINE = 16 * 2**20
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d{0,2})d)?\}")


class Declared(Foreign):
    dtype: str = pydantic.Field(pattern=r"^(video|image|string|bool|u?int\d+|float\d+|double)$")
    shape: tuple[NonNegativeInt, ...] = ()
    names: Any = None
    info: dict[str, Any] = pydantic.Field({})
    video_info: dict[str, Any] = pydantic.Field({})  # As `info` was first called.


class Info(Foreign):
    codebase_version: Literal["v2.0", "v2.1", "v3.0"]
    fps: float = pydantic.Field(gt=0, le=100_000)
    features: dict[str, Declared]
    data_path: str = pydantic.Field(max_length=1000)
    video_path: str = pydantic.Field(default="", max_length=1000)
    chunks_size: PositiveInt = 1000
    total_episodes: NonNegativeInt = 0


class Listed(Foreign):
    episode_index: NonNegativeInt
    length: NonNegativeInt


class Place(Foreign):
    """Where v3.0 keeps an episode's rows, or one of its videos."""

    chunk_index: NonNegativeInt
    file_index: NonNegativeInt
    from_timestamp: NonNegativeFloat = 0
    to_timestamp: NonNegativeFloat = 0


class Task(Foreign):
    task_index: int
    task: str


def episode_rows(root: Path, info: Info) -> Iterator[tuple[str, Any]]:
    """Each row, after the place that errors name."""
    if info.codebase_version != "v3.0":
        yield from _json_lines(root / "meta/episodes.jsonl")
        return
    for path in sorted((root / "meta/episodes").glob("*/[!.]*.parquet"), key=natural_order):
        if not is_missing(path):
            with reading(path), pq.ParquetFile(pa.OSFile(str(path))) as file:
                rows = file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")])
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows.to_pylist()))


def place(where: str, row: Mapping[str, Any], prefix: str) -> Place:
    return validate(f"{where}, {prefix}", Place, {key: row.get(f"{prefix}/{key}") for key in Place.model_fields})


def read_tasks(root: Path, info: Info) -> dict[int, str]:
    if info.codebase_version != "v3.0":
        rows = list(_json_lines(root / "meta/tasks.jsonl"))
    else:
        path = _required(root / "meta/tasks.parquet")
        with reading(path), pq.ParquetFile(pa.OSFile(str(path))) as file:
            # The text is a pandas index, which has no name in most releases.
            rows = [(str(path), {"task": row.get("__index_level_0__"), **row}) for row in file.read().to_pylist()]
    return {task.task_index: task.task for task in (validate(where, Task, row) for where, row in rows)}


def measured_features(root: Path) -> set[str]:
    """Those with statistics, which shows that they were recorded."""
    stats: Any = {}
    if not is_missing(path := root / "meta/episodes_stats.jsonl"):
        stats = next((row.get("stats") for _, row in _json_lines(path) if isinstance(row, dict)), {})
    elif not is_missing(path := root / "meta/stats.json"):
        stats = read_json(path)
    return set(stats) if isinstance(stats, dict) else set()


def fill(root: Path, key: str, template: str, **values: int | str) -> Path:
    """A path from one of the templates, which are not trusted with `str.format`."""

    def substitute(found: re.Match[str]) -> str:
        value = values.get(found[1], found[0])
        return format(value, f"{found[2] or ''}d") if isinstance(value, int) else value

    text = _PLACEHOLDER.sub(substitute, template)
    if not text or "{" in text or "}" in text:
        known = ", ".join(f"{{{name}}}" for name in values)
        raise LbmError(f"{root / INFO}: {key} is '{template:.100}'. Give a path that uses only {known}.")
    return inside(root, f"{root / INFO}: {key}", text)


def inside(root: Path, where: str, text: str) -> Path:
    """Links are not resolved, because a Hugging Face cache is made of links that lead outside."""
    path = Path(os.path.normpath(text.replace("\\", "/")))
    if path.is_absolute() or ".." in path.parts or "\0" in text:
        raise LbmError(f"{where} leads outside the dataset, to {text!r:.100}. Give a path within its folder.")
    return root / path


def _required(path: Path) -> Path:
    if is_missing(path):
        raise LbmError(f"{path} is missing. Download the whole meta folder; even --skip-missing needs it.")
    return path


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with _required(path).open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
            where = f"{path}, line {number}"
            try:
                row = json.loads(line.encode()) if line.strip() else None
            except (ValueError, RecursionError):
                raise LbmError(f"{where} is not one JSON object in UTF-8. Restore the file from its origin.") from None
            if row is not None:
                yield where, row
