"""A sweep's file and the command's options, checked as far as they can be without opening a dataset."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lbm_jax.data.mixture import mean_probabilities, present
from lbm_jax.data.mixture_spec import Entry, Node, load_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import atomic, builtin
from lbm_jax.io.schema import Key, load_yaml, on_one_line, validate
from lbm_jax.io.storage import Location
from lbm_jax.sim.demonstration import checked_task
from lbm_jax.sim.recording import record
from lbm_jax.sim.robots import find_stand_in
from lbm_jax.sim.tasks import built_in_task
from lbm_jax.sweep.search import drawn, planned_trials
from lbm_jax.sweep.space import Candidate, Space
from lbm_jax.sweep.spec import Bounds, Recorded, SweepSpec, read_sweep
from lbm_jax.sweep.stage import Stage, check_varied
from lbm_jax.training.config import TrainConfig, config_keys
from lbm_jax.training.finetuning.request import foreseen_config

DATA_FOLDER = "data"

_PROBES = 50


class Recordings:
    """Makes the simulated datasets of a sweep's `record` key. Sources with the same options share one dataset."""

    def __init__(self, where: Key, wanted: Mapping[str, Recorded], folder: Path) -> None:
        self._wanted = wanted
        self._folder = folder
        self._sources = {name: _source(where / name, each) for name, each in wanted.items()}

    def mixture(self, path: Path) -> Node:
        """Returns a mixture of the recorded sources with equal weights. `path` is what errors call it."""
        return Node(path, entries=tuple((Entry(source=name), Node(self._file(name))) for name in self._wanted))

    def write_sources(self) -> None:
        """Writes a source file for each recording."""
        for name, source in self._sources.items():
            lines = (f"{key}: {on_one_line(value)}\n" for key, value in source.items())
            atomic.write_bytes(self._file(name), "".join(lines).encode())

    def record(self) -> None:
        """Records each distinct dataset, or finishes it."""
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


@dataclasses.dataclass(frozen=True)
class Request:
    """Holds the options of `lbm sweep`."""

    file: str
    workdir: Path
    overrides: Mapping[str, str] = dataclasses.field(default_factory=dict)
    access: Access = dataclasses.field(default_factory=Access)
    run_root: Location | None = None  # Holds the trials' runs, in place of the workdir.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Holds a checked sweep: its search space, its two stages and its planned trials."""

    request: Request
    path: Path
    spec: SweepSpec
    recordings: Recordings
    tree: Node  # The mixture without its dropped sources.
    space: Space
    search: Stage
    confirmation: Stage
    trials: tuple[Candidate | None, ...]  # The baseline is the first. None depends on the results before it.

    @property
    def access(self) -> Access:
        """Returns the data access for a trial's mixture."""
        return self.request.access.only(self.space.sources)

    def robot(self, stage: Stage) -> Path | None:
        """Returns the robot file that the stage's objective fine-tunes on, if there is one."""
        return _robot(self.path, stage)

    def finetune_config(self, stage: Stage, config: TrainConfig) -> TrainConfig | None:
        """Returns the config for fine-tuning a trial trained with `config`, or None if the stage has no fine-tune."""
        robot = self.robot(stage)
        finetune = stage.objective.finetune
        return (
            foreseen_config(robot, config, finetune.config, stage.where / "finetune" / "config")
            if robot and finetune
            else None
        )


def make_plan(request: Request) -> Plan:
    """Reads and checks a sweep's file and options, and plans its trials."""
    path = builtin.find("sweep", request.file)
    spec = load_yaml(path, SweepSpec)
    file = Key(path)
    before = read_sweep(request.workdir)
    if before:
        request = dataclasses.replace(request, access=dataclasses.replace(request.access, stored=before.data))
    search = Stage.search(path, spec, request.overrides, before)
    stages = search, search.confirmation(path, spec, request.overrides, before)
    if spec.record and "mixture" in search.changes:
        raise LbmError(f"{file / 'record'}: these sources are the mixture, and the config names another. Remove one.")
    recordings = Recordings(file / "record", spec.record, request.workdir / DATA_FOLDER)
    whole = recordings.mixture(path) if spec.record else load_mixture(search.config.mixture)
    tree = _kept(
        whole, request.access, {robot.stem for each in stages if (robot := _robot(path, each))}, not spec.record
    )
    for stage in stages:
        for name in (name for name in stage.objective.sources if name not in tree.sources()):
            remedy = "Keep it" if name in whole.sources() else "A source with weight 0 may be a target"
            raise LbmError(
                f"{stage.where / 'sources'}: the mixture has no '{name}'. {remedy}. {suggest(name, tree.sources())}"
            )

    values = {key: functools.reduce(getattr, key.split("."), search.config) for key in config_keys(TrainConfig)}
    for key, span in spec.keys.items():
        check_varied(file / "keys" / key, key, span.values or (span.min, span.max), stages)
        if not span.values and isinstance(values[key], str | bool):
            raise LbmError(f"{file / 'keys' / key}: it is no number. Give its 'values'.")
    keys = {
        key: span.model_copy(update={"values": _typed(search, key, span.values)}) for key, span in spec.keys.items()
    }
    groups = (
        _without_dropped(spec.weights, whole, tree)
        if spec.weights or spec.keys
        else dict.fromkeys(tree.sources(), Bounds())
    )
    baseline = mean_probabilities(tree, search.config.steps, request.access.only(tree.sources()))
    space = Space.of(file / "weights", groups, tree, baseline, keys, values)
    plan = Plan(request, path, spec, recordings, tree, space, *stages, planned_trials(file, spec, space, stages))
    for stage in stages:
        plan.finetune_config(stage, stage.config)
        # A range may hold values that the config refuses, and two keys may not go together.
        for each in (*plan.trials, *drawn(space, np.random.default_rng(0), _PROBES * (None in plan.trials))):
            if each and each.keys:
                stage.with_keys(each.keys, file / "keys")
    return plan


def _robot(path: Path, stage: Stage) -> Path | None:
    return builtin.find("source", stage.objective.finetune.robot, named_in=path) if stage.objective.finetune else None


def _kept(whole: Node, access: Access, robots: set[str], may_miss: bool) -> Node:
    known = {*whole.sources(), *robots}
    for name in sorted(set(access.datasets) - known):
        raise LbmError(f"--dataset: the sweep has no '{name}'. {suggest(name, known)}")
    if access.drop_missing and may_miss:
        return present(whole, dataclasses.replace(access, datasets=access.only(whole.sources()).datasets))
    return whole.dropping(access.drop)


def _typed(stage: Stage, key: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Converts values to the config key's own type, since YAML reads `1e-4` as text."""
    return tuple(
        dict.fromkeys(functools.reduce(getattr, key.split("."), stage.with_keys({key: each})) for each in values)
    )


def _without_dropped(groups: Mapping[str, Bounds], whole: Node, kept: Node) -> dict[str, Bounds]:
    """Removes dropped sources from the groups, and any group that has none left."""
    dropped = {node.path.stem for node in whole.walk()} - {node.path.stem for node in kept.walk()}
    left = {
        name: tuple(each for each in bounds.sources or [name] if each not in dropped) for name, bounds in groups.items()
    }
    return {
        name: bounds.model_copy(update={"sources": left[name] if bounds.sources else ()})
        for name, bounds in groups.items()
        if left[name]
    }
