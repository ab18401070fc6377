import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.compare import false_positives, simulate, true_positives
from lbm_jax.tools.compare.analysis import analyse, compact_letters
from lbm_jax.tools.compare.significance import exact_test, holm
from lbm_jax.tools.compare.summary import ranked_rates
from lbm_jax.tools.compare.trials import Entry, Trials

each_design = pytest.mark.parametrize(("paired", "sequential"), list(itertools.product([True, False], repeat=2)))


def trials(outcomes, starts=None):
    outcomes = [bool(int(each)) for each in outcomes]
    return Trials(outcomes, starts or [None] * len(outcomes), range(len(outcomes)))


def entry(name, *cases):
    return Entry(name, "log", Path(), {("", str(n)): each for n, each in enumerate(cases)})


@each_design
def test_false_positives_stay_within_five_percent(paired, sequential):
    wrong = false_positives((0.5, 0.5), simulate((0.5, 0.5), 2000, paired=paired, sequential=sequential))
    assert wrong > 20
    assert stats.binomtest(wrong, 2000, 0.05, alternative="greater").pvalue > 0.05


@each_design
def test_power_is_at_least_eighty_percent(paired, sequential):
    assert true_positives((0.5, 0.7), simulate((0.5, 0.7), 400, paired=paired, sequential=sequential)) >= 320


@pytest.mark.parametrize("sequential", [False, True])
def test_the_whole_report_stays_within_five_percent(sequential):
    rates = 0.5, 0.5, 0.5, 0.5
    found = simulate(rates, 150, paired=False, sequential=sequential, rollouts=50, tasks=2)
    assert stats.binomtest(false_positives(rates, found), 150, 0.05, alternative="greater").pvalue > 0.05


@pytest.mark.parametrize(("wins", "total"), [(0, 1), (0, 20), (37, 50), (200, 200)])
def test_intervals_agree_with_scipy(wins, total):
    (rate,) = ranked_rates(*analyse([entry("a", trials("1" * wins + "0" * (total - wins)))], 0.05))
    assert rate.credible_interval == pytest.approx(stats.beta(1 + wins, 1 + total - wins).ppf([0.025, 0.975]))
    assert rate.interval == pytest.approx(tuple(stats.binomtest(wins, total).proportion_ci(method="wilson")))


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=40))
def test_the_exact_test_is_mcnemars_on_pairs_and_fishers_without(pairs):
    first, second = zip(*pairs, strict=True)
    wins, losses, starts = pairs.count((True, False)), pairs.count((False, True)), range(len(pairs))
    evidence = exact_test([(trials(first, starts), trials(second[::-1], starts[::-1]))])
    assert evidence.p_value == pytest.approx(stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1)
    assert np.sign(round(evidence.lead, 9)) == np.sign(wins - losses)
    table = [[sum(each), len(each) - sum(each)] for each in (first, second[1:])]
    tail = min(stats.fisher_exact(table, side).pvalue for side in ("less", "greater"))
    assert exact_test([(trials(first), trials(second[1:]))]).p_value == pytest.approx(min(1, 2 * tail))


def test_trials_outside_the_pairs_count_where_both_have_some():
    evidence = exact_test([(trials("11111", "abcde"), trials("00000", "abcxy"))])
    assert evidence.p_value == pytest.approx(2 / 2**3 / 6)
    assert evidence[2:] == (6, 4, 0)
    assert exact_test([(trials("11111", "abcde"), trials("000", "abc"))])[2:] == (6, 0, 2)


def test_pooling_is_not_misled_by_more_trials_of_the_easy_task():
    easy, hard = "1111111110", "1000000000"
    first, second = entry("a", trials(easy * 10), trials(hard)), entry("b", trials(easy), trials(hard * 10))
    pooled = analyse([first, second], 0.05)[-1]
    assert (pooled.pooled, pooled.comparisons[0].p_value) == (True, 1)


def test_holm():
    assert holm([0.04, 0.01, 0.6, 0.011, 0.7]) == pytest.approx([0.12, 0.05, 1, 0.05, 1])


def test_looking_after_every_trial_stops_where_the_replay_says_and_stays_stopped():
    first, second = "0" * 2 + "1" * 20 + "0" * 60, "1" * 2 + "0" * 20 + "1" * 60

    def look(count, **changes):
        entries = [
            entry("a", trials(first[:count])),
            dataclasses.replace(entry("b", trials(second[:count])), **changes),
        ]
        return analyse(entries, 0.05, 10)[0].comparisons[0]

    looks = [look(count) for count in range(1, 83)]
    assert [each.decision for each in looks] == ["go_on"] * 9 + ["budget_spent"] * 6 + ["stop"] * 67
    assert {(each.better, each.after) for each in looks[15:]} == {("a", 16)}
    assert look(42, kind="csv", source=Path("other.csv")).better is None  # Two files have no common history.


@given(st.sets(st.sampled_from(list(itertools.combinations("uvwxyz", 2)))))
def test_a_letter_is_shared_just_where_no_difference_was_found(different):
    letters = compact_letters("uvwxyz", sorted(different))
    pairs = itertools.combinations("uvwxyz", 2)
    assert {(a, b) for a, b in pairs if not set(letters[a]) & set(letters[b])} == different
    assert letters["u"][0] == "a"
