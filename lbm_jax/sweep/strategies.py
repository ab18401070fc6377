"""The trials of each strategy. Those that need no result are known, and checked, before anything trains."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import optuna

from lbm_jax.errors import LbmError, suggest
from lbm_jax.files.documents import Key
from lbm_jax.sweep.space import SUGGESTED, Candidate, Space
from lbm_jax.sweep.spec import MAX_TRIALS, SweepSpec
from lbm_jax.sweep.stage import Stage, check_varied, dotted

SPARE_TRIALS = 3  # A fit needs this many more than it has dimensions.

_MAX_GRID = 20 * MAX_TRIALS  # Points, with those that the bounds rule out.


def planned_trials(file: Key, spec: SweepSpec, space: Space, stages: Sequence[Stage]) -> tuple[Candidate | None, ...]:
    if not space.dimensions and spec.strategy != "list":
        raise LbmError(f"{file / 'weights'}: the bounds allow only one mixture. Widen them, or name more sources.")
    count = spec.budget.trials or MAX_TRIALS
    if spec.strategy == "bayesian":
        return space.baseline, *[None] * (count - 1)
    if spec.strategy == "regression":
        if count < (least := space.dimensions + SPARE_TRIALS + 1):
            raise LbmError(f"{file / 'budget' / 'trials'}: this fit needs at least {least}. Raise it, or vary less.")
        return space.baseline, *drawn(space, np.random.default_rng(stages[0].seeds[0]), count - 2), None
    if spec.strategy == "list":
        others = _listed(file / "trials", spec, space, stages)
    else:
        others = _grid(file, space) if spec.strategy == "grid" else _left_out(space)
    distinct: dict[str, Candidate] = {}
    for each in (space.baseline, *others):
        distinct.setdefault(f"{space.shares(each).round(5).tolist()} {space.base_values | each.keys}", each)
    if len(distinct) < 2:
        raise LbmError(f"{file / 'strategy'}: '{spec.strategy}' finds no trial but the baseline. Check the weights.")
    if len(distinct) > count:
        raise LbmError(
            f"{file / 'budget' / 'trials'}: it is {count}, and there would be {len(distinct)}. Try fewer mixtures."
        )
    return tuple(distinct.values())


def drawn(space: Space, rng: np.random.Generator, count: int) -> list[Candidate]:
    return [
        space.candidate("drawn", shares, {key: space.key_value(key, rng.random()) for key in space.keys})
        for shares in space.draw_shares(rng, count)
    ]


def suggested(space: Space, trial: optuna.Trial) -> Candidate:
    """By the study's sampler. Squaring makes a share near zero easy to reach."""
    weights = [trial.suggest_float(f"weights/{name}", 0, 1) ** 2 for name in space.groups]
    keys = {
        key: trial.suggest_categorical(key, span.values)
        if span.values
        else space.key_value(key, trial.suggest_float(key, 0, 1))
        for key, span in space.keys.items()
    }
    return space.candidate(SUGGESTED, space.bounded(np.array(weights)), keys)


def _listed(where: Key, spec: SweepSpec, space: Space, stages: Sequence[Stage]) -> Iterator[Candidate]:
    for number, trial in enumerate(spec.trials):
        for name in (name for name in trial.weights if name not in space.groups):
            raise LbmError(
                f"{where / number / 'weights' / name}: there is no such source or group. {suggest(name, space.groups)}"
            )
        if (shares := space.completed(trial.weights)) is None:
            raise LbmError(
                f"{where / number / 'weights'}: these shares cannot add up to 1 within the bounds. Change them, or "
                "leave a group out to take the rest."
            )
        keys = dotted(where / number / "config", trial.config)
        for key in keys:
            check_varied(where / number / "config", key, (), stages)
        for stage in stages:
            stage.with_keys(keys, where / number / "config")
        yield space.candidate("listed", shares, keys)


def _grid(file: Key, space: Space) -> Iterator[Candidate]:
    levels = {name: bounds.values for name, bounds in space.groups.items() if bounds.values}
    values = {key: span.values for key, span in space.keys.items()}
    if (size := math.prod(map(len, (*levels.values(), *values.values())))) > _MAX_GRID:
        raise LbmError(f"{file / 'strategy'}: the grid has {size:,} points, and the limit is {_MAX_GRID:,}. Use fewer.")
    for fixed in itertools.product(*levels.values()):
        if (shares := space.completed(dict(zip(levels, fixed, strict=True)))) is not None:
            for keys in itertools.product(*values.values()):
                yield space.candidate("grid", shares, dict(zip(values, keys, strict=True)))


def _left_out(space: Space) -> Iterator[Candidate]:
    for name in space.groups:
        least = space.reach(name)[0]
        yield space.candidate(f"{'least' if least else 'without'} {name}", space.moved(name, least))
