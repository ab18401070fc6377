"""Write, then rename: a reader sees the old content or the new, never a part."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from lbm_jax.errors import LbmError

_SCRATCH_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch file's path, which replaces `path` if the block succeeds."""
    scratch = _scratch_beside(path)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write, as on a full disk, names no file.
        raise
    finally:
        scratch.unlink(missing_ok=True)


def new_folder(out: Path) -> Path:
    """Checks that `creating_folder` can put a folder at `--out`, and returns its resolved path."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise LbmError(f"--out: {out} is already there, and not empty. Name a new folder.")
    if out.resolve() == Path.cwd():
        raise LbmError(f"--out: {out} is the working directory, which cannot be replaced. Name a new folder.")
    return out.resolve()


@contextlib.contextmanager
def creating_folder(
    path: Path, *, alone: bool = False, keep: bool = True, within: Path | None = None
) -> Iterator[Path]:
    """Yields a scratch folder, which becomes `path` if the block succeeds and no other process got there first.

    With `alone` that is an error, and `keep` then leaves the work beside `path`. The scratch folder lies beside `path`,
    or in `within`. Those that killed processes left there are removed.
    """
    scratch = _scratch_beside(within / path.name if within else path)
    _remove_abandoned(scratch.parent)
    with _holding(scratch):
        scratch.mkdir()
        yield scratch
        for each in (*scratch.rglob("*"), scratch):
            _sync(each)
        try:
            scratch.rename(path)
        except OSError:
            if not path.is_dir():
                raise
            if alone and keep:
                kept = scratch.rename(path.with_name(f"{path.name}-{uuid.uuid4().hex[:4]}"))
                raise LbmError(f"Something else wrote to {path} meanwhile. This result is in {kept}.") from None
            if alone:
                raise LbmError(f"Something else wrote to {path} meanwhile. Name a new folder.") from None
        _sync(path.parent)


@contextlib.contextmanager
def temporary_folder(name: str) -> Iterator[Path]:
    """Yields a private folder under `TMPDIR`, and first removes those that killed processes left there."""
    scratch = _scratch_beside(Path(tempfile.gettempdir(), f"lbm-{name}"))
    _remove_abandoned(scratch.parent, f".lbm-{name}")
    with _holding(scratch):
        scratch.mkdir(0o700)
        yield scratch


@contextlib.contextmanager
def _holding(scratch: Path, timeout: float = -1) -> Iterator[None]:
    """Marks a scratch folder as in use, by a lock that ends with its process. It removes both afterwards."""
    lock = scratch.with_name(f"{scratch.name}.lock")
    with filelock.FileLock(lock, timeout=timeout):
        try:
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.unlink(missing_ok=True)


def _remove_abandoned(folder: Path, prefix: str = "") -> None:
    for lock_or_scratch in list(folder.glob(f"{prefix}.*.partial*")):
        scratch = folder / lock_or_scratch.name.removesuffix(".lock")
        if _SCRATCH_NAME.fullmatch(scratch.name) and not scratch.is_file():
            # It may be in use, or belong to another user.
            with contextlib.suppress(filelock.Timeout, OSError), _holding(scratch, timeout=0):
                pass


def _sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    unsupported = (OSError,) if path.is_dir() else ()  # Some network file systems cannot sync a folder.
    with contextlib.suppress(*unsupported):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically."""
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    """Writes a value as indented JSON, atomically."""
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())
