"""Predicts a trial's score from its shares and keys: ridge regression, with its form chosen by cross-validation."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float
from scipy import stats

from lbm_jax.sweep.space import OPTIMUM, Candidate, Space
from lbm_jax.sweep.strategies import SPARE_TRIALS, drawn

_Matrix = Float[np.ndarray, "trials features"]
_Scores = Float[np.ndarray, " trials"]

# A source's first samples usually matter most, for good or ill.
_CURVES: tuple[Callable[[np.ndarray], np.ndarray], ...] = (np.zeros_like, np.sqrt, lambda share: np.log(share + 0.01))
_PENALTIES = np.geomspace(1e-2, 1e2, 9)
_FOLDS = 20
_SEARCHED, _AVERAGED = 20_000, 50


@dataclasses.dataclass(frozen=True)
class Fit:
    predict: Callable[[Sequence[Candidate]], _Scores]
    scores: _Scores
    held_out: _Scores  # Each trial's, from a fit that did not see it, even to choose its form.

    @classmethod
    def of(cls, space: Space, candidates: Sequence[Candidate], values: Sequence[float]) -> Self | None:
        """None with too few trials."""
        if len(values) < space.dimensions + SPARE_TRIALS:
            return None
        scores, forms = np.array(values), _forms(space, candidates)
        folds, held_out = np.arange(len(scores)) % _FOLDS, np.empty(len(scores))
        for left in (folds == fold for fold in np.unique(folds)):
            form, predict = _best([each[~left] for each in forms], scores[~left])
            held_out[left] = predict(forms[form][left])
        form, predict = _best(forms, scores)
        return cls(lambda others: predict(_forms(space, others)[form]), scores, held_out)

    @property
    def error(self) -> float:
        """The root mean square, on held-out trials."""
        return float(np.sqrt(np.mean(np.square(self.held_out - self.scores))))

    @property
    def r_squared(self) -> float:
        return 1 - self.error**2 / float(self.scores.var()) if np.ptp(self.scores) else 0.0

    @property
    def rank_correlation(self) -> float:
        varies = np.ptp(self.scores) and np.ptp(self.held_out)
        return float(stats.spearmanr(self.scores, self.held_out).statistic) if varies else 0.0

    def optimum(self, space: Space, sign: int) -> Candidate:
        """As in RegMix, the mean of the best of many draws, which is steadier than the very best."""
        draws = drawn(space, np.random.default_rng(0), _SEARCHED)
        best = [draws[each] for each in np.argsort(-sign * self.predict(draws), kind="stable")[:_AVERAGED]]
        return space.candidate(OPTIMUM, space.bounded(np.mean(list(map(space.shares, best)), axis=0)), best[0].keys)


def _forms(space: Space, candidates: Sequence[Candidate]) -> list[_Matrix]:
    shares, columns = np.array(list(map(space.shares, candidates))), []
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
    """With its leave-one-out error, which for a linear fit follows from each trial's leverage."""
    centre, spread = features.mean(axis=0), features.std(axis=0)
    scale = np.where(spread > 1e-6, spread, np.inf)
    standard = (features - centre) / scale
    solver = np.linalg.solve(standard.T @ standard + penalty * np.eye(len(scale)), standard.T)
    slopes, leverage = solver @ (scores - scores.mean()), 1 / len(scores) + (standard * solver.T).sum(axis=1)

    def predict(others: _Matrix) -> _Scores:
        return scores.mean() + (others - centre) / scale @ slopes

    return float(np.mean(np.square((scores - predict(features)) / (1 - leverage)))), predict
