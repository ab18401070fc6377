"""Whole sweeps of the toy robots, in this process."""

import json
import logging
import shlex
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from lbm_jax.cli.main import main
from lbm_jax.errors import StorageError
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.sweep import objective, trial, workers
from lbm_jax.sweep.folder import set_up
from lbm_jax.sweep.plan import Request, make_plan
from lbm_jax.training import train
from lbm_jax.training.config import stating
from lbm_jax.training.finetuning.request import open_request
from lbm_jax.training.loop import Meter
from lbm_jax.training.train import TrainerCache
from tests.support import jobs, toys

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module", autouse=True)
def _one_series():
    """The tests share compiled steps, as one sweep's trials do."""
    first = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "TrainerCache", lambda widest: first.setdefault("trainers", TrainerCache(widest)))
        yield


def runs_of(results):
    return {
        f"{path.parent.name}/{path.name}": path
        for path in sorted(Path(results["report"]).parent.glob("trials/*/seed*"))
    }


def test_trials_are_comparable_share_compiled_code_and_end_in_a_mixture_that_trains(
    write_sweep, sweep, monkeypatch, caplog, tmp_path
):
    trials = [{"weights": {"arm": 1}}, {"weights": {"arm": 0}, "config": {"optimizer.learning_rate": 1e-4}}]
    file, compiled, asked = write_sweep(trials=trials, budget={"seeds": 2}, description="<b>mine</b>"), [], {}
    score, predict = objective.score, objective.Replay.predict

    def counting(*arguments):
        value = score(*arguments)
        compiled.append(caplog.text.count("Compiling"))
        return value

    def noting(replay, frame, observation):
        asked.setdefault(len(compiled), []).append((frame, observation["prompt"], replay._seed))
        return predict(replay, frame, observation)

    monkeypatch.setattr(objective, "score", counting)
    monkeypatch.setattr(objective.Replay, "predict", noting)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        results = sweep(file)
    assert compiled == [compiled[0]] * 6
    assert compiled[0]
    assert asked[0] == asked[2] == asked[4] != asked[1] == asked[3] == asked[5]

    runs = runs_of(results)
    first, *others = map(load_bundle, runs.values())
    for other in others:
        assert other.manifest.layout == first.manifest.layout
        np.testing.assert_equal(
            *({k: v.to_arrays() for k, v in each.codec.statistics.items()} for each in (first, other))
        )
    assert jobs.lines(runs["search-2/seed-0"])[0]["learning_rate"] == pytest.approx(1e-4)
    assert not any(map(jobs.saved_steps, runs.values()))
    rows = {row["trial"]: row for row in results["ranking"]}
    assert [row["score"] for row in results["ranking"]] == sorted(row["score"] for row in rows.values())
    assert rows[1]["realised"] == {"arm": 1, "rover": 0}
    assert rows[0]["realised"]["arm"] == pytest.approx(1 / 3, abs=0.08)
    assert (results["trials"], results["significant"], results["seed_noise"] > 0) == (3, False, True)
    page = Path(results["report"]).read_text()
    assert "&lt;b&gt;mine" in page
    assert "no significant winner" in page

    # The printed command repeats the best trial's first seed, although that ran on code compiled for another.
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(results["command"])[1:]) == 0
    best = load_bundle(runs[f"search-{results['best_trial']}/seed-0"]).weights
    assert max(np.abs(each - best[path]).max() for path, each in load_bundle(Path("runs/best")).weights.items()) < 1e-3

    monkeypatch.setattr(trial, "train", None)
    assert sweep(file) == sweep(file, "--report") == results
    assert "began with search.steps=6 (now 7)" in sweep(file, "--config.steps=7", status=2)


def test_a_failed_trial_is_recorded_and_an_interrupted_one_goes_on(write_sweep, sweep, monkeypatch):
    trials = [{"config": {"optimizer.learning_rate": 1e30}}, {"weights": {"arm": 1}}]
    file, watch, steps = write_sweep(trials=trials, config={"save_every": 2}), Meter.watch, []

    def interrupted(meter, batches):
        for batch, text in watch(meter, batches):
            steps.append(not batch.source.any())
            if steps.count(True) == 4 and steps[-1]:
                raise KeyboardInterrupt
            yield batch, text

    monkeypatch.setattr(Meter, "watch", interrupted)
    sweep(file, status=130)
    partial = sweep(file, "--report")
    assert (partial["finished"], partial["best_mixture"]) == (False, None)
    steps[:] = [True] * 5
    results = sweep(file)
    assert len(steps) == 5 + 4
    assert {"step": 2, "resumed_from": 2} in jobs.lines(runs_of(results)["search-2/seed-0"])
    assert (results["trials"], results["failed"]) == (3, 1)
    assert (results["ranking"][-1]["trial"], results["ranking"][-1]["state"]) == (1, "failed")
    assert "finite" in results["ranking"][-1]["error"]


