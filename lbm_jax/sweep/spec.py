"""A sweep file, which says what to vary and what counts as better, and the `sweep.json` that records it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from lbm_jax.data.sources.spec import Some
from lbm_jax.io.schema import YES_OR_NO, Document, KeyProblem, Schema, load_json
from lbm_jax.io.upgrades import upgrade_config, upgrade_part
from lbm_jax.training.config import TrainConfig

MAX_TRIALS = 1000

Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Name = Annotated[str, pydantic.Field(pattern=r"^\w[\w -]{0,63}$")]

SWEEP_FILE = "sweep.json"


class Bounds(Schema):
    """Bounds a group's share of the samples."""

    sources: Some[str] = ()  # Sources and nested mixtures. By default, the one that has the group's name.
    min: Share = 0.0
    max: Share = 1.0
    values: tuple[Share, ...] = ()  # For a grid.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _explain_forms(cls, data: Any) -> Any:
        if not isinstance(data, dict | Bounds | None):
            raise ValueError("write the bounds as {min: 0, max: 0.5}, or a grid's shares as {values: [0, 0.5]}")
        return data or {}

    @pydantic.model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise KeyProblem("min", problem=f"{self.min:g} is more than the max, {self.max:g}. Swap them")
        for value in (each for each in self.values if not self.min <= each <= self.max):
            raise KeyProblem("values", problem=f"{value:g} is outside the min and the max. Remove it, or widen them")
        return self


class Range(Schema):
    """Gives the range, or the list of values, that a config key may take."""

    min: float | None = None
    max: float | None = None
    log: bool = False
    values: tuple[Any, ...] = ()

    @pydantic.model_validator(mode="after")
    def _check_form(self) -> Self:
        if self.min is None or self.max is None:
            if not self.values or self.log or (self.min, self.max) != (None, None):
                raise ValueError("give either 'min' and 'max', or 'values'")
        elif self.values:
            raise KeyProblem("values", problem="this replaces 'min' and 'max'. Remove one or the other")
        elif self.min >= self.max or (self.log and self.min <= 0):
            raise KeyProblem("min", problem=f"it must be below the max{' and above 0' * self.log}. Change it")
        return self


class Listed(Schema):
    """Gives one trial of the `list` strategy."""

    weights: dict[str, Share] = pydantic.Field({})
    config: dict[str, Any] = pydantic.Field({})


class Budget(Schema):
    """Sets the number of trials, and each one's seeds and intermediate checks."""

    trials: int | None = pydantic.Field(default=None, ge=2, le=MAX_TRIALS)
    seeds: int = pydantic.Field(default=1, ge=1, le=100)
    checks: int = pydantic.Field(default=2, ge=0, le=20)  # At which a Bayesian trial may be pruned.


class Finetune(Schema):
    """Names the robot file and config changes with which each trial is fine-tuned before it is scored."""

    robot: str
    config: dict[str, Any] = pydantic.Field({})


class Objective(Schema):
    """Says how a trial is scored: by which measure, and on which sources or fine-tune."""

    measure: Literal["action_error", "success"] = "action_error"
    sources: Some[str] = ()
    finetune: Finetune | None = None
    samples: int = pydantic.Field(default=200, ge=1, le=100_000)
    episodes: int = pydantic.Field(default=50, ge=1, le=100_000)

    @property
    def sign(self) -> int:
        """Returns 1 if a higher score is better, and -1 if a lower one is."""
        return 1 if self.measure == "success" else -1

    @pydantic.model_validator(mode="after")
    def _check_targets(self) -> Self:
        if bool(self.sources) == bool(self.finetune):
            raise ValueError("give either the target 'sources', or a 'finetune' with the target robot")
        return self


class Confirmation(Schema):
    """Says how the winner and the baseline are trained again on fresh seeds."""

    seeds: int = pydantic.Field(default=5, ge=0, le=100)
    base: str | None = None
    config: dict[str, Any] = pydantic.Field(default={})
    objective: Objective | None = None

    @pydantic.model_validator(mode="after")
    def _check_seeds(self) -> Self:
        if self.seeds == 1:
            raise KeyProblem("seeds", problem="one seed says nothing of the noise. Give at least 2, or 0 for no test")
        return self


