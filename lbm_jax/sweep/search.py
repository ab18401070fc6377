"""The search strategies, and the ridge regression that predicts a trial's score from its shares and keys."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import optuna
from jaxtyping import Float
from scipy import stats

from lbm_jax.errors import LbmError, suggest
from lbm_jax.io.schema import Key
from lbm_jax.sweep.space import OPTIMUM, SUGGESTED, Candidate, Space
from lbm_jax.sweep.spec import MAX_TRIALS, SweepSpec
from lbm_jax.sweep.stage import Stage, check_varied, dotted

SPARE_TRIALS = 3  # A fit needs this many more than it has dimensions.

_MAX_GRID = 20 * MAX_TRIALS  # Points, with those that the bounds rule out.

_Matrix = Float[np.ndarray, "trials features"]
_Scores = Float[np.ndarray, " trials"]

# A source's first samples usually matter most, for good or ill.
_CURVES: tuple[Callable[[np.ndarray], np.ndarray], ...] = (np.zeros_like, np.sqrt, lambda share: np.log(share + 0.01))
_PENALTIES = np.geomspace(1e-2, 1e2, 9)
_FOLDS = 20
_SEARCHED = 20_000
_AVERAGED = 50


def planned_trials(file: Key, spec: SweepSpec, space: Space, stages: Sequence[Stage]) -> tuple[Candidate | None, ...]:
    """Returns the strategy's candidates, the baseline first. None stands for one that depends on earlier results."""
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
    """Draws `count` random candidates from the space."""
    return [
        space.candidate("drawn", shares, {key: space.key_value(key, rng.random()) for key in space.keys})
        for shares in space.draw_shares(rng, count)
    ]


def suggested(space: Space, trial: optuna.Trial) -> Candidate:
    """Returns the candidate that the study's sampler suggests. Squaring makes a share near zero easy to reach."""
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


@dataclasses.dataclass(frozen=True)
class Fit:
    """Holds a ridge regression of scores on candidates, with its cross-validated predictions."""

    predict: Callable[[Sequence[Candidate]], _Scores]
    scores: _Scores
    held_out: _Scores  # Each trial's, from a fit that did not see it, even to choose its form.

    @classmethod
    def of(cls, space: Space, candidates: Sequence[Candidate], values: Sequence[float]) -> Self | None:
        """Fits the form and penalty with the least leave-one-out error, or returns None with too few trials."""
        if len(values) < space.dimensions + SPARE_TRIALS:
            return None
        scores = np.array(values)
        forms = _forms(space, candidates)
        folds = np.arange(len(scores)) % _FOLDS
        held_out = np.empty(len(scores))
        for left in (folds == fold for fold in np.unique(folds)):
            form, predict = _best([each[~left] for each in forms], scores[~left])
            held_out[left] = predict(forms[form][left])
        form, predict = _best(forms, scores)
        return cls(lambda others: predict(_forms(space, others)[form]), scores, held_out)

    @property
    def error(self) -> float:
        """Returns the root mean square error on held-out trials."""
        return float(np.sqrt(np.mean(np.square(self.held_out - self.scores))))

    @property
    def r_squared(self) -> float:
        """Returns R² on held-out trials."""
        return 1 - self.error**2 / float(self.scores.var()) if np.ptp(self.scores) else 0.0

    @property
    def rank_correlation(self) -> float:
        """Returns Spearman's correlation between the scores and their held-out predictions."""
        varies = np.ptp(self.scores) and np.ptp(self.held_out)
        return float(stats.spearmanr(self.scores, self.held_out).statistic) if varies else 0.0

    def optimum(self, space: Space, sign: int) -> Candidate:
        """Returns the mean of the best of many draws, as in RegMix, which is steadier than the very best."""
        draws = drawn(space, np.random.default_rng(0), _SEARCHED)
        best = [draws[each] for each in np.argsort(-sign * self.predict(draws), kind="stable")[:_AVERAGED]]
        return space.candidate(OPTIMUM, space.bounded(np.mean(list(map(space.shares, best)), axis=0)), best[0].keys)


def _forms(space: Space, candidates: Sequence[Candidate]) -> list[_Matrix]:
    shares = np.array(list(map(space.shares, candidates)))
    columns = []
    for key, span in space.keys.items():
        values = [each.keys.get(key, space.base_values[key]) for each in candidates]
        if span.min is None or span.max is None:
            columns += [np.array([value == each for value in values], float) for each in span.values]
        else:
            numbers = np.array([span.min, span.max, *values], float)
            low, high, *scaled = np.log(np.maximum(numbers, span.min / 100)) if span.log else numbers
            place = (np.array(scaled) - (low + high) / 2) / (high - low)
            columns += [place, place**2]
    return [np.column_stack([shares, curve(shares), *columns]) for curve in _CURVES]


def _best(forms: Sequence[_Matrix], scores: _Scores) -> tuple[int, Callable[[_Matrix], _Scores]]:
    fits = [
        (*_ridge(forms[form], scores, penalty), form)
        for form, penalty in itertools.product(range(len(forms)), _PENALTIES)
    ]
    _, predict, form = min(fits, key=lambda each: each[0])
    return form, predict


def _ridge(features: _Matrix, scores: _Scores, penalty: float) -> tuple[float, Callable[[_Matrix], _Scores]]:
    """Fits a ridge regression, and returns its leave-one-out error and its predictor.

    For a linear fit, that error follows from each trial's leverage.
    """
    centre = features.mean(axis=0)
    spread = features.std(axis=0)
    scale = np.where(spread > 1e-6, spread, np.inf)
    standard = (features - centre) / scale
    solver = np.linalg.solve(standard.T @ standard + penalty * np.eye(len(scale)), standard.T)
    slopes = solver @ (scores - scores.mean())
    leverage = 1 / len(scores) + (standard * solver.T).sum(axis=1)

    def predict(others: _Matrix) -> _Scores:
        return scores.mean() + (others - centre) / scale @ slopes

    return float(np.mean(np.square((scores - predict(features)) / (1 - leverage)))), predict
