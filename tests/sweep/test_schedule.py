"""The order of trials and the verdict, with made-up scores in place of training."""

import concurrent.futures
import time

import numpy as np
import pytest

from lbm_jax.sweep.plan import Request, make_plan
from lbm_jax.sweep.results import collect
from lbm_jax.sweep.schedule import Schedule
from lbm_jax.sweep.study import JOURNAL_FILE, Run
from tests.support import toys


def plan_of(folder, **content):
    folder.mkdir(exist_ok=True)
    content = {"base": "tiny", "objective": {"sources": "sim_atlas"}, "strategy": "leave_one_out"} | content
    return make_plan(Request(str(toys.write_yaml(folder / "sweep.yaml", content)), folder))


def work(plan, score):
    """`score` takes the shares and the seed. Returns what this worker took."""
    schedule, taken = Schedule(plan), []
    while not schedule.has_ended():
        with schedule.taking() as each:
            if not each:
                time.sleep(0.01)
                continue
            taken.append(each)
            shares = plan.space.weights(each.candidate)
            scores = [score(shares, seed) for seed in each.seeds]
            if None not in scores:
                runs = [
                    Run(seed=seed, score=value, shares=shares, seconds={})
                    for seed, value in zip(each.seeds, scores, strict=True)
                ]
                each.taken.note(runs=tuple(runs))
            each.taken.finish("failed" if None in scores else "complete")
    return taken


def results_of(plan, score):
    work(plan, score)
    return collect(plan, Schedule(plan))


def ramen_harms(shares, seed):
    return shares["sim_ramen"] + 0.01 * np.random.default_rng([seed, int(1e6 * shares["sim_atlas"])]).normal()


@pytest.mark.parametrize(("strategy", "trials"), [("leave_one_out", None), ("regression", 10), ("bayesian", 24)])
def test_each_strategy_finds_a_harmful_source_and_confirms_it_on_fresh_seeds(tmp_path, strategy, trials):
    results = results_of(plan_of(tmp_path, strategy=strategy, budget={"trials": trials, "seeds": 2}), ramen_harms)
    assert results["best_weights"]["sim_ramen"] < 0.03
    assert results["significant"]
    assert results["effects"]["sim_ramen"]["least"]["change"] == pytest.approx(-1 / 3, abs=0.05)
    assert results["seed_noise"] == pytest.approx(0.01, rel=0.7)
    assert min(results["confirmation"]["seeds"]) > 1


def test_sources_that_do_not_differ_seldom_have_a_significant_winner(tmp_path):
    rng = np.random.default_rng(0)
    found = [
        results_of(plan_of(tmp_path / str(n), confirmation={"seeds": 3}), lambda *_: rng.normal()) for n in range(40)
    ]
    assert sum(each["confirmation"] is not None for each in found) > 20
    assert sum(each["significant"] for each in found) <= 3
    assert all("no significant winner" in each["verdict"] for each in found if not each["significant"])


def test_a_winner_that_proves_worse_gives_way_to_the_baseline(tmp_path):
    results = results_of(plan_of(tmp_path), lambda shares, seed: ramen_harms(shares, seed) * (-1 if seed else 1))
    assert (results["best_trial"], results["significant"]) == (0, False)
    assert "proved worse" in results["verdict"]


def test_a_baseline_outside_the_bounds_cannot_win(tmp_path):
    plan = plan_of(tmp_path, weights={"sim_ramen": {"min": 0.5}})
    assert results_of(plan, ramen_harms)["best_weights"]["sim_ramen"] >= 0.5


def test_a_failed_seed_leaves_no_significance_until_it_is_retried(tmp_path):
    plan = plan_of(tmp_path)
    results = results_of(
        plan, lambda shares, seed: None if seed == 1001 and not shares["sim_ramen"] else ramen_harms(shares, seed)
    )
    assert (results["failed"], results["significant"]) == (1, False)
    for study in Schedule(plan).studies():
        study.retry_failed()
    assert [each.seeds for each in work(plan, ramen_harms)] == [(1001,)]
    assert collect(plan, Schedule(plan))["significant"]


@pytest.mark.parametrize("strategy", ["regression", "bayesian"])
def test_workers_never_take_the_same_trial(tmp_path, strategy):
    plan = plan_of(tmp_path, strategy=strategy, budget={"trials": 12}, confirmation={"seeds": 2})
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        taken = list(pool.map(lambda _: work(plan, lambda *each: time.sleep(0.1) or ramen_harms(*each)), range(4)))
    every = [each for own in taken for each in own]
    assert len(every) == len({each.folder_name for each in every}) == 16
    assert len({str(each.candidate.shares) for each in every}) == 12
    assert sum(map(bool, taken)) > 1


def test_an_interrupted_trial_is_taken_up_and_a_torn_line_is_dropped(tmp_path):
    plan = plan_of(tmp_path, strategy="bayesian", budget={"trials": 3}, confirmation={"seeds": 0})
    with Schedule(plan).taking(), Schedule(plan).taking() as second:
        interrupted = second.candidate
    with (tmp_path / JOURNAL_FILE).open("a") as journal:
        journal.write('{"op_code":8,"wor')
    taken = work(plan, ramen_harms)
    assert [each.folder_name for each in taken] == ["search-0", "search-1", "search-2"]
    assert taken[1].candidate == interrupted


@pytest.mark.parametrize(("strategy", "trials"), [("regression", 10), ("bayesian", 24)])
def test_a_retry_after_every_trial_failed_is_a_whole_search(tmp_path, strategy, trials):
    plan = plan_of(tmp_path, strategy=strategy, budget={"trials": trials}, confirmation={"seeds": 0})
    assert f"{trials} of the search's {trials} trials failed" in results_of(plan, lambda *_: None)["verdict"]
    Schedule(plan).search.retry_failed()
    last = [each.candidate for each in work(plan, ramen_harms)][-6:]
    assert last[-1].label in ("optimum", "suggested")
    assert np.median([each.shares["sim_ramen"] for each in last if each.label != "drawn"]) < 0.15


def test_a_listed_trials_own_config_is_not_put_down_to_its_weights(tmp_path):
    trials = [{"weights": {"sim_ramen": n / 10}, "config": {"steps": n}} for n in range(1, 9)]
    assert results_of(plan_of(tmp_path, strategy="list", trials=trials), ramen_harms)["fit"] is None