class Recorded(Schema):
    """Holds the options of `lbm record`, and changes to the stand-in's built-in source."""

    embodiment: str
    task: str
    episodes: int = pydantic.Field(ge=1, le=100_000)
    seed: int = pydantic.Field(default=0, ge=0, lt=2**31)
    source: dict[str, Any] = pydantic.Field({})


class SweepSpec(Document):
    """Holds a sweep file."""

    description: str = ""
    base: str
    config: dict[str, Any] = pydantic.Field({})
    record: dict[Name, Recorded] = pydantic.Field({}, max_length=100)
    weights: dict[str, Bounds] = pydantic.Field({})
    keys: dict[str, Range] = pydantic.Field({})
    strategy: Literal["list", "grid", "leave_one_out", "regression", "bayesian"]
    trials: tuple[Listed, ...] = pydantic.Field((), max_length=MAX_TRIALS - 1)
    budget: Budget = Budget()
    objective: Objective
    confirmation: Confirmation = Confirmation()
    slurm: Annotated[dict[str, Any], YES_OR_NO] = pydantic.Field({})

    misplaced = {  # noqa: RUF012
        "mixture": "Put it under 'config'.",
        "steps": "Put it under 'config'.",
        "seeds": "Put it under 'budget'.",
    }

    @pydantic.model_validator(mode="after")
    def _check_strategy(self) -> Self:
        if bool(self.trials) != (self.strategy == "list"):
            raise KeyProblem("trials", problem="the strategy 'list' needs this key, and no other takes it. Change one")
        if self.strategy in ("regression", "bayesian") and not self.budget.trials:
            raise KeyProblem("budget", "trials", problem=f"the strategy '{self.strategy}' needs their number. Add it")
        if self.keys and self.strategy in ("list", "leave_one_out"):
            raise KeyProblem("keys", problem=f"'{self.strategy}' varies none. A listed trial may have its own 'config'")
        for name in (name for name, each in self.weights.items() if each.values and self.strategy != "grid"):
            raise KeyProblem("weights", name, "values", problem="they are for a grid. Give 'min' and 'max'")
        for key in (key for key, each in self.keys.items() if not each.values and self.strategy == "grid"):
            raise KeyProblem("keys", key, problem="a grid needs its 'values'. Give them")
        return self

    @pydantic.model_validator(mode="after")
    def _check_slurm(self) -> Self:
        for key, value in self.slurm.items():
            is_plain = isinstance(value, str | int) and str(value).isprintable()
            if not (re.fullmatch(r"[a-z][a-z_-]*", key) and is_plain):
                raise KeyProblem("slurm", key, problem="give an option of sbatch without its dashes, and one value")
        return self


class SweepRecord(Document):
    """Holds `sweep.json`: the settings, configs and data that a sweep began with."""

    id: str = ""
    settings: dict[str, Any]
    configs: dict[str, TrainConfig]
    data: dict[str, dict[str, Any]] = pydantic.Field(default={})  # By source.
    recipes: dict[str, str] = pydantic.Field(default={})  # The built-in config that each stage named.

    @pydantic.field_validator("configs", "data", mode="before")
    @classmethod
    def _upgrade(cls, stored: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(stored, dict):
            return stored
        if info.field_name == "data":
            return {name: upgrade_part(each, "source") for name, each in stored.items()}
        return {name: upgrade_config(each) for name, each in stored.items()}

    def config_of(self, stage: str, recipe: str) -> TrainConfig | None:
        """Returns a stage's stored config, or None if it now names another built-in one, whose keys then all count."""
        began = self.recipes.get(stage)
        return None if recipe and began and recipe != began else self.configs.get(stage)


def read_sweep(workdir: Path) -> SweepRecord | None:
    """Returns the workdir's record, or None if no sweep has begun there."""
    return load_json(workdir / SWEEP_FILE, SweepRecord) if (workdir / SWEEP_FILE).exists() else None
