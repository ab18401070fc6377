"""The cache of things that can be computed again: indexes, statistics and text embeddings.

Entries are used from a local folder, since they are mapped into memory. Where `LBM_CACHE` is a bucket, that folder
holds copies, and the bucket has each entry as one tar archive, so that it appears whole.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from lbm_jax.errors import LbmError
from lbm_jax.files import atomic, buckets
from lbm_jax.files.buckets import BucketPath
from lbm_jax.files.lease import leased
from lbm_jax.files.paths import Location, location

_ARCHIVE = ".tar"


def root() -> Path:
    if isinstance(configured := _configured(), Path):
        return configured
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lbm_jax"
    # Apart from the other entries, so that each one here is known to be in the bucket too.
    return default / "buckets" / digest(str(configured)) if configured else default


def digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def entry(kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, filled by `build` the first time. The key must hold everything the content depends on."""
    path = place(kind, key)
    if not path.is_dir():
        _fill(path, build, timeout=-1)
    return path


def place(kind: str, key: Any) -> Path:
    return root() / kind / digest(key)


def try_entry(kind: str, key: Any, build: Callable[[Path], None]) -> None:
    """Like `entry`, but does not wait for another process that is building it."""
    with contextlib.suppress(filelock.Timeout):
        _fill(place(kind, key), build, timeout=0)


def entries(store: Path) -> list[Path]:
    """All the entries in a folder of the cache, with those that only the bucket had."""
    if remote := _in_bucket(store):
        for name in buckets.list_folder(remote)[0]:
            if name.endswith(_ARCHIVE):
                _fill(store / name.removesuffix(_ARCHIVE), lambda _: None, timeout=-1)
    return sorted(store.glob("[!.]*"))


@contextlib.contextmanager
def adding_to(store: Path) -> Iterator[None]:
    """Waits until no other process, on any host, adds entries to this folder of the cache."""
    store.mkdir(parents=True, exist_ok=True)
    remote = _in_bucket(store / ".lock")
    with filelock.FileLock(store / ".lock"), leased(remote, wait=True) if remote else contextlib.nullcontext():
        yield


def _fill(path: Path, build: Callable[[Path], None], timeout: float) -> None:
    """The lock spares the others the work, and ends with its process. The rename is what keeps an entry whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=timeout):
        if not path.is_dir():
            for abandoned in path.parent.glob(f".{path.name}.*.partial"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with atomic.creating_folder(path) as scratch:
                remote = _in_bucket(path, _ARCHIVE)
                if not (remote and _fetch(remote, scratch)):
                    build(scratch)
                    if remote:
                        _publish(scratch, remote)


def _configured() -> Location | None:
    return location(text, "LBM_CACHE: ") if (text := os.environ.get("LBM_CACHE")) else None


def _in_bucket(path: Path, suffix: str = "") -> BucketPath | None:
    bucket = _configured()
    return bucket / (path.relative_to(root()).as_posix() + suffix) if isinstance(bucket, BucketPath) else None


def _fetch(remote: BucketPath, folder: Path) -> bool:
    try:
        stream = buckets.open_stream(remote)
    except FileNotFoundError:
        return False
    try:
        with stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:  # An entry has only plain files, and nothing else is made of an archive.
                if member.isfile() and (content := archive.extractfile(member)):
                    with (folder / Path(member.name).name).open("wb") as file:
                        shutil.copyfileobj(content, file)
    except tarfile.TarError:
        raise LbmError(f"LBM_CACHE: {remote} is damaged. Delete it, and it will be computed again.") from None
    return True


def _publish(folder: Path, remote: BucketPath) -> None:
    files, packed = sorted(folder.iterdir()), folder / _ARCHIVE
    with tarfile.open(packed, "w") as archive:
        for file in files:
            archive.add(file, file.name)
    buckets.upload({remote: packed})
    packed.unlink()
