"""The simulated sources that a sweep file asks to be recorded for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lbm_jax.data.mixture_file import Entry, Node
from lbm_jax.data.source import SourceSpec
from lbm_jax.errors import LbmError
from lbm_jax.files import atomic, builtin
from lbm_jax.files.documents import Key, load_yaml, on_one_line, validate
from lbm_jax.sim.recording import record
from lbm_jax.sim.rehearsal import checked_task
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.tasks import built_in_task
from lbm_jax.sweep.spec import Recorded


class Recordings:
    """Sources with the same options share one dataset."""

    def __init__(self, where: Key, wanted: Mapping[str, Recorded], folder: Path) -> None:
        self._wanted, self._folder = wanted, folder
        self._sources = {name: _source(where / name, each) for name, each in wanted.items()}

    def mixture(self, path: Path) -> Node:
        """With equal weights. `path` is what errors call it."""
        return Node(path, entries=tuple((Entry(source=name), Node(self._file(name))) for name in self._wanted))

    def write_sources(self) -> None:
        for name, source in self._sources.items():
            lines = (f"{key}: {on_one_line(value)}\n" for key, value in source.items())
            atomic.write_bytes(self._file(name), "".join(lines).encode())

    def record(self) -> None:
        for dataset, each in {_dataset(each): each for each in self._wanted.values()}.items():
            record(each.embodiment, each.task, each.episodes, self._folder / dataset, each.seed)

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.yaml"


def _dataset(recorded: Recorded) -> str:
    return f"{recorded.embodiment}_{recorded.task}_{recorded.episodes}_seed_{recorded.seed}"


def _source(where: Key, recorded: Recorded) -> dict[str, Any]:
    try:
        checked_task(built_in_task(recorded.task).name, find_stand_in(recorded.embodiment).embodiment)
    except LbmError as error:
        flag, _, problem = str(error).partition(":")
        raise LbmError(f"{where / flag.removeprefix('--')}:{problem}") from None
    built_in = load_yaml(builtin.find("source", f"sim_{recorded.embodiment}"), SourceSpec)
    values = built_in.model_dump(mode="json", exclude_unset=True, exclude={"description"}) | recorded.source
    values["dataset"] = f"./{_dataset(recorded)}"
    validate(str(where / "source"), SourceSpec, values)
    return values
