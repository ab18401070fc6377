import json
import shutil

import numpy as np
import pytest

from lbm_jax import Policy
from lbm_jax.cli.main import main
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.training.checkpoints import Checkpoints
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import read_record
from tests.support import jobs, toys

pytestmark = pytest.mark.integration

OCTOPUS = {
    "name": "octopus",
    "rate_hz": 4,
    "cameras": ["left_eye", "front", "right_eye"],
    "state": [*toys.ARM["state"], {"name": "arms", "kind": "joints", "size": 94, "units": "rad"}],
    "action": [toys.ARM["action"][0], {"name": "arms", "kind": "joints", "size": 94, "relative_to": "arms"}],
}
QUICK = {"steps": 4, "save_every": 2, "log_every": 1, "batch_size": 8, "held_out_batches": 0}


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return toys.write_robot_file(tmp_path_factory.mktemp("pieuvre à 8 bras"), OCTOPUS)


def finetune(robot, base, run, *flags, **config):
    return main(["finetune", str(robot), f"--from={base}", f"--workdir={run}", *flags, *toys.flags(QUICK | config)])


def actions(run, names=("arm", "rover")):
    policy, rng, found = Policy.load(run), np.random.default_rng(0), {}
    for name in names:
        observation = policy.example_observation(name)
        for image in observation["images"].values():
            image[:] = rng.integers(256, size=image.shape)
        found[name] = policy.infer(observation, name, seed=3)["actions"]
    return found


@pytest.fixture(scope="module")
def old_actions(toy_run):
    return actions(toy_run)


@pytest.fixture(scope="module")
def untrained(robot, toy_run, tmp_path_factory):
    run = tmp_path_factory.mktemp("untrained")
    assert finetune(robot, toy_run, run, steps=0) == 0
    return run


def changed(run, since):
    before, after = load_bundle(since).weights, load_bundle(run).weights
    return {path for path in after if after[path].tobytes() != before[path].tobytes()}


def stored_shapes(run):
    """Of every array in the last checkpoint: the weights, their average, and the optimizer's."""
    with Checkpoints(RunFolder(run), read_record(RunFolder(run))).reading(4) as stored:
        return stored.weight_shapes()


def test_adding_a_wide_robot_with_new_cameras_changes_no_other(untrained, old_actions):
    for name, found in actions(untrained).items():
        np.testing.assert_allclose(found, old_actions[name], atol=1e-6, rtol=0)
    policy = Policy.load(untrained)
    assert policy.embodiments == ["arm", "rover", "octopus"]
    assert all(policy.describe(name)["action"][0]["default_limits"] for name in policy.embodiments)
    assert policy.infer(policy.example_observation())["actions"].shape == (6, 100)


def test_no_width_is_narrower_than_the_action(robot, toy_run, untrained, toy_overrides, tmp_path):
    assert load_bundle(toy_run).manifest.model.step_width < 100
    assert load_bundle(untrained).manifest.model.step_width == 104
    keys = toys.flags(toy_overrides | {"mixture": robot, "steps": 0})
    assert main(["train", "tiny", f"--workdir={tmp_path}", *keys]) == 0
    model = load_bundle(tmp_path).manifest.model
    assert min(model.width, model.step_width) >= 100


def test_the_image_size_and_the_history_may_change(toy_run, tmp_path):
    robot = toys.write_robot_file(tmp_path, toys.ARM)
    before = load_bundle(toy_run).manifest.model
    changes = {"model.image.size": 2 * before.image.size, "model.history": before.history + 1}
    assert finetune(robot, toy_run, tmp_path / "run", "--mode=head", **changes) == 0
    policy = Policy.load(tmp_path / "run")
    assert policy.embodiments == ["arm"]
    assert policy.describe()["image_size"] == 2 * before.image.size
    assert len(policy.history_steps()) == before.history + 1
    assert np.isfinite(policy.infer(policy.example_observation())["actions"]).all()
    assert stored_shapes(tmp_path / "run")["ages"] == (1, before.width)


