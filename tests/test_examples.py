"""The public Python API, and each file of examples/ as its docstring runs it."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import lbm_jax
from lbm_jax import LbmError, Policy, nn
from lbm_jax.cli.main import main
from tests.support import toys

EXAMPLES = Path(__file__).parents[1] / "examples"
OBJECTIVE, ENCODER = EXAMPLES / "regression_objective.py", EXAMPLES / "strided_encoder.py"


@pytest.fixture
def run_example(toy_overrides, toy_mixture, tmp_path, monkeypatch):
    def run(name, *arguments, **changes):
        values = lbm_jax.load_config("tiny", toy_overrides | changes).model_dump()
        config = tmp_path / "toy.py"
        config.write_text(f"from ml_collections import ConfigDict\nget_config = lambda: ConfigDict({values!r})")
        monkeypatch.setattr(sys, "argv", [name, *map(str, (config, toy_mixture, *arguments))])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


@pytest.fixture(scope="module")
def own_run(toy_overrides, tmp_path_factory):
    """A run with the examples' objective, encoder and transform."""
    code = {
        "model.objective": f"{OBJECTIVE}:Regression",
        "model.image.encoder": f"{ENCODER}:StridedEncoder",
        "sample_transform": f"{EXAMPLES / 'random_erasing.py'}:RandomErasing",
    }
    config = lbm_jax.load_config("tiny", toy_overrides | code)
    return lbm_jax.train(config, str(tmp_path_factory.mktemp("own"))).parent


def test_a_batch_and_its_predictions_are_plotted(run_example, toy_run, tmp_path):
    found = run_example("look_at_a_batch.py", toy_run, tmp_path / "chunks.png")
    assert found["predicted"].shape[1] == found["example"].actions.shape[1]
    assert np.asarray(Image.open(tmp_path / "chunks.png")).std() > 10


def test_a_loop_of_ones_own_learns_and_saves_a_policy(run_example, tmp_path, capsys):
    run_example("own_training_loop.py", tmp_path / "own", steps=150)
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert np.mean(losses[-30:]) < 0.97 * np.mean(losses[:30])
    policy = Policy.load(tmp_path / "own")
    assert policy.infer(policy.example_observation("arm"), "arm")["actions"].std(axis=0).max() > 0