def test_a_sigterm_at_a_runs_last_step_and_a_full_disk_stop_the_sweep_and_fail_no_trial(
    write_sweep, sweep, monkeypatch
):
    def full(*_, **__):
        raise StorageError("full")

    file = write_sweep()
    with monkeypatch.context() as patch:
        patch.setattr(train, "validate", lambda *_: signal.raise_signal(signal.SIGTERM) or {})
        assert "step 6 saved" in sweep(file, status=143)
    monkeypatch.setattr(trial, "train", full)
    for _ in range(workers.MOST_STARTS + 1):
        assert sweep(file, status=2).endswith("full\n")
    assert [row["state"] for row in sweep(file, "--report")["ranking"]] == ["running"]


def test_a_trial_that_keeps_ending_its_process_is_given_up(write_sweep, sweep, monkeypatch):
    file = write_sweep()
    monkeypatch.setattr(trial, "train", lambda *_, **__: sys.exit(9))
    for _ in range(2 * workers.MOST_STARTS):
        with pytest.raises(SystemExit):
            sweep(file)
    assert "Its process ended 3 times" in sweep(file, status=2)


def test_a_hopeless_bayesian_trial_is_pruned(write_sweep, sweep, monkeypatch):
    def score(place, *_):
        return json.loads((place / "policy/policy.json").read_text())["step"] + int(place.parent.name[-1])

    monkeypatch.setattr(objective, "score", score)
    results = sweep(write_sweep(strategy="bayesian", budget={"trials": 4, "checks": 1}))
    assert [(row["state"], row["checks"]) for row in results["ranking"]][2:] == [("complete", [5]), ("pruned", [6])]
    assert max(jobs.losses(runs_of(results)["search-3/seed-0"])) == 3


def test_the_objective_may_be_a_fine_tune_for_another_robot(write_sweep, sweep, tmp_path):
    toys.write_robot_file(tmp_path, toys.ARM | {"name": "new"})
    finetune = {"robot": "new.yaml", "config": {"steps": 2, "batch_size": 4, "held_out_batches": 0}}
    file = write_sweep(objective={"finetune": finetune, "samples": 2})
    assert sweep(file, "--dry-run")["steps"] == 2 * (6 + 2)
    results = sweep(file)
    tuned = load_bundle(runs_of(results)["search-1/seed-0-tuned-at-6"]).manifest
    assert (tuned.default_embodiment, tuned.step, tuned.inherited[0].probability) == ("new", 2, 1)
    assert len({row["score"] for row in results["ranking"]}) == 2


def test_a_sweep_keeps_the_recipes_that_it_began_with(write_sweep, sweep, tmp_path, monkeypatch):
    """The fine-tune's recipe changes after the first trial has used it."""
    toys.write_robot_file(tmp_path, toys.ARM | {"name": "new"})
    finetune = {"robot": "new.yaml", "config": {"steps": 2, "batch_size": 4, "held_out_batches": 0}}
    target = {"finetune": finetune, "samples": 2}
    workdir = tmp_path / "la recherche"
    set_up(make_plan(Request(str(write_sweep(objective=target, config={"flow.state_noise": 0.123})), workdir)))
    file = write_sweep(objective=target)
    assert "flow.state_noise=0.123 (now 0.2)" in sweep(file, "--config.flow.state_noise=0.2", status=2)

    rates = iter([0.004, 0.005])

    def with_new_default(*arguments, **keywords):
        config, tuning = open_request(*arguments, **keywords)
        optimizer = config.optimizer.model_copy(update={"learning_rate": next(rates)})
        return stating(config.model_copy(update={"optimizer": optimizer}), ["seed"]), tuning

    monkeypatch.setattr("lbm_jax.sweep.trial.open_request", with_new_default)
    configs = [json.loads((train / "config.json").read_text()) for train in runs_of(sweep(file)).values()]
    assert [each["flow"]["state_noise"] for each in configs if not each["tuning"]] == [0.123] * 2
    assert [each["optimizer"]["learning_rate"] for each in configs if each["tuning"]] == [0.004] * 2


def test_what_the_data_cannot_give_is_refused_before_anything_trains(write_sweep, sweep, tmp_path):
    assert "not from `lbm record`" in sweep(write_sweep(objective={"sources": "arm", "measure": "success"}), status=2)
    assert "there is no folder" in sweep("lbm_pretrain", f"--data-root={tmp_path}", status=2)
    assert not list(tmp_path.rglob("trials"))
