import os
import subprocess
import sys

import numpy as np
import pytest

from lbm_jax import LbmError
from lbm_jax.training.sharding import count_microbatches, make_mesh
from tests.support import compiling


@pytest.mark.slow
def test_one_and_four_accumulating_devices_take_the_same_step(toy_mixture, tmp_path, pytestconfig):
    def start(devices, fsdp, microbatch):
        out = tmp_path / f"{devices}_{fsdp}.npz"
        command = [sys.executable, "-m", "tests.training.step_on_devices", toy_mixture, str(fsdp), str(microbatch), out]
        environment = os.environ | compiling.QUICKLY | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        return subprocess.Popen(command, env=environment, cwd=pytestconfig.rootpath), out

    jobs = [start(1, 1, 0), start(4, 2, 1)]
    assert [process.wait() for process, _ in jobs] == [0, 0]
    one, four = (np.load(out) for _, out in jobs)
    assert (one["devices"], four["devices"]) == (1, 4)
    assert (one["passes"], four["passes"]) == (1, 2)
    assert four["split"] > 0
    # Adam's first update is the gradient's sign, which rounding decides where the gradient is nearly zero.
    clear = np.abs(one["gradient"]) > 1e-7
    assert clear.mean() > 0.5
    assert np.abs(one["update"][clear]).min() > 1e-3
    np.testing.assert_allclose(four["loss"], one["loss"], rtol=1e-5)
    np.testing.assert_allclose(four["gradient"], one["gradient"], atol=1e-4 * np.abs(one["gradient"]).max())
    np.testing.assert_allclose(four["update"][clear], one["update"][clear], atol=2e-5)


def test_a_mesh_that_does_not_fit_is_refused():
    with pytest.raises(LbmError, match=r"--config\.fsdp"):
        make_mesh(977, 977)


@pytest.mark.parametrize(
    ("size", "microbatch", "passes"), [(2560, 32, 80), (8, 32, 1), (40, 0, 1), (70, 32, 5), (7, 2, 7)]
)
def test_a_batch_is_split_into_the_fewest_equal_passes(size, microbatch, passes):
    assert count_microbatches(1, size, microbatch) == passes