def test_the_public_batches_and_trainer_repeat_a_runs_losses(toy_overrides, toy_run):
    batches = lbm_jax.open_batches(lbm_jax.load_config("tiny", toy_overrides))
    trainer = nn.Trainer(batches.skeleton, batches.config, batches.mesh)
    state, losses = trainer.initial_state(batches.initial_weights()), []
    for batch in batches:
        state, outcome = trainer.step(state, *trainer.place(batch, batches.text(batch)))
        losses.append(float(outcome.metrics["loss"]))
    logged = [json.loads(line)["loss"] for line in (toy_run / "metrics.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(losses, logged, rtol=1e-5)


def test_a_policy_runs_only_the_code_that_its_caller_passes(own_run, tmp_path, capsys):
    with pytest.raises(LbmError, match=r"Regression of regression_objective.py.*--code"):
        Policy.load(own_run, code=[ENCODER])
    moved = [shutil.copy(each, tmp_path) for each in (OBJECTIVE, ENCODER)]
    assert main(["export", str(own_run), "--out", str(tmp_path / "out"), *(f"--code={each}" for each in moved)]) == 0
    assert str(tmp_path) not in (tmp_path / "out/policy.json").read_text().replace(str(tmp_path.parent / "t5"), "")
    policy = Policy.load(tmp_path / "out", code=moved)
    observation = policy.example_observation("arm")
    first, second = (policy.infer(observation, "arm", seed)["actions"] for seed in (0, 1))
    np.testing.assert_array_equal(first, second)  # A regression has no noise.
    observation["images"]["front"] = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    assert (policy.infer(observation, "arm")["actions"] != first).any()


def test_a_run_resumes_with_its_code_only_if_the_command_names_it_again(own_run, toy_overrides):
    with pytest.raises(LbmError, match="never runs code by itself"):
        lbm_jax.train(lbm_jax.load_config("tiny", toy_overrides), own_run)


def test_a_transform_changes_training_samples_alike_in_any_process(toy_overrides):
    erasing = {"sample_transform": f"{EXAMPLES / 'random_erasing.py'}:RandomErasing"}
    plain, erased = (lbm_jax.open_batches(lbm_jax.load_config("tiny", toy_overrides | each)) for each in ({}, erasing))
    before, after = (each[1].observation.images.pixels for each in (plain, erased))
    assert set(after[after != before].tolist()) == {128}
    np.testing.assert_array_equal(plain[1].actions, erased[1].actions)
    loader = erased._prepared.batches
    jax.tree.map(np.testing.assert_array_equal, loader.held_out(0, 0), plain._prepared.batches.held_out(0, 0))
    (from_worker,) = loader.stream(1, 2, workers=1)
    np.testing.assert_array_equal(from_worker.observation.images.pixels, after)


def test_a_format_of_ones_own_gives_the_batches_of_rlds(toy_overrides, tmp_path):
    (tmp_path / "logs").mkdir()
    for number, episode in enumerate(toys.random_episodes(toys.ARM)):
        np.savez(tmp_path / f"logs/{number}.npz", **episode)
    source = toys.write_source(tmp_path, toys.ARM)
    config = lbm_jax.load_config("tiny", toy_overrides | {"mixture": source})
    expected = lbm_jax.open_batches(config)[2]
    toys.change_source(source, dataset="./logs", format=f"{EXAMPLES / 'npz_format.py'}:NpzFormat")
    (found,) = lbm_jax.open_batches(config)._prepared.batches.stream(2, 3, workers=1)
    jax.tree.map(np.testing.assert_array_equal, found, expected)

    code = (EXAMPLES / "npz_format.py").read_text()
    for factor in (1, 2):  # The index follows the format's code.
        (tmp_path / "own.py").write_text(
            code.replace("dict(arrays)", f"dict(arrays, action={factor} * arrays['action'])")
        )
        found = toys.change_source(source, format="own.py:NpzFormat").index.column("action")[0]
        np.testing.assert_array_equal(found, factor * toys.random_episodes(toys.ARM)[0]["action"][0])


def test_a_network_of_ones_own_and_parameter_rules_apply(toy_overrides, tmp_path):
    (tmp_path / "gain.py").write_text(
        "from flax import nnx\nfrom lbm_jax import nn\n"
        "class Gain(nn.Network):\n"
        "    def __init__(self, *arguments, rngs):\n"
        "        super().__init__(*arguments, rngs=rngs)\n"
        "        self.gain = nnx.Param(1.0 + 0 * rngs.params.normal(()))\n"
        "    def predict(self, *arguments):\n"
        "        return self.gain[...] * super().predict(*arguments)\n"
    )
    rules = [{"pattern": "dit", "learning_rate_factor": 0}, {"pattern": "dit/*/modulate", "learning_rate_factor": 1}]
    changes = {"model.network": f"{tmp_path / 'gain.py'}:Gain", "optimizer.rules": rules}
    batches = lbm_jax.open_batches(lbm_jax.load_config("tiny", toy_overrides | changes))
    trainer, before = (
        nn.Trainer(batches.skeleton, batches.config, batches.mesh),
        jax.device_get(batches.initial_weights()),
    )
    state = trainer.initial_state(before)
    for batch in batches[:3]:
        state, _ = trainer.step(state, *trainer.place(batch, batches.text(batch)))
    moved = {path for path in before if (before[path] != state.weights[path]).any()}
    assert "gain" in moved
    assert {path for path in moved if path.startswith("dit/")} == {
        "dit/blocks/modulate/kernel",
        "dit/blocks/modulate/bias",
    }


def test_a_policys_own_mixture_runs_no_code_that_its_user_has_not_run(toy_run, tmp_path, capsys):
    (tmp_path / "theirs.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\nadd = lambda episode: dict(a=episode['action'])"
    )
    source = toys.write_source(tmp_path, toys.ARM, transform="theirs.py:add")
    manifest = shutil.copytree(toy_run / "policy", tmp_path / "received") / "policy.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"mixture": str(source)}))
    (tmp_path / "mine").mkdir()
    mine = toys.write_source(tmp_path / "mine", toys.ROVER)
    offline = ["eval", str(manifest.parent), "--offline", "--samples=2", "--draws=2", f"--out={tmp_path / 'a.html'}"]
    assert (
        main(offline) == main(["finetune", str(mine), f"--from={manifest.parent}", "--co-train=0.5", "--dry-run"]) == 2
    )
    assert capsys.readouterr().err.count("If you trust it") == 2
    assert not (tmp_path / "ran").exists()
    assert main([*offline, f"--source={source}"]) == main(offline) == 0
