"""A run's files, on a disk or in a bucket. A run in a bucket is written to a local folder, and copied from there."""

import contextlib
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import filelock

from lbm_jax.errors import LbmError
from lbm_jax.io import buckets, cache, locks, storage
from lbm_jax.io.buckets import BucketPath
from lbm_jax.io.storage import Location
from lbm_jax.policy.loading import KEPT_FOLDER, kept_steps
from lbm_jax.policy.manifest import MANIFEST_FILE, POLICY_FOLDER

CHECKPOINTS_FOLDER = "checkpoints"
COMMIT_FILE = "commit_success.txt"  # Orbax's mark of a whole checkpoint.

_LOCK_FILE = ".lock"
_UNFINISHED = ".orbax-checkpoint-tmp"


class RunFolder:
    """Manages a run's files. Its methods take names that are paths relative to the run's folder."""

    def __init__(self, place: Location, process: int = 0) -> None:
        if isinstance(place, Path) and place.exists() and not place.is_dir():
            raise LbmError(f"--workdir: {place} is a file. Name a folder.")
        self.place = place
        self.bucket = place if isinstance(place, BucketPath) else None
        local = place if isinstance(place, Path) else cache.place("runs", [str(place), process])
        self.local = local.resolve()
        self._is_ours: Callable[[], bool] = lambda: True
        self._pushed: dict[Path, tuple[int, int]] = {}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the run's lock during the block, or raises `LbmError` if another job has it."""
        with contextlib.ExitStack() as stack:
            try:
                if self.bucket:
                    self._is_ours = stack.enter_context(locks.leased(self.bucket / _LOCK_FILE))
                else:
                    new = [each for each in (self.local, *self.local.parents) if not each.exists()]
                    self.local.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(filelock.FileLock(self.local / _LOCK_FILE, timeout=0))
                    stack.callback(self._remove_if_unused, new)
            except (locks.Held, filelock.Timeout):
                raise LbmError(
                    f"--workdir: another job is writing to {self.place}. Stop it, or name another."
                ) from None
            yield

    @contextlib.contextmanager
    def staging(self) -> Iterator[None]:
        """Provides the local folder of a run in a bucket during the block, and clears what a killed job left in it."""
        if not self.bucket:
            yield
            return
        shutil.rmtree(self.local, ignore_errors=True)
        self.local.mkdir(parents=True)
        yield
        # Not after an error: a save may be under way, and would upload a part of its files and report success.
        shutil.rmtree(self.local, ignore_errors=True)

    def has(self, name: str) -> bool:
        """Returns whether the run has a file or a folder of this name."""
        parent, _, last = name.rpartition("/")
        listing = storage.list_folder(self.place / parent)
        return listing is not None and (last in listing.files or last in listing.folders)

    def saved_steps(self) -> list[int]:
        """Returns the steps that have a complete checkpoint, in order."""
        names = filter(str.isdecimal, self._folders_in(CHECKPOINTS_FOLDER))
        return sorted(int(name) for name in names if self.has(f"{CHECKPOINTS_FOLDER}/{name}/{COMMIT_FILE}"))

    def remove_checkpoint(self, name: int | str) -> None:
        """Removes a checkpoint, given its step or its folder's name."""
        _remove(self.place / f"{CHECKPOINTS_FOLDER}/{name}", COMMIT_FILE)

    def remove_policies(self, but: Collection[int] = ()) -> None:
        """Removes the kept policies of all steps except those in `but`."""
        for name in filter(str.isdecimal, self._folders_in(KEPT_FOLDER)):
            if int(name) not in but:
                _remove(self.place / f"{KEPT_FOLDER}/{name}", MANIFEST_FILE)

    def remove_unfinished(self) -> None:
        """Removes what killed jobs left unfinished. Call it with the lock, before any process writes."""
        saved = self.saved_steps()
        for name in self._folders_in(CHECKPOINTS_FOLDER):
            if name.partition(_UNFINISHED)[0].isdecimal() and name not in map(str, saved):
                self.remove_checkpoint(name)
        # The steps after the last checkpoint will be trained again.
        self.remove_policies(but=[step for step in kept_steps(self.place) if step <= max(saved, default=0)])
        for folder in (self.local, self.local / POLICY_FOLDER, self.local / KEPT_FOLDER):
            for scratch in folder.glob(".*.partial"):
                scratch.unlink()

    def pull(self, name: str) -> None:
        """Copies a file or a folder from the bucket, if it is there."""
        if self.bucket and self.has(name):
            names = [f"{name}/{each}" for each in buckets.walk(self.bucket / name)] or [name]
            buckets.download({self.bucket / each: self.local / each for each in names})

    def push(self, *names: str, only: Callable[[Path], bool] = lambda _: True) -> None:
        """Copies files and folders to the bucket, where they have changed."""
        if not self.bucket:
            return
        if not self._is_ours():
            raise LbmError(f"Another job took over {self.place} while this one was cut off. This one has stopped.")
        found = (each for name in names for each in (self.local / name, *(self.local / name).rglob("*")))
        stats = {path: path.stat() for path in found if path.is_file() and only(path)}
        stamps = {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}
        changed = [path for path, stamp in stamps.items() if self._pushed.get(path) != stamp]
        buckets.upload({self.bucket / path.relative_to(self.local).as_posix(): _content(path) for path in changed})
        self._pushed = {path: stamp for path, stamp in (self._pushed | stamps).items() if path.exists()}

    def _remove_if_unused(self, folders: list[Path]) -> None:
        """Removes new `folders` that hold only the lock, so that a mistaken command leaves nothing behind.

        FileLock allows for its file being deleted.
        """
        with contextlib.suppress(OSError):
            if folders and [each.name for each in self.local.iterdir()] == [_LOCK_FILE]:
                (self.local / _LOCK_FILE).unlink()
                for folder in folders:
                    folder.rmdir()

    def _folders_in(self, name: str) -> list[str]:
        listing = storage.list_folder(self.place / name)
        return listing.folders if listing else []


def _remove(folder: Location, mark: str) -> None:
    """Removes the mark first, so that a removal that is cut short leaves nothing that looks whole."""
    if isinstance(folder, BucketPath):
        buckets.delete([folder / mark])
        buckets.delete(folder / each for each in buckets.walk(folder))
    else:
        (folder / mark).unlink(missing_ok=True)
        shutil.rmtree(folder)


def _content(path: Path) -> Path | bytes:
    """Returns what to upload for a file: its path, or for a log its bytes, since a log may grow during the upload."""
    return path.read_bytes() if path.suffix == ".jsonl" or "tfevents" in path.name else path
