"""A list of a folder's files with their checksums, which shows whether any is damaged."""

import contextlib
import json
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from lbm_jax.files import atomic

LIST_FILE = ".checksums.json"
ALWAYS_READ_BYTES = 4 * 2**20  # A larger file is read again only once its size or times have changed.

_PIECE_BYTES = 2**16


class _Listed(NamedTuple):
    checksum: int
    stamp: list[int]


def write(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    listed = {path.relative_to(folder).as_posix(): _Listed(_checksum(path), _stamp(path)) for path in files}
    (folder / LIST_FILE).write_text(json.dumps(listed))


def match(folder: Path, names: Collection[str] | None = None) -> bool:
    """Checks the files against their list: those named, or else all. Without a list, they do not match."""
    try:
        listed = {name: _Listed(*each) for name, each in json.loads((folder / LIST_FILE).read_bytes()).items()}
        restamped = {}
        for name in listed if names is None else names:
            stamp = _stamp(folder / name)
            is_large = stamp[0] > ALWAYS_READ_BYTES
            if is_large and stamp == listed[name].stamp:
                continue
            if _checksum(folder / name) != listed[name].checksum:
                return False
            if is_large:
                restamped[name] = listed[name]._replace(stamp=stamp)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return False
    if restamped:  # They were copied or touched, and need not be read again.
        with contextlib.suppress(OSError):  # The folder may be read-only.
            atomic.write_bytes(folder / LIST_FILE, json.dumps(listed | restamped).encode())
    return True


def _stamp(path: Path) -> list[int]:
    """A program can restore a file's time of modification, but not that of its last change."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            checksum = zlib.crc32(piece, checksum)
    return checksum
