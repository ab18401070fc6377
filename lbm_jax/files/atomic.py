"""Write, then rename: a reader sees the old content or the new, never a part."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lbm_jax.errors import LbmError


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
    """Where `creating_folder` can put the folder that `--out` names."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise LbmError(f"--out: {out} is already there, and not empty. Name a new folder.")
    if out.resolve() == Path.cwd():
        raise LbmError(f"--out: {out} is the working directory, which cannot be replaced. Name a new folder.")
    return out.resolve()


@contextlib.contextmanager
def creating_folder(path: Path, *, alone: bool = False) -> Iterator[Path]:
    """Yields a scratch folder, which becomes `path` if the block succeeds and no other process got there first.

    With `alone` that is an error, and the work is kept beside `path`.
    """
    scratch = _scratch_beside(path)
    scratch.mkdir()
    try:
        yield scratch
        try:
            scratch.rename(path)
        except OSError:
            if not path.is_dir():
                raise
            if alone:
                kept = scratch.rename(path.with_name(f"{path.name}-{uuid.uuid4().hex[:4]}"))
                raise LbmError(f"Something else wrote to {path} meanwhile. This result is in {kept}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())
