"""Tells a dataset's format from its files, and lists its episodes."""

import os
import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from lbm_jax.data.datasets.foreign import is_missing, natural_order
from lbm_jax.data.datasets.lerobot.meta import INFO
from lbm_jax.errors import LbmError
from lbm_jax.tools.importers.hdf5 import hdf5_layout, list_hdf5
from lbm_jax.tools.importers.lerobot import list_lerobot
from lbm_jax.tools.importers.origin import Origin
from lbm_jax.tools.importers.replay_buffer import is_replay_buffer, list_replay_buffer
from lbm_jax.tools.importers.tri import list_tri

MAX_ENTRIES = 1_000_000
_EXPECTED = (
    f"Give a LeRobot folder (with {INFO}), a zarr replay buffer, robomimic or ALOHA .hdf5 files, ROS 2 bags, or "
    "TRI's tasks folder."
)


def open_origin(path: Path, format: str | None, exclude: Collection[str], topics: Path | None) -> tuple[str, Origin]:
    """Detects the format at the absolute `path`, and returns it with the dataset's episodes.

    `format` chooses among several formats in one folder.
    """
    if not path.exists():
        raise LbmError(f"{path} does not exist. {_EXPECTED}")
    if path.suffix == ".zip" and path.is_file() and not zipfile.is_zipfile(path):
        raise LbmError(f"{path} is not a whole zip file. Download it again.")
    found, others = _search(path)
    if (path / INFO).exists() and format in (None, "lerobot"):
        return "lerobot", list_lerobot(path, exclude)
    awaited = found.pop("awaited", [])
    if format is None and others:
        raise LbmError(f"{others[0]} has neither robomimic's layout nor ALOHA's. Pass --format to import the rest.")
    if format is None and len(found) > 1:
        raise LbmError(f"{path} holds several formats: {', '.join(sorted(found))}. Choose one with --format.")
    format = format or next(iter(found), None)
    if format is None or format not in found:
        problem = f"{awaited[0]} is not downloaded" if awaited else f"{path} holds no {format or 'known'} dataset"
        raise LbmError(f"{problem}. {_EXPECTED}")
    if format == "lerobot":
        raise LbmError(f"{path} has LeRobot datasets inside it. Name one of them, such as {found[format][0]}.")
    if format == "zarr":
        first, *more = found[format]
        if more:
            raise LbmError(f"{path} holds several replay buffers. Name one of them, such as {first}.")
        return format, list_replay_buffer(first, exclude)
    root = path.parent if path.is_file() or found[format] == [path] else path
    if format == "rosbag":
        from lbm_jax.tools.importers.ros_bag import list_bags

        return format, list_bags(root, sorted(found[format], key=natural_order), topics)
    if format == "tri":
        return format, list_tri(root, sorted(found[format], key=natural_order))
    return format, list_hdf5(root, sorted(found[format] + awaited, key=natural_order), format)


def _search(top: Path) -> tuple[dict[str, list[Path]], list[Path]]:
    """Returns the paths under `top` by format, and the HDF5 files of no known layout.

    HDF5 files that are not downloaded yet are listed under `awaited`.
    """
    found: dict[str, list[Path]] = {}
    pending = [top]
    seen = set()
    others = []
    entries = 0
    while pending:
        path = pending.pop()
        format = None
        if (path == top or path.is_dir() or path.name.endswith(".zarr.zip")) and is_replay_buffer(path):
            format = "zarr"
        elif _is_bag(path):
            format = "rosbag"
        elif not path.is_dir():
            if path.suffix.lower() in (".hdf5", ".h5") or (path == top and _starts_as_hdf5(path)):
                format = "awaited" if is_missing(path) else hdf5_layout(path)
                others += [] if format else [path]
        elif (path / INFO).exists():
            format = "lerobot"
        elif re.fullmatch(r"episode_\d+", path.name) and (
            path.parent.name == "diffusion_spartan" or (path / "processed").is_dir()
        ):
            format = "tri"
        elif (real := path.resolve()) not in seen:  # Links may form a loop.
            seen.add(real)
            names = sorted((name for name in os.listdir(path) if name[0] != "." and name != "lost+found"), reverse=True)
            if (entries := entries + len(names)) > MAX_ENTRIES:
                raise LbmError(f"{top} holds more than {MAX_ENTRIES} files. Name the dataset's own folder.")
            pending += (path / name for name in names)
        if format:
            found.setdefault(format, []).append(path)
    return found, others


def _is_bag(path: Path) -> bool:
    """Tells whether the path is a bag's folder, or one of its files."""
    if path.is_dir():
        return (path / "metadata.yaml").is_file() and any(map(_is_bag, path.glob("*.[md][cb]*")))
    return path.name.endswith((".mcap", ".db3", ".mcap.zstd", ".db3.zstd"))


def _starts_as_hdf5(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x89HDF"
