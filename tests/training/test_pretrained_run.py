"""A whole run of lbm_450m's design at a toy's size, from a CLIP checkpoint."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from lbm_jax import LbmError, Policy
from lbm_jax.model.encoders import hub
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.training.config import load_config
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import continued, read_record
from lbm_jax.training.train import train
from tests.support import random_towers, toys

pytestmark = pytest.mark.integration

STEPS, RATE = 8, 1e-3


@pytest.fixture(scope="module")
def overrides(toy_mixture, tmp_path_factory):
    image, text = (str(random_towers.write(tmp_path_factory.mktemp("tour é"), "clip")) for _ in range(2))
    run = {"mixture": str(toy_mixture), "steps": STEPS, "save_every": 4, "log_every": 2, "microbatch": 4}
    run |= {"model.image.encoder": image, "model.text.encoder": text, "optimizer.learning_rate": RATE}
    run |= {"model.history": 1, "augment.shift": 0.07, "model.image.skip": 1}
    return toys.SMALL_MODEL | run | {"model.image.tokens": 2, "model.dtype": "float32"}


@pytest.fixture(scope="module")
def run(overrides, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(load_config("lbm_450m", overrides), folder, profile=True)
    return folder


@pytest.fixture(scope="module")
def policy(run):
    return Policy.load(run)


def test_the_image_encoder_starts_from_its_checkpoint_and_learns_slowly(run, overrides):
    bundle = load_bundle(run)
    vit = bundle.manifest.image_encoder.spec
    assert (list(vit.mean), bundle.codec.settings.image_filter) == (
        random_towers.NORMALISATION["clip"]["image_mean"],
        "bicubic",
    )
    start = vit.load_weights(hub.locate(overrides["model.image.encoder"], role="image"), 16)
    moved = [np.abs(bundle.weights[f"vit/{path}"] - weight).max() for path, weight in start.items()]
    # Adam moves a weight by about the learning rate a step.
    assert 0 < min(moved) <= max(moved) < 0.12 * RATE * STEPS
    assert np.abs(bundle.weights["action_out/shared"]).max() > 0.5 * RATE * STEPS


def test_the_log_has_the_rates_and_the_run_a_trace(run):
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert all(0 < last[name] < 1 for name in ("flop_utilisation", "data_wait", "real_images"))
    assert b"_step" in next(run.glob("tensorboard/plugins/profile/*/*.xplane.pb")).read_bytes()


def test_it_resumes_and_infers_without_the_image_encoders_files(run, overrides, tmp_path):
    copied, folder = shutil.copytree(run, tmp_path / "run"), overrides["model.image.encoder"]
    shutil.rmtree(copied / "checkpoints" / str(STEPS))
    os.rename(folder, tmp_path / "away")
    try:
        train(load_config("lbm_450m", overrides | {"model.euler_steps": 3}), copied)
    finally:
        os.rename(tmp_path / "away", folder)
    np.testing.assert_equal(load_bundle(copied).weights, load_bundle(run).weights)


def test_history_is_optional_and_checked(policy):
    observation = policy.example_observation("rover")
    assert (policy.history_steps("rover"), policy.history_steps("arm"), len(observation["history"])) == ([3], [1], 1)
    moved = observation["history"][0] | {"state": observation["state"] | {"joints": np.ones(3)}}
    histories = None, [], observation["history"], [moved], [moved, "more than it takes"]
    absent, empty, still, moving, longer = (
        policy.infer(observation | {"history": each}, "rover")["actions"] for each in histories
    )
    np.testing.assert_equal((absent, moving), (empty, longer))
    assert (absent != still).any()
    assert (still != moving).any()
    batch = policy.infer_batch([observation | {"history": each} for each in ([], [moved])], "rover")["actions"]
    assert abs(batch - [absent, moving]).max() < abs(absent - moving).max() / 4
    for history, message in ((moved, "must be a list"), ([{"images": {}}], r"\['history'\]\[0\]\['state'\]\['hand'\]")):
        with pytest.raises(LbmError, match=message):
            policy.infer(observation | {"history": history}, "rover")


def test_the_euler_steps_can_be_chosen_at_loading(run, policy):
    observation = policy.example_observation("rover")
    assert (
        Policy.load(run, euler_steps=1).infer(observation, "rover")["actions"]
        != policy.infer(observation, "rover")["actions"]
    ).any()
    with pytest.raises(LbmError, match="from 1 to 1000"):
        Policy.load(run, euler_steps=0)


def test_a_second_process_finds_the_compiled_code(tmp_path):
    program = "from lbm_jax.runtime.compilation_cache import *; keep_compiled_code(); jax.jit(jax.numpy.tanh)(1.0)"
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {
        "LBM_CACHE": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_LOG_COMPILES": "1",
    }
    logs = [
        subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True).stderr
        for _ in range(2)
    ]
    assert [b"compilation cache hit" in log for log in logs] == [False, True]
    assert list(tmp_path.glob("compiled/*/jit_tanh*"))


def test_turning_the_cache_on_is_a_change_to_a_run_that_augments(run):
    before = read_record(RunFolder(run))
    cached = before.model_copy(update={"feature_cache_gb": 1.0})
    with pytest.raises(LbmError, match="feature_cache_gb"):
        continued(RunFolder(run), before, cached, STEPS, False)
    larger = cached.model_copy(update={"feature_cache_gb": 2.0})
    assert continued(RunFolder(run), cached, larger, STEPS, False).feature_cache_gb == 2
