"""What the readers of other programs' formats share: keys, limits, and the errors of missing or damaged files."""

import contextlib
import errno
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from lbm_jax.errors import LbmError
from lbm_jax.io import storage
from lbm_jax.io.schema import Schema
from lbm_jax.io.storage import Location

ABOUT = "episode_metadata/"  # Starts the key of a feature of the whole episode.
LANGUAGE = "language_instruction"
MAX_EPISODES = 500_000
MAX_STEPS = 1_000_000
AGAIN = "Download it again, or remove it and pass --skip-missing."

_NOT_THE_FILES_FAULT = errno.EACCES, errno.EPERM, errno.EIO, errno.EMFILE, errno.ESTALE, errno.ENOMEM


class IncompleteEpisode(LbmError):
    """Reports that a file lacks part of one episode, and the other episodes can still be used."""

    def __init__(self, file: Location, problem: str, remedy: str = "Download it again.") -> None:
        super().__init__(file, problem, remedy)
        self.file = file
        self.cause = f"{file} {problem}"

    def __str__(self) -> str:
        return f"{self.cause}. {self.args[2]}"


class Foreign(Schema):
    """Validates part of another program's file, in which unknown keys are allowed."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def is_missing(path: Path) -> bool:
    """Tells whether a file is absent, or is only a stand-in for a download: empty, or a Git LFS pointer."""
    return not path.is_file() or is_placeholder_file(path, path.stat().st_size)


def is_placeholder_file(path: Location, size: int) -> bool:
    """Tells whether a file of `size` bytes is empty or a Git LFS pointer."""
    return not size or (size <= 200 and storage.read_range(path, 0, size).startswith(b"version https://git-lfs"))


@contextlib.contextmanager
def reading(path: Location, remedy: str = AGAIN) -> Iterator[None]:
    """Turns whatever a format's library raises for a damaged file into an `IncompleteEpisode` that names it."""
    try:
        yield
    except (LbmError, MemoryError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) in _NOT_THE_FILES_FAULT:
            raise
        cause = " ".join(str(error).split()).rstrip(".")
        raise IncompleteEpisode(path, f"cannot be read: {cause:.160}", remedy) from None


def key_part(name: str) -> str:
    """Returns `name` as one part of a key. Accents are dropped, and other non-ASCII letters become code points."""
    letters = (each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
    return re.sub(r"\W", "_", "".join(each if each.isascii() else f"u{ord(each):x}" for each in letters))


def natural_order(name: object) -> list[str | int]:
    """Returns a sort key that puts episode_2 before episode_10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", str(name)))]
