"""The cache of things that can be computed again: indexes, statistics, text embeddings and resized frames.

Entries are used from a local folder, since they are mapped into memory. Where `LBM_CACHE` is a bucket, that folder
holds copies, and the bucket has each entry as one tar archive, so that it appears whole. Every entry lists its
files' checksums, and one that does not match them is built again.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from lbm_jax.io import atomic, buckets
from lbm_jax.io.buckets import BucketPath
from lbm_jax.io.locks import leased
from lbm_jax.io.storage import Location, location
from lbm_jax.progress import notice

CHECKSUMS_FILE = ".checksums.json"
ALWAYS_READ_BYTES = 4 * 2**20  # A larger file is read again only once its size or times have changed.

_PIECE_BYTES = 2**16

_ARCHIVE = ".tar"


class _Listed(NamedTuple):
    checksum: int
    stamp: list[int]


def _write_checksums(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    listed = {path.relative_to(folder).as_posix(): _Listed(_checksum(path), _stamp(path)) for path in files}
    (folder / CHECKSUMS_FILE).write_text(json.dumps(listed))


def is_intact(folder: Path, names: Collection[str] | None = None) -> bool:
    """Checks the files against their list: those named, or else all. Without a list, they do not match."""
    try:
        listed = {name: _Listed(*each) for name, each in json.loads((folder / CHECKSUMS_FILE).read_bytes()).items()}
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
            atomic.write_bytes(folder / CHECKSUMS_FILE, json.dumps(listed | restamped).encode())
    return True


def _stamp(path: Path) -> list[int]:
    """Returns a file's size, mtime and ctime. A program can restore the mtime, but not the ctime."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            checksum = zlib.crc32(piece, checksum)
    return checksum


class _Lost(Exception):
    """Signals that the bucket's copy of an entry is damaged, and that only its key's owner can build it again."""


def root() -> Path:
    """Returns the cache's local folder."""
    if isinstance(configured := _configured(), Path):
        return configured
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lbm_jax"
    # Apart from the other entries, so that each one here is known to be in the bucket too.
    return default / "buckets" / digest(str(configured)) if configured else default


def digest(key: Any) -> str:
    """Returns a short hash of a key that JSON can hold."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def entry(kind: str, key: Any, build: Callable[[Path], None], *, shared: bool = True) -> Path:
    """Returns the folder for `key`, which `build` fills the first time, and again if it is damaged.

    The key must hold everything the content depends on. An entry that is not `shared` stays out of the bucket.
    """
    path = place(kind, key)
    if not is_intact(path):
        _fill(path, build, shared=shared)
    return path


def has(kind: str, key: Any) -> bool:
    """Tells whether this host has the entry, undamaged."""
    return is_intact(place(kind, key))


def is_stored(kind: str, key: Any) -> bool:
    """Tells whether this host or the cache's bucket has the entry."""
    return has(kind, key) or bool((remote := in_bucket(place(kind, key), _ARCHIVE)) and buckets.exists(remote))


def find(kind: str, key: Any) -> Path | None:
    """Returns an entry's folder, from the bucket if need be, or None if nothing has built it."""
    with contextlib.suppress(_Lost):
        return entry(kind, key, _cannot_build) if is_stored(kind, key) else None
    return None


def place(kind: str, key: Any) -> Path:
    """Returns the path of an entry's folder, whether or not it exists."""
    return root() / kind / digest(key)


def try_entry(kind: str, key: Any, build: Callable[[Path], None]) -> None:
    """Builds an entry as `entry` does, but does not wait for another process that is building it."""
    with contextlib.suppress(filelock.Timeout):
        _fill(place(kind, key), build, timeout=0)


def entries(store: Path) -> list[Path]:
    """Lists the entries in a folder of the cache, with those that only the bucket had. `verify` each before its use."""
    if remote := in_bucket(store):
        for name in buckets.list_folder(remote)[0]:
            if name.endswith(_ARCHIVE) and not (path := store / name.removesuffix(_ARCHIVE)).is_dir():
                try:
                    _fill(path, _cannot_build)
                except _Lost:
                    buckets.delete([remote / name])
    return sorted(store.glob("[!.]*"))


def verify(path: Path, names: Collection[str] | None = None) -> bool:
    """Returns whether an entry, or its files in `names`, is intact. A damaged entry is removed."""
    if is_intact(path, names):
        return True
    with _lock(path):
        return _keep_if_intact(path)


@contextlib.contextmanager
def adding_to(store: Path) -> Iterator[None]:
    """Waits until no other process, on any host, adds entries to this folder of the cache."""
    store.mkdir(parents=True, exist_ok=True)
    remote = in_bucket(store / ".lock")
    with filelock.FileLock(store / ".lock"), leased(remote, wait=True) if remote else contextlib.nullcontext():
        yield


def _lock(path: Path, timeout: float = -1) -> filelock.BaseFileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=timeout)


def _fill(path: Path, build: Callable[[Path], None], *, timeout: float = -1, shared: bool = True) -> None:
    """Fetches or builds an entry under its lock, unless it is intact.

    The lock spares the others the work, and ends with its process. The rename is what keeps an entry whole.
    """
    # With a folder of its own, finding what a killed build left needs no list of all the other entries.
    within = path.with_name(f".{path.name}.build")
    remote = in_bucket(path, _ARCHIVE) if shared else None
    with _lock(path, timeout):
        if _keep_if_intact(path):
            return
        try:
            with atomic.creating_folder(path, within=within) as scratch:
                if not (remote and _fetch(remote, scratch)):
                    build(scratch)
                    _write_checksums(scratch)
                    if remote:
                        _publish(scratch, remote)
        finally:
            with contextlib.suppress(OSError):
                within.rmdir()


def _keep_if_intact(path: Path) -> bool:
    """Returns whether an entry is intact, and removes it if not. Call it with the entry's lock."""
    if is_intact(path):
        return True
    if path.exists():
        if (path / CHECKSUMS_FILE).exists():  # An entry in the older format has no checksums.
            notice(f"The cache entry {path} is damaged, and will be made again.")
        shutil.rmtree(path)
    return False


def _cannot_build(folder: Path) -> None:
    raise _Lost


def _configured() -> Location | None:
    return location(text, "LBM_CACHE: ") if (text := os.environ.get("LBM_CACHE")) else None


def in_bucket(path: Path, suffix: str = "") -> BucketPath | None:
    """Returns the bucket's counterpart of a path in the cache, or None if the cache has no bucket."""
    bucket = _configured()
    return bucket / (path.relative_to(root()).as_posix() + suffix) if isinstance(bucket, BucketPath) else None


def _fetch(remote: BucketPath, folder: Path) -> bool:
    """Unpacks the bucket's copy of an entry, and returns whether it is intact. If not, the folder is left empty."""
    try:
        stream = buckets.open_stream(remote)
    except FileNotFoundError:
        return False
    with contextlib.suppress(tarfile.TarError), stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:  # An entry has only plain files, and nothing else is made of an archive.
            if member.isfile() and (content := archive.extractfile(member)):
                with (folder / Path(member.name).name).open("wb") as file:
                    shutil.copyfileobj(content, file)
    if is_intact(folder):
        return True
    for path in folder.iterdir():
        path.unlink()
    return False


def _publish(folder: Path, remote: BucketPath) -> None:
    files = sorted(folder.iterdir())
    packed = folder / _ARCHIVE
    with tarfile.open(packed, "w") as archive:
        for file in files:
            archive.add(file, file.name)
    buckets.upload({remote: packed})
    packed.unlink()
