"""A policy offers only the robots that it still drives."""

import json
import shutil

import numpy as np
import pytest

from lbm_jax import LbmError, Policy
from lbm_jax.cli.main import main
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.serving.service import Service
from tests.support import toys

pytestmark = pytest.mark.integration

CRAB = toys.ARM | {"name": "crab"}


def finetune(folder, robot, base, *flags, steps=0):
    folder.mkdir(exist_ok=True)
    config = toys.flags({"steps": steps, "batch_size": 8, "held_out_batches": 0})
    file = toys.write_robot_file(folder, robot)
    assert main(["finetune", str(file), f"--from={base}", f"--workdir={folder / 'run'}", *flags, *config]) == 0
    return folder / "run"


def edited(run, folder, change):
    """A copy of the run's policy, whose manifest `change` has altered."""
    shutil.copytree(run / "policy", folder, dirs_exist_ok=True)
    manifest = json.loads((folder / "policy.json").read_text())
    change(manifest)
    (folder / "policy.json").write_text(json.dumps(manifest))
    return folder


@pytest.fixture(scope="module")
def tuned(toy_run, tmp_path_factory):
    return finetune(tmp_path_factory.mktemp("crab"), CRAB, toy_run, steps=1)


def test_a_full_fine_tune_refuses_the_robots_that_it_left_out(tuned, toy_run, toy_mixture, tmp_path, capsys):
    assert main(["export", str(tuned), f"--out={tmp_path / 'export'}"]) == 0
    assert Policy.load(tmp_path / "export").embodiments == ["crab"]
    policy = Policy.load(tuned)
    assert policy.embodiments == ["crab"]
    refusal = "drives crab, and not 'arm': it was fine-tuned without that robot"
    for use in (
        policy.describe,
        lambda name: policy.infer({}, name),
        lambda name: Service(Policy(load_bundle(tuned)), name),
    ):
        with pytest.raises(LbmError, match=refusal):
            use("arm")
    for flags in (["--task=pick_place"], ["--offline", f"--source={toy_mixture}"]):
        assert main(["eval", str(tuned), "--embodiment=arm", f"--out={tmp_path / 'eval.html'}", *flags]) == 2
        assert f"{refusal}. Use the policy from before ({toy_run})" in capsys.readouterr().err


def test_a_later_fine_tune_brings_back_only_its_own_robot_and_starts_from_its_head(tuned, tmp_path):
    run = finetune(tmp_path, toys.ARM, tuned, "--mode=head")
    np.testing.assert_equal(load_bundle(run).weights, load_bundle(tuned).weights)
    later = edited(run, tmp_path / "later", lambda manifest: manifest.update(step=100))
    assert Policy.load(later).embodiments == ["arm", "crab"]

    def as_released(manifest):
        del manifest["base_embodiments"]
        manifest["step"] = 100

    assert Policy.load(edited(run, tmp_path / "released", as_released)).embodiments == ["arm", "crab"]


@pytest.mark.parametrize(
    ("mode", "driven"), [("full", ["crab"]), ("lora", ["crab"]), ("head", ["arm", "rover", "crab"])]
)
def test_a_released_fine_tune_goes_by_its_mode(tuned, tmp_path, mode, driven):
    def as_released(manifest):
        del manifest["base_embodiments"], manifest["bars"]
        manifest["tuning"]["mode"] = mode

    assert Policy.load(edited(tuned, tmp_path, as_released)).embodiments == driven


def test_a_co_trained_robot_is_driven(tuned, tmp_path):
    def co_train(manifest):
        manifest["sources"].append(manifest["inherited"][1])

    assert Policy.load(edited(tuned, tmp_path, co_train)).embodiments == ["rover", "crab"]


@pytest.mark.parametrize(
    ("weights", "driven"),
    [
        ({"probability": 0}, ["rover"]),
        ({"schedule": {"3": 0}}, ["rover"]),
        ({"probability": 0, "schedule": {"3": 0.5}}, ["arm", "rover"]),
        ({"probability": 0, "schedule": {"6": 0.5}}, ["rover"]),
    ],
)
def test_a_robot_that_the_last_step_gave_no_weight_is_not_driven(toy_run, tmp_path, weights, driven):
    folder = edited(toy_run, tmp_path, lambda manifest: manifest["sources"][0].update(weights))
    assert Policy.load(folder).embodiments == driven
