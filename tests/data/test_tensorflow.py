import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from lbm_jax import open_dataset
from lbm_jax.data.metadata import find_version_folder

pytestmark = pytest.mark.slow


def compare(dataset, out, mean_pixel_error):
    if not (python := os.environ.get("LBM_TEST_TENSORFLOW")):
        pytest.skip("needs a Python with TensorFlow in LBM_TEST_TENSORFLOW, which `make test-slow` sets up")
    command = [python, Path(__file__).with_name("read_with_tensorflow.py"), find_version_folder(dataset), out]
    subprocess.run(command, check=True, env=os.environ | {"NO_GCE_CHECK": "true"})
    theirs = np.load(out)
    ours = {f"{number}:{key}": episode[key] for number, episode in enumerate(open_dataset(dataset)) for key in episode}
    assert ours
    assert ours.keys() == set(theirs)
    for key, column in ours.items():
        assert column.shape == theirs[key].shape
        if column.ndim == 4:
            assert np.abs(column.astype(int) - theirs[key]).mean() <= mean_pixel_error, key
        else:
            assert column.dtype in (object, theirs[key].dtype)
            np.testing.assert_array_equal(column, theirs[key], key)


@pytest.mark.parametrize("embodiment", ["atlas", "ramen"])
def test_stock_tfds_opens_a_recording(sim_root, tmp_path, embodiment):
    compare(sim_root / f"sim_{embodiment}", tmp_path / "read.npz", 0)


def test_stock_tfds_agrees_on_bridge(rlds_root, tmp_path):
    """TensorFlow decodes JPEG with a faster, less exact transform."""
    compare(rlds_root / "bridge_dataset", tmp_path / "read.npz", 1.5)