def test_training_the_head_changes_no_other_robot_and_stores_nothing_else(robot, toy_run, untrained, tmp_path):
    assert finetune(robot, toy_run, tmp_path, "--mode=head") == 0
    names = "arm", "rover", "octopus"
    before, after = actions(untrained, names), actions(tmp_path, names)
    assert [np.array_equal(before[name], after[name]) for name in names] == [True, True, False]
    shapes = stored_shapes(tmp_path)
    assert changed(tmp_path, untrained) == set(shapes)
    assert {path.partition("/")[0] for path in shapes} == {"cameras", "state_in", "action_in", "action_out"}
    # Not the hand's slot or the front camera, which the others use too.
    assert [shapes[path][0] for path in ("cameras", "action_out/shared", "action_out/residual")] == [2, 94, 1]


def test_lora_is_merged_leaves_frozen_weights_alone_and_resumes_without_its_base(robot, toy_run, untrained, tmp_path):
    base, run = shutil.copytree(toy_run, tmp_path / "base"), tmp_path / "run"
    flags = "--mode=lora", "--lora-rank=2", "--freeze=stem", "--freeze=dit/*/merge"  # Version 1's name.
    assert finetune(robot, base, run, *flags) == 0
    before, after, moved = load_bundle(untrained).weights, load_bundle(run).weights, changed(run, untrained)
    assert before.keys() == after.keys()
    assert np.linalg.matrix_rank(after["token_out/kernel"] - before["token_out/kernel"], tol=1e-6) == 2
    assert "dit/blocks/mlp_in/kernel" in moved
    for path in (*moved, *stored_shapes(run)):
        assert not path.startswith(("stem/", "dit/blocks/attention_out/"))
        assert not path.endswith("/bias")

    shutil.rmtree(base)
    shutil.rmtree(run / "checkpoints/4")
    assert finetune(robot, base, run, *flags) == 0
    assert {"step": 2, "resumed_from": 2} in jobs.lines(run)
    np.testing.assert_equal(load_bundle(run).weights, after)
    assert finetune(robot, base, run, "--mode=full", "--allow-changes") == 2


def test_one_line_co_trains_and_a_frozen_array_has_no_optimizer_state(toy_run, untrained, tmp_path):
    robot = toys.write_robot_file(tmp_path, OCTOPUS, finetune={"co_train": 0.75, "freeze": "dit"})
    run = tmp_path / "run"
    assert finetune(robot, toy_run, run, held_out_batches=1) == 0
    last = jobs.lines(run)[-1]
    assert [last[f"share/{name}"] for name in ("octopus", "arm", "rover")] == [0.25, 0.25, 0.5]
    assert last["held_out_error/octopus/hand/position_mm"] > 100 < last["hold_still_error/arm/hand/position_mm"]
    before, now = load_bundle(toy_run), load_bundle(run)
    np.testing.assert_equal(now.codec.statistics["rover"].to_arrays(), before.codec.statistics["rover"].to_arrays())
    assert changed(run, untrained) == {path for path in now.weights if not path.startswith("dit/")}
    stored = " ".join(json.loads((run / "checkpoints/4/default/_METADATA").read_text())["tree_metadata"])
    assert "'mu', 'token_out/kernel'" in stored
    assert "dit/" not in stored


def test_scratch_takes_the_architecture_and_no_weight(robot, toy_run, tmp_path):
    assert finetune(robot, toy_run, tmp_path, "--scratch", steps=0, seed=1) == 0
    before, now = load_bundle(toy_run), load_bundle(tmp_path)
    assert (now.manifest.model, now.manifest.layout.names) == (before.manifest.model.spanning(100), ["octopus"])
    assert abs(np.corrcoef(*(each.weights["stem/embed/kernel"].ravel() for each in (before, now)))[0, 1]) < 0.2


