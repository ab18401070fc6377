"""The exceptions that end a command with a short message."""

import difflib
import traceback
from collections.abc import Iterable


class LbmError(ValueError):
    """Bad input. The message names the file, the key and the remedy; `lbm` prints it and exits with status 2."""


class StateRefused(LbmError):
    """A robot's state is far from all that its policy was trained on."""


class StorageError(LbmError):
    """A disk or a bucket failed, whatever was being done with it."""


class BucketError(StorageError):
    """A request failed. Where earlier ones succeeded, the cause is likely to pass."""


class BucketOutage(BucketError):
    """The bucket did not answer, or answered that it is failing."""


class Diverged(LbmError):
    """Every process of a job raises it, at the same step."""


class JobError(Exception):
    """Nothing that the user gave is wrong, and starting the job again may be all that it needs."""

    status = 1


class Preempted(JobError):
    status = 143  # As a shell reports SIGTERM.


def explain(error: BaseException) -> tuple[int, str] | None:
    """The exit status and the message, or None for what deserves a traceback."""
    if isinstance(error, LbmError | JobError):
        return getattr(error, "status", 2), str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return 2, f"{where}{error.strerror or error}. Check the path, its permissions and the disk."
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted. Run the same command again to go on."
    return None


def in_users_code(path: object, error: Exception) -> str:
    """The start of a message, with the last line of that file which was running."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


def suggest(name: str, choices: Iterable[str]) -> str:
    """The remedy for a name that is not among `choices`: the nearest one, or else the list."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    if not known:
        return "There are none to choose from."
    return f"Choose from: {', '.join(known[:24])}{', ...' if len(known) > 24 else ''}."
