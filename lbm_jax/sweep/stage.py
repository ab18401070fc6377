"""The search and the confirmation each have a config, an objective and seeds of their own."""

import dataclasses
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from lbm_jax.errors import LbmError
from lbm_jax.io import builtin
from lbm_jax.io.schema import Key, validate
from lbm_jax.sweep.spec import SWEEP_FILE, Objective, SweepRecord, SweepSpec
from lbm_jax.training.config import TrainConfig, leaves, load_config, recipe_name, set_key
from lbm_jax.training.resume import resumed_config

_FRESH_SEEDS = 1000  # From the search's first seed to the confirmation's. A search has fewer.
_NOT_VARIED = {
    "mixture": "Vary 'weights' in its place",
    "seed": "Raise budget.seeds in its place",
    "model.horizon": "Errors over different horizons cannot be compared",
}


@dataclasses.dataclass(frozen=True)
class Stage:
    """Holds the config, objective and seeds of the search or of the confirmation."""

    base: str  # As `lbm train` takes it.
    changes: dict[str, Any]  # To the base, by dotted key.
    config: TrainConfig
    objective: Objective
    where: Key  # The objective's place in the file, for errors.
    seeds: tuple[int, ...]
    pinned: tuple[str, ...] = ()  # Patterns of the keys in which the winner and the baseline must not differ.
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)  # The stored keys that the base no longer has.

    @classmethod
    def search(cls, path: Path, spec: SweepSpec, overrides: Mapping[str, str], before: SweepRecord | None) -> Self:
        """Builds the search stage. `overrides` come from the command line, and replace the file's values."""
        base = _base(path, spec.base)
        changes = dotted(Key(path) / "config", spec.config)
        kept = _kept(base, before, "search")
        if "mixture" in changes:
            changes["mixture"] = str(builtin.find("mixture", str(changes["mixture"]), named_in=path))
        config = _config(Key(path) / "config", base, kept | changes, overrides)
        seeds = tuple(range(config.seed, config.seed + spec.budget.seeds))
        if config.seed + 2 * _FRESH_SEEDS >= 2**31:
            raise LbmError(f"{path}: the config's seed leaves no room for those after it. Lower it.")
        return cls(base, changes | dict(overrides), config, spec.objective, Key(path) / "objective", seeds, (), kept)

    def confirmation(
        self, path: Path, spec: SweepSpec, overrides: Mapping[str, str], before: SweepRecord | None
    ) -> "Stage":
        """Builds the confirmation stage. With a base of its own, it takes none of the search's changes."""
        own = spec.confirmation
        where = Key(path) / "confirmation"
        changes = dotted(where / "config", own.config)
        for key in {"mixture", "seed"} & set(changes):
            raise LbmError(f"{where / 'config' / key}: the search's config sets this. Remove it.")
        pinned = (*changes, *(("steps", "batch_size", "model.*") if own.base else ()))
        base, changes = (_base(path, own.base), changes) if own.base else (self.base, self.changes | changes)
        kept = _kept(base, before, "confirm")
        config = _config(where / "config", base, kept | changes, overrides)
        seeds = tuple(self.seeds[0] + _FRESH_SEEDS + number for number in range(own.seeds))
        objective, place = (own.objective, where / "objective") if own.objective else (self.objective, self.where)
        return Stage(base, changes | dict(overrides), config, objective, place, seeds, pinned if seeds else (), kept)

    def with_keys(self, keys: Mapping[str, Any], where: object = "The trial's config") -> TrainConfig:
        """Returns the stage's config with these dotted keys changed. `where` starts an error's message."""
        return _changed(self.config, keys, where)


def dotted(where: Key, values: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens nested config keys into dotted ones, which mean the same, and checks that they exist."""
    changes = {}
    for keys, value in leaves(values):
        set_key({}, ".".join(keys), value, f"{Key(where.path, (*where.keys, *keys))}: the config")
        changes[".".join(keys)] = value
    return changes


def check_varied(where: Key, key: str, values: Iterable[Any], stages: Sequence[Stage]) -> None:
    """Checks that a sweep may vary this config key, and that every stage accepts each value."""
    if key in _NOT_VARIED:
        raise LbmError(f"{where}: a sweep cannot vary '{key}'. {_NOT_VARIED[key]}.")
    if any(fnmatch.fnmatchcase(key, pattern) for stage in stages for pattern in stage.pinned):
        raise LbmError(f"{where}: the confirmation's config or base sets '{key}' too. Remove one of the two.")
    for value in values:
        for stage in stages:
            stage.with_keys({key: value}, where)


def _base(path: Path, name: str) -> str:
    return builtin.reference("config", builtin.find("config", name, named_in=path))


def _kept(base: str, before: SweepRecord | None, stage: str) -> dict[str, Any]:
    """Returns the stored keys that differ from the base as it is today, less those that a user states."""
    if not (stored := before and before.config_of(stage, recipe_name(base))):
        return {}
    today = load_config(base)
    values = dict(leaves(today.model_dump()))
    resumed = resumed_config(today, stored, SWEEP_FILE)
    return {".".join(keys): value for keys, value in leaves(resumed.model_dump()) if value != values.get(keys)}


def _config(where: Key, base: str, changes: Mapping[str, Any], overrides: Mapping[str, str]) -> TrainConfig:
    for key, value in overrides.items():
        set_key({}, key, value, f"--config.{key}: the config")
    place = f"{where} with the command's overrides" if overrides else where
    return _changed(load_config(base), {**changes, **overrides}, place)


def _changed(config: TrainConfig, changes: Mapping[str, Any], where: object) -> TrainConfig:
    values = config.model_dump()
    for key, value in changes.items():
        set_key(values, key, value, f"{where}: the config")
    changed = validate(str(where), TrainConfig, values)
    if not changed.steps:
        raise LbmError(f"{where}: steps: with none, the mixture makes no difference. Raise it.")
    return changed
