"""The exceptions that end a command with a short message."""

import contextlib
import difflib
import importlib.util
import traceback
from collections.abc import Iterable, Iterator


class LbmError(ValueError):
    """Reports bad input. The message names the file, the key and the remedy; `lbm` prints it and exits with 2."""


class StateRefused(LbmError):
    """Reports that a robot's state is far from all that its policy was trained on."""


class NoPolicy(LbmError):
    """Reports that a folder, a bucket or a repository holds none of this project's policies."""


class StorageError(LbmError):
    """Reports that a disk or a bucket failed, whatever was being done with it."""


class BucketError(StorageError):
    """Reports that a request to a bucket failed. Where earlier ones succeeded, the cause is likely transient."""


class BucketOutage(BucketError):
    """Reports that the bucket did not answer, or answered that it is failing."""


class HubOutage(LbmError):
    """Reports that a download from the Hugging Face hub failed, and may succeed if it is tried again."""


class Diverged(LbmError):
    """Reports that too many train steps were not finite. Every process of a job raises it, at the same step."""


class JobError(Exception):
    """Reports a failure that is not in the user's input, so that starting the job again may be all that it needs."""

    status = 1


class Preempted(JobError):
    """Reports that SIGTERM stopped the job, after it had saved a checkpoint."""

    status = 143  # As a shell reports SIGTERM.


@contextlib.contextmanager
def retryable(*kinds: type[LbmError]) -> Iterator[None]:
    """Turns errors of these `kinds` into `JobError`, whose exit status makes a launcher try again."""
    try:
        yield
    except kinds as error:
        raise JobError(str(error)) from None


def explain(error: BaseException) -> tuple[int, str] | None:
    """Returns an error's exit status and message, or None for one that deserves a traceback."""
    if isinstance(error, LbmError | JobError):
        return getattr(error, "status", 2), str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return 2, f"{where}{error.strerror or error}. Check the path, its permissions and the disk."
    if isinstance(error, ModuleNotFoundError) and not importlib.util.find_spec("jax"):
        return 2, f"this needs {error.name}, which the light package lacks. See docs/onnx.md for what it can do."
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted. Run the same command again to go on."
    return None


def in_users_code(path: object, error: Exception) -> str:
    """Describes an error in the user's file `path`, with the last line of that file which was running."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


def suggest(name: str, choices: Iterable[str]) -> str:
    """Returns the remedy for a name that is not among `choices`: the nearest one, or else the list."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    if not known:
        return "There are none to choose from."
    return f"Choose from: {', '.join(known[:24])}{', ...' if len(known) > 24 else ''}."
