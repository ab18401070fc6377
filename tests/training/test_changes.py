"""Resuming a run with another mixture, model or dataset."""

import json
import shutil

import numpy as np
import pytest

from lbm_jax import LbmError, Policy
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.training.config import load_config
from lbm_jax.training.train import train
from tests.support import jobs, toys

pytestmark = pytest.mark.integration


@pytest.fixture
def run(toy_run, tmp_path):
    return shutil.copytree(toy_run, tmp_path / "run")


@pytest.fixture
def mixture(toy_mixture, tmp_path):
    return shutil.copytree(toy_mixture.parent, tmp_path / "data") / toy_mixture.name


def config_of(overrides, mixture, **changes):
    return load_config("tiny", overrides | {"mixture": str(mixture)} | changes)


def test_every_change_is_listed(run, mixture, toy_overrides):
    toys.write_yaml(mixture, {"sources": [{"source": "arm.yaml"}]})
    with pytest.raises(LbmError, match="--allow-changes") as refusal:
        train(config_of(toy_overrides, mixture, seed=3, **{"model.depth": 2}), run)
    for change in ("seed=0 (now 3)", "model.depth=1 (now 2)", "sources.rover (now absent)", "arm.probability=0.33"):
        assert change in str(refusal.value)


def test_one_other_pixel_is_another_dataset(run, mixture, toy_overrides):
    episodes = toys.random_episodes(toys.ARM)
    episodes[1]["front"][2, 0, 0, 0] ^= 1
    shutil.rmtree(mixture.parent / "arm data")
    toys.write_dataset(mixture.parent / "arm data", episodes)
    with pytest.raises(LbmError, match=r"began with sources\.arm\.data=\w+ \(now \w+\)\.\n"):
        train(config_of(toy_overrides, mixture), run)


def test_muon_resumes_with_other_robots_and_is_never_swapped_for_adamw(mixture, toy_overrides, tmp_path):
    run, muon = tmp_path / "run", toy_overrides | {"optimizer.muon": True}
    train(config_of(muon, mixture), run)
    before = load_bundle(run).weights
    with pytest.raises(LbmError, match=r"optimizer\.muon=True \(now False\)\.\nRepeat the first command to resume"):
        train(config_of(muon | {"optimizer.muon": False}, mixture), run, allow_changes=True)
    toys.write_yaml(mixture, {"sources": [{"source": "arm.yaml"}]})
    train(config_of(muon, mixture, steps=7), run, allow_changes=True)
    now, path = load_bundle(run), "token_in/kernel"
    assert now.manifest.layout.names == ["arm"]
    assert 0 < np.abs(now.weights[path] - before[path]).max() < 0.01


def test_an_allowed_change_carries_each_robots_weights_by_name(toy_run, run, mixture, toy_overrides, capsys):
    """The new robot comes first, has a new camera and widens the action, so that nothing stays in its place."""
    joints = {"name": "angles", "kind": "joints", "size": 30}
    toys.write_source(
        mixture.parent, {"name": "ant", "rate_hz": 30, "cameras": ["eye"], "state": [joints], "action": [joints]}
    )
    toys.write_yaml(mixture, {"sources": [{"source": f"{name}.yaml"} for name in ("ant", "rover", "arm")]})
    train(config_of(toy_overrides, mixture), run, allow_changes=True)
    assert "Going on, though the run began with" in capsys.readouterr().err
    before, now = load_bundle(toy_run), load_bundle(run)
    assert now.manifest.layout.width("action") > before.manifest.layout.width("action")

    def own_rows(bundle, name, head, part):
        robot, layout = bundle.manifest.layout.names.index(name), bundle.manifest.layout
        size = sum(field.encoded_size for field in getattr(layout.embodiments[robot], part))
        shared = bundle.weights[f"{head}/shared"][list(layout.index_map(part)[robot][:size])]
        return shared, bundle.weights[f"{head}/residual"][robot, :size]

    for name in ("arm", "rover"):
        for head, part in (("state_in", "state"), ("action_in", "action"), ("action_out", "action")):
            np.testing.assert_equal(own_rows(now, name, head, part), own_rows(before, name, head, part))
    body = [path for path in before.weights if not path.startswith(("state_in", "action_in", "action_out", "cameras"))]
    np.testing.assert_equal(*([bundle.weights[path] for path in body] for bundle in (now, before)))

    train(config_of(toy_overrides, mixture, steps=12, keep_last=1), run)  # The change needs no second permission.
    assert jobs.saved_steps(run) == [6, 12]
    assert [change["step"] for change in json.loads((run / "config.json").read_text())["changes"]] == [6]
    policy = Policy.load(run)
    assert policy.infer(policy.example_observation("ant"), "ant")["actions"].shape == (8, 30)
