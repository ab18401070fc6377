"""The notes that recordings and imports keep beside their shards: their origin, and what RLDS has no place for."""

from pathlib import Path
from typing import Any, TypeVar

import pydantic

from lbm_jax.errors import LbmError
from lbm_jax.io import builtin, storage
from lbm_jax.io.schema import Document, load_json
from lbm_jax.io.storage import Location

RECORDING_FILE = "lbm_recording.json"
IMPORT_FILE = "lbm_import.json"
TELEOP_FILE = "lbm_teleop.json"
RESIZE_FILE = "lbm_resize.json"  # Marks a resized copy, which keeps its origin's notes.
IMPORT_SPLIT = "train"

# The features with which recordings mark an episode's outcome, and the steps that an operator drove.
SUCCESS_KEY = "episode_metadata/success"
INTERVENTION_KEY = "intervention"

Note = TypeVar("Note", bound=Document)


class Recording(Document):
    """Records the settings with which `lbm record` wrote a dataset."""

    embodiment: str
    task: str
    renderer: str
    seed: int
    disturb: tuple[str, ...] = ()
    reaction: float = 0
    jostle: float = 0


class TeleopNote(Document):
    """Records the robot and rate of a dataset that `lbm teleop` wrote."""

    embodiment: str
    rate_hz: float
    simulated: Recording | None = None


class ImportNote(Document):
    """Records the origin and settings of a dataset that `lbm data import` wrote."""

    format: str
    origin: str
    images: str
    size: int | None = None
    left_out: tuple[str, ...] = ()
    rate_hz: pydantic.PositiveFloat | None = None
    action_shift: int = 0
    topics: dict[str, Any] | None = None
    column_names: dict[str, tuple[str, ...]] = pydantic.Field({})  # By step feature.
    # The steps of each episode, by its id and in the dataset's order. An unfinished import holds the first of them.
    episodes: dict[str, int] = pydantic.Field({})


def read_recording(folder: Location) -> Recording | None:
    """Returns the recording's note, or None for a dataset that `lbm record` did not write."""
    return _read(folder, RECORDING_FILE, Recording)


def read_import_note(folder: Location) -> ImportNote | None:
    """Returns the import's note, or None for a dataset that `lbm data import` did not write."""
    return _read(folder, IMPORT_FILE, ImportNote)


def read_teleop_note(folder: Location) -> TeleopNote | None:
    """Returns the teleoperation note, or None for a dataset that `lbm teleop` did not write."""
    return _read(folder, TELEOP_FILE, TeleopNote)


def stand_in_source(folder: Location) -> Path | None:
    """Returns the built-in source that reads this dataset, if `lbm record` wrote it."""
    name = f"sim_{recording.embodiment}" if (recording := read_recording(folder)) else ""
    return builtin.find("source", name) if name in builtin.names("source") else None


def check_out(out: Path, note: str) -> None:
    """Checks that `--out` is a new or empty folder, or one that holds the command's own file `note`."""
    if out.exists() and not out.is_dir():
        raise LbmError(f"--out: {out} is a file. Name a new folder.")
    if not (out / note).exists() and (others := sorted(each.name for each in out.glob("[!.]*"))):
        raise LbmError(f"--out: {out} already holds other files, such as {others[0]}. Name a new folder.")


def _read(folder: Location, name: str, schema: type[Note]) -> Note | None:
    return load_json(folder / name, schema) if storage.has_file(folder, name) else None
