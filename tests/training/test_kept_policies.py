"""`--step`, the best checkpoint, and a run's warnings."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import checkpoint_ranking
from lbm_jax import LbmError
from lbm_jax.cli.main import main
from lbm_jax.data.mixture import open_mixture
from lbm_jax.io.storage import location
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.policy.loading import at_step, kept_steps
from lbm_jax.training import train as training
from lbm_jax.training import validation
from lbm_jax.training.config import load_config
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import read_record
from tests.support import jobs, toys

pytestmark = pytest.mark.integration


def test_step_names_any_kept_checkpoint(toy_run, tmp_path, capsys):
    early = load_bundle(at_step(str(toy_run), 3))
    assert early.manifest.step == 3
    assert any((early.weights[path] != each).any() for path, each in load_bundle(toy_run).weights.items())
    np.testing.assert_equal(load_bundle(at_step(str(toy_run), 6)).weights, load_bundle(toy_run).weights)

    assert main(["export", str(toy_run), "--step=3", f"--out={tmp_path / 'exported'}"]) == 0
    np.testing.assert_equal(load_bundle(tmp_path / "exported").weights, early.weights)
    assert at_step(str(tmp_path / "exported"), 3) == str(tmp_path / "exported")
    with pytest.raises(LbmError, match=r"no best step.* Choose from: 3\."):
        at_step(str(tmp_path / "exported"), "best")

    robot = toys.write_robot_file(tmp_path, toys.ARM)
    for command in (
        ["eval"],
        ["serve", "--port=0"],
        ["export", "--out=x"],
        ["finetune", str(robot), "--dry-run", "--from"],
    ):
        assert main([*command, str(toy_run), "--step=4"]) == 2
        assert "keeps no policy of step 4. Choose from: 3" in capsys.readouterr().err
    assert main(["eval", "ws://127.0.0.1:9", "--step=3"]) == 2
    assert "has only one policy" in capsys.readouterr().err


def test_a_finetune_resumes_after_its_starting_step_is_gone(toy_run, tmp_path):
    base = shutil.copytree(toy_run, tmp_path / "base")
    robot = toys.write_robot_file(tmp_path, toys.ARM)
    command = ["finetune", str(robot), f"--from={base}", "--step=3", f"--workdir={tmp_path / 'run'}"]
    command += ["--config.steps=1", "--config.batch_size=8", "--config.held_out_batches=1"]
    assert main(command) == 0
    assert load_bundle(tmp_path / "run/starting_policy").manifest.step == 3
    assert set(validation.MEASURES) <= jobs.lines(tmp_path / "run")[-1].keys()
    shutil.rmtree(base / "kept_policies")
    assert main(command) == 0


@pytest.mark.parametrize("in_bucket", [False, True])
def test_the_best_policy_outlives_its_checkpoint_and_a_resume(toy_overrides, tmp_path, monkeypatch, request, in_bucket):
    if in_bucket:
        request.getfixturevalue("bucket")
    run = location("s3://robots/best run") if in_bucket else tmp_path
    measured = iter([5, 2, 4, 9, 3, 1])
    monkeypatch.setattr(training, "validate", lambda *_: {validation.LOSS: 1, validation.BEST_BY: next(measured)})
    config = load_config("tiny", toy_overrides | {"save_every": 1, "keep_last": 1})
    training.train(config, run, until=2)
    weights = load_bundle(str(run)).weights
    training.train(config, run, until=5)
    assert (RunFolder(run).saved_steps(), kept_steps(run)) == ([5], [2, 5])
    np.testing.assert_equal(load_bundle(at_step(str(run), "best")).weights, weights)
    training.train(config, run)
    assert kept_steps(run) == [6]
    assert load_bundle(at_step(str(run), "best")).manifest.step == 6


def test_a_lost_step_is_no_longer_the_best(toy_run, toy_overrides, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(toy_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/6")
    (run / "kept_policies/best.json").write_text(json.dumps({"step": 6, "measure": validation.LOSS, "value": 0}))
    (run / "kept_policies/6/weights.safetensors").write_text("of the lost step")
    monkeypatch.setattr(training, "validate", lambda *_: {validation.LOSS: 1e9})
    training.train(load_config("tiny", toy_overrides), run)
    assert load_bundle(at_step(str(run), "best")).manifest.step == 3
    assert "Step 3 had the lowest held_out/loss" in capsys.readouterr().err
    np.testing.assert_equal(load_bundle(at_step(str(run), 6)).weights, load_bundle(toy_run).weights)


def test_steps_from_before_a_change_are_not_compared_with_later_ones():
    record = SimpleNamespace(changes=[SimpleNamespace(step=2)])
    lines = {step: {validation.LOSS: loss} for step, loss in {1: 0.1, 2: 0.2, 3: 0.9, 4: 0.8}.items()}
    assert validation.find_best(lines, record, lines).step == 4
    assert validation.find_best(lines, record, [1, 2]).step == 1


def test_the_measures_of_sampled_chunks(toy_run, toy_mixture):
    source = open_mixture(str(toy_mixture), None).sources[1]
    codec = load_bundle(toy_run).codec
    frames = np.array(toys.kept_frames(source))
    state, actions, _ = source.chunks(frames, codec.steps("rover"))
    exact = codec.encode_actions("rover", actions, state)
    off = exact.copy()
    off[..., :2] -= 0.7 * np.sign(off[..., :2])  # Two of the rover's 14 values.
    found = validation.sample_measures(source, codec, frames, np.array([exact, exact, exact, off]))
    expected = {"sample_error": 0.025, "median_error": 0, "closest_error": 0, "energy": 0}
    assert found == pytest.approx({f"held_out/{name}": value for name, value in expected.items()}, abs=1e-4)


@pytest.fixture
def warnings(toy_run, toy_mixture):
    def make(image_size=16):
        record = read_record(RunFolder(toy_run))
        model = record.model.model_copy(update={"image": record.model.image.model_copy(update={"size": image_size})})
        return validation.Warnings(
            record.model_copy(update={"model": model}), open_mixture(str(toy_mixture), None).sources, 0
        )

    return make


@pytest.mark.parametrize(
    ("waits", "size", "remedy"),
    [([1, 0.05, 0.1, 0.05], 4, ""), ([0, 0.8, 0.8], 4, "20 x 12, and the model sees 4 px"), ([0, 0.8], 16, "workers")],
)
def test_a_run_says_once_that_it_waits_for_data(warnings, capsys, waits, size, remedy):
    watching = warnings(size)
    for number, wait in enumerate(waits, 1):
        watching.check_waiting(100 * number, {"data_wait": wait, "samples_per_second": 8})
    said = capsys.readouterr().err
    assert said.count("waits for data") == bool(remedy)
    assert remedy in said


@pytest.mark.parametrize(("held_out", "trained", "times"), [(0.52, 0.1, 0), (0.8, 0.9, 0), (0.8, 0.1, 1)])
def test_a_run_says_once_that_it_overfits(warnings, capsys, held_out, trained, times):
    watching = warnings()
    lines = {}
    for step, losses in enumerate([(1, 1), (0.5, 0.5), (held_out, trained), (held_out, trained)], 1):
        lines[step] = {"step": step, validation.LOSS: losses[0], "loss": losses[1]}
        watching.check_overfitting(lines)
    assert capsys.readouterr().err.count("the run overfits. From step 2 to 3") == times


def test_the_ranking_benchmark_rewards_a_measure_that_falls_as_the_score_rises():
    lines = {step: {validation.LOSS: loss} for step, loss in {1: 3.0, 2: 1.0, 3: 2.0}.items()}
    found = checkpoint_ranking.rank({1: 0.1, 2: 0.9, 3: 0.5}, lines)
    assert found[validation.LOSS] == pytest.approx({"spearman": 1, "chosen_step": 2, "regret": 0})
    assert found["last step"] == pytest.approx({"spearman": 0.5, "chosen_step": 3, "regret": 0.4})
