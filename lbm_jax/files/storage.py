"""Reading that works alike on a disk and in a bucket."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lbm_jax.files import buckets
from lbm_jax.files.buckets import BucketPath
from lbm_jax.files.paths import Location


class Stamp(NamedTuple):
    """Changes whenever a file does."""

    size: int
    version: str


class Listing(NamedTuple):
    files: dict[str, Stamp]
    folders: list[str]


def list_folder(folder: Location) -> Listing | None:
    """None if there is no such folder."""
    if isinstance(folder, BucketPath):
        files, folders = buckets.list_folder(folder)
        return Listing({name: Stamp(*files[name]) for name in files}, folders) if files or folders else None
    if not folder.is_dir():
        return None
    entries = list(os.scandir(folder))
    stats = {entry.name: entry.stat() for entry in entries if entry.is_file()}
    # Copying tools can restore the time of modification, but not that of the last change.
    stamps = {name: Stamp(stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}") for name, stat in stats.items()}
    return Listing(stamps, [entry.name for entry in entries if entry.is_dir()])


def has_file(folder: Location, name: str) -> bool:
    return name in buckets.list_folder(folder)[0] if isinstance(folder, BucketPath) else (folder / name).is_file()


def absolute(path: Location) -> Location:
    return path.resolve() if isinstance(path, Path) else path


def open_stream(path: Location) -> BinaryIO:
    return path.open("rb") if isinstance(path, Path) else buckets.open_stream(path)


def read_range(path: Location, offset: int, length: int) -> bytes:
    if isinstance(path, BucketPath):
        return buckets.read_range(path, offset, length)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)


def read_ranges(ranges: Sequence[tuple[Location, int, int]]) -> list[bytes]:
    """Takes (path, offset, length). Those in buckets are all requested at once."""
    remote = iter(
        buckets.read_ranges([(path, start, size) for path, start, size in ranges if isinstance(path, BucketPath)])
    )
    return [next(remote) if isinstance(each[0], BucketPath) else read_range(*each) for each in ranges]
