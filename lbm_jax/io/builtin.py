"""Turns a built-in name, or a path given in its place, into a file."""

from pathlib import Path
from typing import Literal

from lbm_jax.errors import LbmError, suggest
from lbm_jax.io.storage import local_path

Kind = Literal["config", "embodiment", "mixture", "source", "sweep"]

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the top-level folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "_builtin" if (_PACKAGE / "_builtin").is_dir() else _PACKAGE.parent
ROBOT_SCHEMA = _ROOT / "schemas/robot.schema.json"
SLURM_LAUNCHER = _ROOT / "launch/slurm.sh"
_PLACES: dict[Kind, tuple[str, str]] = {
    "config": ("configs", ".py"),
    "embodiment": ("embodiments", ".yaml"),
    "mixture": ("data_mixtures", ".yaml"),
    "source": ("data_mixtures/sources", ".yaml"),
    "sweep": ("configs/sweeps", ".yaml"),
}


def names(kind: Kind) -> list[str]:
    """Returns the built-in names of a kind, sorted."""
    folder, suffix = _PLACES[kind]
    return sorted(path.stem for path in (_ROOT / folder).glob(f"*{suffix}"))


def reference(kind: Kind, path: Path) -> str:
    """Returns the built-in name or the absolute path that `find` turns into this file from any directory."""
    is_built_in = path.stem in names(kind) and find(kind, path.stem) == path.resolve()
    return path.stem if is_built_in else str(path.absolute())


def find(kind: Kind, name: str, *, named_in: Path | None = None) -> Path:
    """Returns the file of a built-in name or a path.

    A relative path starts at the folder of the file `named_in`, or else at the working directory.
    """
    folder, suffix = _PLACES[kind]
    if name in names(kind):
        return _ROOT / folder / f"{name}{suffix}"
    where = f"{named_in}: " if named_in else ""
    path = (named_in.parent if named_in else Path()) / local_path(name, where)
    if path.is_file():
        return path
    raise LbmError(
        f"{where}{kind} '{name}' is not built in, and there is no file {path.absolute()}. {suggest(name, names(kind))}"
    )
