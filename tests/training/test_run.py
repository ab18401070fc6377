import json
import shutil

import jax
import numpy as np
import pytest

from lbm_jax import LbmError, Policy
from lbm_jax.data.sources.access import Access
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.training import train as training
from lbm_jax.training.config import load_config
from tests.support import toys
from tests.support.jobs import lines, losses

pytestmark = pytest.mark.integration


@pytest.fixture
def copied(toy_run, tmp_path):
    return shutil.copytree(toy_run, tmp_path / "run")


def test_a_run_folder_holds_what_the_docs_say(toy_run):
    assert json.loads((toy_run / "config.json").read_text())["steps"] == 6
    assert list(losses(toy_run)) == [1, 2, 3, 4, 5, 6]
    assert {"held_out_loss/arm", "held_out_loss/rover"} <= lines(toy_run)[-1].keys()
    assert b"held_out_loss/arm" in next(toy_run.glob("tensorboard/events.*")).read_bytes()
    assert load_bundle(toy_run).manifest.step == 6


def test_a_crashed_run_resumes_exactly(toy_run, copied, toy_overrides):
    shutil.rmtree(copied / "checkpoints" / "6")
    shutil.rmtree(copied / "policy")
    with (copied / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    training.train(load_config("tiny", toy_overrides), copied)
    assert [line for line in lines(copied) if "loss" not in line] == [{"step": 3, "resumed_from": 3}]
    assert len(lines(copied)) == 7
    assert losses(copied) == losses(toy_run)
    np.testing.assert_equal(load_bundle(copied).weights, load_bundle(toy_run).weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model.width": "32"}, r"began with model\.width=16"), ({"steps": "2"}, "already at step 6")],
)
def test_another_run_cannot_take_over_the_folder(toy_run, copied, toy_overrides, change, message):
    with pytest.raises(LbmError, match=message):
        training.train(load_config("tiny", toy_overrides | change), copied)
    for name in ("config.json", "metrics.jsonl", "policy/weights.safetensors"):
        assert (copied / name).read_bytes() == (toy_run / name).read_bytes()


def test_a_policy_whose_checkpoints_were_deleted_is_not_overwritten(copied, toy_overrides):
    shutil.rmtree(copied / "checkpoints")
    with pytest.raises(LbmError, match="has a policy, but no checkpoint"):
        training.train(load_config("tiny", toy_overrides), copied)


def test_data_may_move_but_its_mapping_may_not_change(copied, toy_mixture, toy_overrides, tmp_path):
    moved = shutil.copytree(toy_mixture.parent, tmp_path / "moved")
    config = load_config("tiny", toy_overrides | {"mixture": str(moved / toy_mixture.name)})
    (moved / "arm data").rename(moved / "renamed")
    source = (moved / "arm.yaml").read_text().replace("arm data", "renamed")
    (moved / "arm.yaml").write_text(source)
    training.train(config, copied)
    assert lines(copied)[-1] == {"step": 6, "resumed_from": 6}
    (moved / "arm.yaml").write_text(source.replace("front: front", "front: {key: front, channels: bgr}"))
    with pytest.raises(LbmError, match=r"began with sources\.arm\.mapping\.cameras\.front\.channels=rgb"):
        training.train(config, copied)


def test_a_run_with_filters_a_schedule_and_workers_resumes(toy_overrides, tmp_path):
    mixture = toys.write_mixture(tmp_path)
    conditions = [{"key": "number", "at_most": 3}, {"key": "words", "contains": "task"}]
    toys.change_source(tmp_path / "arm.yaml", drop_idle={}, keep_episodes=conditions, exclude=[1])
    entries = [{"source": "arm.yaml", "schedule": {2: 5}}, {"source": "rover.yaml", "weight": 2}]
    toys.write_yaml(mixture, {"sources": entries})
    config, run = load_config("tiny", toy_overrides | {"mixture": str(mixture)}), tmp_path / "filtered"
    training.train(config, run)
    unbroken = losses(run)
    shutil.rmtree(run / "checkpoints" / "6")
    training.train(config.model_copy(update={"workers": 1}), run)
    assert {"step": 3, "resumed_from": 3} in lines(run)
    assert losses(run) == unbroken


def test_a_damaged_checkpoint_is_named(copied, toy_overrides):
    for path in (copied / "checkpoints" / "6").rglob("d/*"):
        path.write_bytes(b"damaged")
    with pytest.raises(LbmError, match=r"checkpoints.6 cannot be read"):
        training.train(load_config("tiny", toy_overrides), copied)


def test_a_diverged_run_stops_and_saves_nothing_that_is_not_finite(toy_overrides, tmp_path, monkeypatch):
    lookup = training.TextTable.lookup
    monkeypatch.setattr(training.TextTable, "lookup", lambda *a: (t := lookup(*a))._replace(tokens=t.tokens * np.nan))
    with pytest.raises(LbmError, match="diverged"):
        training.train(load_config("tiny", toy_overrides), tmp_path)
    assert all(np.isfinite(each).all() for each in load_bundle(tmp_path).weights.values())
    assert len((tmp_path / "skipped.jsonl").read_text().splitlines()) == 5


def test_running_out_of_memory_names_the_remedies(toy_overrides, copied, monkeypatch):
    monkeypatch.setattr(training, "run_loop", lambda *_, **__: jax.numpy.ones(2**50).block_until_ready())
    with pytest.raises(LbmError, match=r"out of memory.*microbatch"):
        training.train(load_config("tiny", toy_overrides), copied)


def test_the_loss_falls_on_real_bridge_recordings(rlds_root, toy_overrides, tmp_path):
    changes = {"mixture": "bridge", "steps": 300, "log_every": 50, "save_every": 300, "held_out_batches": 0}
    training.train(
        load_config("tiny", toy_overrides | changes | {"optimizer.learning_rate": 1e-2}), tmp_path, Access(rlds_root)
    )
    assert losses(tmp_path)[300] < 0.8 * losses(tmp_path)[50]


def test_bridge_and_three_simulated_robots_learn_in_one_compiled_step(rlds_root, sim_root, t5_folder, tmp_path, caplog):
    for dataset in (*sim_root.iterdir(), rlds_root / "bridge_dataset"):
        (tmp_path / dataset.name).symlink_to(dataset)
    changes = {"mixture": "sim_and_bridge", "model.text.encoder": str(t5_folder), "model.horizon": 48}
    changes |= {"steps": 400, "save_every": 200, "batch_size": 6, "optimizer.learning_rate": 1e-2}
    with jax.log_compiles():
        training.train(load_config("tiny", toys.SMALL_MODEL | changes), tmp_path / "run", Access(tmp_path))
    for function in ("_step", "_held_out_loss"):
        assert sum(f"Compiling jit({function})" in message for message in caplog.messages) == 1
    last = lines(tmp_path / "run")[-1]
    assert all(last[f"share/{name}"] > 0.15 for name in ("sim_atlas", "sim_atlas_mts", "sim_ramen", "bridge"))
    assert last["loss"] < 0.6 * losses(tmp_path / "run")[1]
    policy = Policy.load(tmp_path / "run")
    shapes = {
        name: policy.infer(policy.example_observation(name), name)["actions"].shape for name in policy.embodiments
    }
    assert shapes == {"atlas": (48, 60), "atlas_mts": (48, 33), "ramen": (48, 20), "widowx": (8, 7)}
