"""The VLA at a toy size, through pretraining, resuming, FSDP, fine-tuning, sweeps, export and serving."""

import json
import shutil

import jax
import numpy as np
import pytest

import lbm_jax
from lbm_jax import LbmError, OnnxPolicy, Policy, load_config
from lbm_jax.cli.main import main
from lbm_jax.client import wire
from lbm_jax.data.sources.source import open_source
from lbm_jax.io import cache
from lbm_jax.model.config import AugmentConfig
from lbm_jax.model.objectives import make_objective
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.practice.features import FrameEncoder
from lbm_jax.serving.service import Service
from lbm_jax.training.feature_cache import FeatureCache
from lbm_jax.training.train import TrainerCache, train
from tests.support import jobs, smolvla, toys

pytestmark = pytest.mark.integration

WIDE = {
    "name": "wide",
    "rate_hz": 4,
    "cameras": ["eye"],
    "state": [{"name": "arms", "kind": "joints", "size": 40}],
    "action": [{"name": "arms", "kind": "joints", "size": 40, "relative_to": "arms"}],
}
QUICK = {"steps": 4, "save_every": 2, "log_every": 1, "batch_size": 8, "held_out_batches": 0}


@pytest.fixture(scope="module")
def keys(smolvla_folder, toy_mixture):
    vlm = smolvla_folder / "vlm"
    # At this width FSDP splits the expert's matrices.
    model = {"width": 48, "depth": 4, "horizon": 8, "dtype": "float32", "euler_steps": 2, "image.size": smolvla.SIZE}
    model |= {"image.encoder": vlm, "text.encoder": vlm}
    own = {"mixture": toy_mixture, "optimizer.learning_rate": 1e-2, "flow.draws": 2}
    return {key: str(each) for key, each in (QUICK | own | {f"model.{k}": each for k, each in model.items()}).items()}


@pytest.fixture(scope="module")
def trainers():
    return TrainerCache()


