import numpy as np
import pytest
from scipy import stats

from lbm_jax.sweep.plan import Request, make_plan
from lbm_jax.sweep.results import Comparison, seed_noise
from lbm_jax.sweep.search import Fit, drawn


@pytest.fixture
def space(tmp_path):
    return make_plan(Request("lbm_pretrain", tmp_path)).space


def test_the_fit_finds_a_known_optimum(space):
    rng, best = np.random.default_rng(0), np.array([0.4, 0.3, 0.2, 0.1, 0, 0])
    trials = drawn(space, rng, 40)
    scores = [
        -np.sqrt(best * space.shares(each)).sum() + 0.3 * each.shares["droid"] + rng.normal(0, 0.01) for each in trials
    ]
    fit = Fit.of(space, trials, scores)
    assert fit.r_squared > 0.9
    assert fit.error == pytest.approx(0.01, rel=0.6)
    np.testing.assert_allclose(space.shares(fit.optimum(space, -1)), best, atol=0.08)


def test_the_fit_claims_nothing_of_noise(space):
    rng = np.random.default_rng(0)
    assert np.mean([Fit.of(space, drawn(space, rng, 12), rng.normal(size=12)).r_squared for _ in range(10)]) < 0
    assert Fit.of(space, drawn(space, rng, 12), [0.0] * 12).r_squared == 0


def test_the_comparison_is_scipys_paired_test():
    first, second = np.random.default_rng(0).normal(size=(2, 5))
    ours, theirs = Comparison.of(first, second), stats.ttest_rel(first, second)
    assert (ours.p_value, *ours.interval) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))


def test_rates_that_agree_by_chance_are_not_significant():
    assert Comparison.of([0.1] * 3, [0] * 3, episodes=10).p_value > 0.2
    assert Comparison.of([1] * 3, [0] * 3, episodes=10).p_value < 0.01
    assert Comparison.of([0.5] * 3, [0.5] * 3).p_value == 1
    rates = np.random.default_rng(0).binomial(10, 0.1, (300, 2, 3)) / 10
    assert np.mean([Comparison.of(*each, episodes=10).p_value < 0.05 for each in rates]) <= 0.05


def test_the_noise_is_pooled_within_mixtures():
    assert seed_noise([[1, 3], [10, 12], [7], []]) == pytest.approx(2**0.5)
    assert seed_noise([[1], [2]]) is None
