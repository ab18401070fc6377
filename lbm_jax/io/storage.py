"""Paths as users write them, and reading that works alike on a disk and in a bucket."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lbm_jax.errors import LbmError
from lbm_jax.io import buckets
from lbm_jax.io.buckets import SCHEMES, BucketPath

Location = Path | BucketPath


def local_path(text: str | os.PathLike[str], where: str = "") -> Path:
    """Expands `~` as a shell does, and refuses a URL. `where` starts the error's message."""
    if "://" in os.fspath(text):
        raise LbmError(f"{where}{text} is not a local path. Copy or mount it, and name that.")
    return Path(os.path.expanduser(text))  # Path.expanduser raises for an unknown user.


def location(text: str | os.PathLike[str], where: str = "") -> Location:
    """Parses a local path, or the address of a folder in a bucket. `where` starts the error's message."""
    scheme, is_url, rest = os.fspath(text).partition("://")
    if not is_url:
        return local_path(text)
    bucket, _, key = rest.partition("/")
    if scheme not in SCHEMES or not bucket:
        raise LbmError(f"{where}{text} cannot be read. Give a local path, gs://BUCKET/FOLDER or s3://BUCKET/FOLDER.")
    return BucketPath(scheme, bucket, key.strip("/"))


class Stamp(NamedTuple):
    """Identifies a version of a file: it changes whenever the file does."""

    size: int
    version: str


class Listing(NamedTuple):
    files: dict[str, Stamp]
    folders: list[str]


def list_folder(folder: Location) -> Listing | None:
    """Returns a folder's files and subfolders, or None if there is no such folder."""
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
    """Returns whether a folder has a file of this name."""
    return name in buckets.list_folder(folder)[0] if isinstance(folder, BucketPath) else (folder / name).is_file()


def absolute(path: Location) -> Location:
    """Resolves a local path, and returns a bucket's path unchanged."""
    return path.resolve() if isinstance(path, Path) else path


def open_stream(path: Location) -> BinaryIO:
    """Opens a file for reading bytes."""
    return path.open("rb") if isinstance(path, Path) else buckets.open_stream(path)


def read_range(path: Location, offset: int, length: int) -> bytes:
    """Returns `length` bytes of a file, from `offset` on."""
    if isinstance(path, BucketPath):
        return buckets.read_range(path, offset, length)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)


def read_ranges(ranges: Sequence[tuple[Location, int, int]]) -> list[bytes]:
    """Reads many (path, offset, length) ranges, in order. Those in buckets are all requested at once."""
    remote = iter(
        buckets.read_ranges([(path, start, size) for path, start, size in ranges if isinstance(path, BucketPath)])
    )
    return [next(remote) if isinstance(each[0], BucketPath) else read_range(*each) for each in ranges]