@pytest.fixture(scope="module")
def run(keys, trainers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vla")
    train(load_config("smolvla", keys), folder, trainers=trainers)
    return folder


def seen_by(policy, name):
    observation = policy.example_observation(name)
    for number, image in enumerate(observation["images"].values()):
        image[:] = np.random.default_rng(number).integers(256, size=image.shape)
    return observation | {"prompt": "stack one cup on the next, " * 3}  # Its start is cut.


def changed(before, after):
    return {path for path in after if after[path].tobytes() != before[path].tobytes()}


def test_pretraining_changes_all_but_the_vlm(run, keys):
    start = jax.device_get(lbm_jax.open_batches(load_config("smolvla", keys)).initial_weights())
    bundle = load_bundle(run)
    assert changed(start, bundle.weights) == {path for path in start if not path.startswith("vlm/")}
    assert bundle.manifest.embodiments == ["arm", "rover"]


def test_practice_gets_other_features_for_each_frame(run, toy_mixture, tmp_path):
    source = open_source(toy_mixture.with_name("rover.yaml"))
    features = FrameEncoder(load_bundle(run), tmp_path).features(source, np.arange(35))
    assert np.isfinite(features).all()
    assert len(np.unique(features, axis=0)) == 35


def test_a_resume_is_exact(run, keys, trainers, tmp_path):
    for until in (2, None):
        train(load_config("smolvla", keys), tmp_path, until=until, trainers=trainers)
    assert {"step": 2, "resumed_from": 2} in jobs.lines(tmp_path)
    assert jobs.losses(tmp_path) == jobs.losses(run)
    assert not changed(load_bundle(run).weights, load_bundle(tmp_path).weights)


def test_padding_and_absent_cameras_change_no_loss(run, keys):
    config = load_config("smolvla", keys | {"flow.prefix_probability": 0.5})
    batches = lbm_jax.open_batches(config)
    network = batches.skeleton.bind(jax.device_put(load_bundle(run).weights))
    loss = jax.jit(lambda *inputs: make_objective(config.model, config.flow).compute_loss(network, *inputs))
    batch = batches[0]
    body, images = batch.observation
    text = batches.text(batch)
    assert not any(each.all() for each in (body.chunk_mask, body.state_mask, text.mask, images.place >= 0))
    usual = loss(batch, text, jax.random.key(0))

    place = np.where(images.place[..., -1:] < 0, images.place[..., ::-1], images.place)  # The absent one goes first.
    body = body._replace(state=np.where(body.state_mask[:, None], body.state, np.nan))
    spoiled = batch._replace(
        observation=batch.observation._replace(body=body, images=images._replace(place=place)),
        actions=np.where(body.chunk_mask, batch.actions, np.nan),
    )
    text = text._replace(tokens=np.where(text.mask[..., None], text.tokens, np.nan))
    np.testing.assert_allclose(loss(spoiled, text, jax.random.key(0)), usual, rtol=1e-5, equal_nan=False)


def test_fsdp_has_the_same_losses(run, keys, tmp_path):
    with jobs.started(tmp_path, keys | {"fsdp": 2, "microbatch": 2}, devices=2, config="smolvla") as job:
        job.ends_with(0)
    assert json.loads((tmp_path / "config.json").read_text())["starts"][0]["devices"].startswith("2 x")
    assert jobs.losses(tmp_path) == pytest.approx(jobs.losses(run), rel=1e-3)


def test_cached_features_give_the_same_losses(run, keys, trainers, tmp_path):
    config = load_config("smolvla", keys | {"feature_cache_gb": 1})
    train(config, tmp_path / "first", trainers=trainers)
    assert jobs.losses(tmp_path / "first") == pytest.approx(jobs.losses(run), rel=1e-4)

    damaged, *others = sorted((cache.root() / "features").glob("*/*/*.bin"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    stamps = [path.stat().st_mtime_ns for path in others]
    train(config, tmp_path / "second", trainers=trainers)
    assert jobs.losses(tmp_path / "second") == jobs.losses(tmp_path / "first")
    assert stamps == [path.stat().st_mtime_ns for path in others] != []


def test_the_feature_cache_keeps_to_its_limit_and_to_its_weights(run, keys, tmp_path, monkeypatch):
    batches = lbm_jax.open_batches(load_config("smolvla", keys))
    batch = batches[0]
    monkeypatch.setenv("LBM_CACHE", str(tmp_path))
    weights = {path: each for path, each in load_bundle(run).weights.items() if path.startswith("vlm/")}
    usual = FeatureCache(batches.skeleton, weights, 5000, AugmentConfig(shift=0))(batch).observation.images.pixels
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.bin")) <= 5000 < usual.nbytes
    weights["vlm/connector/kernel"] = 2 * weights["vlm/connector/kernel"]
    doubled = FeatureCache(batches.skeleton, weights, 5000, AugmentConfig(shift=0))(batch).observation.images.pixels
    np.testing.assert_allclose(doubled, 2 * usual, atol=1e-5)


def test_cached_features_are_of_a_view_that_belongs_to_the_frame(run, keys, tmp_path, monkeypatch):
    batches = lbm_jax.open_batches(load_config("smolvla", keys))
    batch = batches[0]
    weights = {path: each for path, each in load_bundle(run).weights.items() if path.startswith("vlm/")}

    def features(batch, shift, folder):
        monkeypatch.setenv("LBM_CACHE", str(tmp_path / folder))
        cached = FeatureCache(batches.skeleton, weights, 1e9, AugmentConfig(shift=shift))
        return cached(batch).observation.images.pixels

    shifted = features(batch, 0.2, "first")
    assert not np.allclose(shifted, features(batch, 0, "first"))
    assert not np.allclose(shifted, features(batch._replace(frame=batch.frame + 1), 0.2, "first"))
    np.testing.assert_array_equal(shifted, features(batch._replace(draw=batch.draw + 1), 0.2, "second"))


def test_lora_from_lerobots_checkpoint_fits_a_robot_that_is_wider_than_its_padding(smolvla_folder, tmp_path):
    robot = toys.write_robot_file(tmp_path, WIDE)
    flags = [f"--from={smolvla_folder / 'checkpoint'}", f"--workdir={tmp_path / 'run'}", "--mode=lora", "--lora-rank=2"]
    assert main(["finetune", str(robot), *flags, *toys.flags(QUICK | {"model.dtype": "float32"})]) == 0
    before = load_bundle(tmp_path / "run/starting_policy").weights
    after = load_bundle(tmp_path / "run").weights
    for head in ("state_in", "action_in", "action_out"):
        assert len(after[f"{head}/shared"]) == 40
        np.testing.assert_array_equal(after[f"{head}/shared"][: smolvla.COLUMNS], before[f"{head}/shared"])
        assert after[f"{head}/residual"][-1].all()
    layers = {path for path in changed(before, after) if "residual" not in path and "shared" not in path}
    assert layers == {path for path in before if path.endswith("/kernel") and not path.startswith("vlm/")}
    assert np.linalg.matrix_rank(after["step_out/kernel"] - before["step_out/kernel"], tol=1e-6) == 2


def test_a_new_robot_leaves_the_others_as_they_were(run, tmp_path):
    robot = toys.write_robot_file(tmp_path, WIDE)
    flags = [f"--from={run}", f"--workdir={tmp_path / 'run'}", *toys.flags(QUICK | {"steps": 0})]
    assert main(["finetune", str(robot), *flags]) == 0
    before, after = Policy.load(run), Policy.load(tmp_path / "run")
    seen = seen_by(before, "rover")
    np.testing.assert_allclose(after.infer(seen, "rover")["actions"], before.infer(seen, "rover")["actions"], atol=1e-5)


def test_both_exports_and_the_server_give_the_runs_chunk(run, tmp_path):
    policy = Policy.load(run)
    seen = seen_by(policy, "rover")
    usual = policy.infer(seen, "rover", seed=3)["actions"]
    assert main(["export", str(run), f"--out={tmp_path / 'jax'}"]) == 0
    assert main(["export", str(run), f"--out={tmp_path / 'onnx'}", "--format=onnx"]) == 0
    onnx = OnnxPolicy.load(tmp_path / "onnx")
    np.testing.assert_allclose(onnx.infer(seen, "rover", seed=3)["actions"], usual, atol=1e-3)
    exported = Policy.load(shutil.move(tmp_path / "jax", tmp_path / "moved"))
    assert exported.manifest.text_encoder.name == "./vlm"
    answer = Service(exported, "rover").answer(wire.pack(seen | {"seed": 3, "raw": True}))
    np.testing.assert_array_equal(wire.unpack(answer)["actions"], usual)


def test_a_sweep_scores_its_trials(keys, trainers, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("lbm_jax.sweep.trial.TrainerCache", lambda widest: trainers)  # It spares a compilation.
    sweep = {
        "base": "smolvla",
        "config": keys,
        "strategy": "list",
        "trials": [{"config": {"optimizer.learning_rate": 1e-3}}],
        "objective": {"sources": "arm", "samples": 4},
        "confirmation": {"seeds": 0},
    }
    file = toys.write_yaml(tmp_path / "sweep.yaml", sweep)
    assert main(["sweep", str(file), f"--workdir={tmp_path / 'sweep'}", "--json"]) == 0
    scores = {row["trial"]: row["score"] for row in json.loads(capsys.readouterr().out)["ranking"]}
    assert len(set(scores.values())) == len(scores) == 2
    assert np.isfinite(list(scores.values())).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.history": 1}, r"model\.history: .* no earlier observations"),
        ({"model.depth": 3}, r"model\.depth: .* even"),
        ({"model.depth": 6}, r"model\.depth \(6\) exceeds the VLM's 5"),
        ({"model.image.encoder": ""}, r"model\.image\.encoder: .* needs a SmolVLM2"),
        ({"model.network": ""}, r"model\.image\.encoder: only the VLA"),
        ({"feature_cache_gb": 1, "optimizer.freeze_encoder": False}, r"feature_cache_gb: .*freeze_encoder"),
    ],
)
def test_keys_that_do_not_fit_the_vla_are_refused(keys, changes, message):
    with pytest.raises(LbmError, match=message):
        lbm_jax.open_batches(load_config("smolvla", keys | changes)).initial_weights()
