import json
import os
import subprocess
import sys

import numpy as np
import pytest

from lbm_jax import LbmError, load_config
from lbm_jax.training.sharding import count_microbatches, group_size, make_mesh
from tests.support import compiling


@pytest.fixture
def steps(toy_mixture, tmp_path, pytestconfig):
    def take(*cases):
        """Each case is a number of devices and some keys."""
        found = []
        for number, (devices, keys) in enumerate(cases):
            out = tmp_path / f"{number}.npz"
            command = [sys.executable, "-m", "tests.training.step_on_devices", toy_mixture, out, json.dumps(keys)]
            environment = os.environ | compiling.QUICKLY | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
            subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, check=True)
            found.append(np.load(out))
            assert found[-1]["devices"] == devices
        return found

    return take


def assert_same_step(one, other):
    # Adam's first update is the gradient's sign, which rounding decides where the gradient is nearly zero.
    clear = np.abs(one["gradient"]) > 1e-7
    assert clear.mean() > 0.5
    assert np.abs(one["update"][clear]).min() > 1e-3
    np.testing.assert_allclose([other["loss"], other["held_out"]], [one["loss"], one["held_out"]], rtol=1e-5)
    np.testing.assert_allclose(other["gradient"], one["gradient"], atol=1e-4 * np.abs(one["gradient"]).max())
    np.testing.assert_allclose(other["update"][clear], one["update"][clear], atol=2e-5)


@pytest.mark.slow
def test_fsdp_takes_the_same_step_and_never_holds_more_than_a_layer(steps):
    one, two, eight = steps((1, {}), (4, {"fsdp": 2, "microbatch": 1}), (8, {"fsdp": 8}))
    assert (one["passes"], two["passes"]) == (1, 2)
    assert_same_step(one, two)
    assert_same_step(one, eight)
    assert 0 < eight["scattered"] < eight["gathered"] <= one["one_matrix"]
    assert eight["all_reduced"] < one["one_matrix"]
    assert eight["scratch_bytes"] < 4 * one["weights"]  # Less than all the gradients alone.
    for key in ("state_bytes", "scratch_bytes"):
        assert eight[key] < two[key] < one[key]
    assert eight["state_bytes"] < one["state_bytes"] / 5


@pytest.mark.slow
def test_so_does_lora_on_layers_that_are_not_scanned(steps):
    keys = {"lora": True, "model.scan": False, "model.depth": 2, "model.width": 128}
    one, four = steps((1, keys), (4, keys | {"fsdp": 4}))
    assert_same_step(one, four)
    assert 0 < four["gathered"] <= one["one_matrix"]


@pytest.mark.slow
def test_muon_takes_the_same_step_under_fsdp(steps):
    keys = {"optimizer.muon": True, "model.depth": 2, "model.width": 128}
    one, four = steps((1, keys), (4, keys | {"fsdp": 4}))
    clear = np.abs(one["gradient"]) > 1e-7
    assert np.linalg.norm((four["update"] - one["update"])[clear]) < 0.03 * np.linalg.norm(one["update"][clear])
    assert four["state_bytes"] < one["state_bytes"] / 2


@pytest.mark.parametrize(
    ("platform", "devices", "group"), [("cpu", 8, 1), ("gpu", 8, 8), ("gpu", 6, 2), ("tpu", 1024, 256)]
)
def test_accelerators_share_the_state_by_default(platform, devices, group):
    assert group_size(load_config("tiny").fsdp, devices, platform) == group


def test_a_mesh_that_does_not_fit_is_refused():
    with pytest.raises(LbmError, match=r"--config\.fsdp"):
        make_mesh(977, 977)


@pytest.mark.parametrize(
    ("size", "microbatch", "passes"), [(2560, 32, 80), (8, 32, 1), (40, 0, 1), (70, 32, 5), (7, 2, 7)]
)
def test_a_batch_is_split_into_the_fewest_equal_passes(size, microbatch, passes):
    assert count_microbatches(1, size, microbatch) == passes