def test_a_dry_run_lists_the_weights_and_writes_nothing(robot, toy_run, untrained, tmp_path, capsys):
    reports = {}
    for mode in ("full", "head"):
        assert finetune(robot, toy_run, tmp_path / "run", "--dry-run", "--json", f"--mode={mode}") == 0
        reports[mode] = json.loads(capsys.readouterr().out)
    full, head = reports.values()
    old, new = (sum(each.size for each in load_bundle(run).weights.values()) for run in (toy_run, untrained))
    assert full["totals"] == {"loaded": old, "new": new - old, "frozen": 0, "trained": new}
    assert head["weights"]["cameras"] == {"loaded": 32, "new": 32, "frozen": 32, "trained": 32}
    # Each weight has its EMA, and one moment under Muon or two under Adam.
    assert 12 * new < full["state_bytes"] < 16 * new
    assert head["state_bytes"] < full["state_bytes"]
    assert full["peak_bytes_per_device"] > full["state_bytes"]
    assert [full["reused"][key] for key in ("action.hand", "action.arms")] == [["arm", "rover"], []]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("section", "flags", "message"),
    [
        (
            {"freeze": ["dti"]},
            [],
            "line 29: finetune.freeze: 'dti' matches no weight. This policy's groups are: action_in",
        ),
        ({}, ["--lora-rank=4"], "Add --mode lora."),
        ({}, ["--co-train=1.5"], "--co-train: Input should be less than 1"),
        ({"mode": "lroa"}, [], "Did you mean 'lora'?"),
        ({"config": {"optimizer": {"learning_rat": 1}}}, [], "line 31: finetune.config.optimizer.learning_rat: "),
        ({"config": {"steps": "many"}}, [], "line 30: finetune.config.steps: Input should be a valid integer"),
        ({}, ["--config.model.width=32"], "--config.model.width: the model is that of --from"),
        ({}, ["--freeze=*"], "no weight is left to train"),
        ({"mode": "head"}, ["--co-train=0.5"], "--co-train: in mode 'head'"),
        ({}, ["--scratch", "--mode=lora"], "--mode: --scratch trains all the weights"),
    ],
)
def test_a_wrong_request_is_refused(toy_run, tmp_path, capsys, section, flags, message):
    robot = toys.write_robot_file(tmp_path, toys.ARM, finetune=section)
    assert finetune(robot, toy_run, tmp_path / "run", *flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_another_robot_of_a_known_name_and_the_bases_own_folder_are_refused(robot, toy_run, tmp_path, capsys):
    other = toys.write_robot_file(tmp_path, toys.ARM | {"rate_hz": 5})
    assert finetune(other, toy_run, tmp_path / "run") == 2
    assert "has a different robot named 'arm'" in capsys.readouterr().err
    base = shutil.copytree(toy_run, tmp_path / "base")
    for workdir in (base, base / "policy"):
        assert finetune(robot, base, workdir, "--allow-changes", steps=10) == 2
    assert not changed(base, toy_run)


def test_constant_and_rarely_moving_values_come_back_in_the_robots_units(toy_run, tmp_path):
    """The lamp's state says when the rare moves come. One of them rests in noise, which sets its percentiles."""
    robot = {"name": "press", "rate_hz": 1, "cameras": [], "state": [{"name": "lamp", "kind": "vector", "size": 1}]}
    robot["action"] = [{"name": "all", "kind": "vector", "size": 4}]
    rng, lamp = np.random.default_rng(0), (np.arange(140) < 2)[:, None].astype("f")
    rest, move, noise = np.array([[1234.5, -0.7, 3, 50], [0, 0, 40, -200], [0, 1e-6, 0, 1]])
    episodes = [
        {"observation/state": lamp, "action": (rest + lamp * move + rng.normal(size=(140, 4)) * noise).astype("f")}
        | {"words": ["press"] * 140}
        for _ in range(4)
    ]
    path = toys.write_robot_file(tmp_path, robot, episodes, early_frames={"count": 2, "share": 0.3})
    config = {"steps": 800, "save_every": 800, "log_every": 800, "batch_size": 32, "optimizer.learning_rate": 1e-2}
    assert finetune(path, toy_run, tmp_path / "run", **config) == 0
    policy = Policy.load(tmp_path / "run")
    for lit in (0, 1):
        found = policy.infer({"images": {}, "state": {"lamp": [lit]}, "prompt": "press"})["actions"][0]
        assert (np.abs(found - rest - lit * move) < [0.02, 1e-4, 2, 10]).all(), found
