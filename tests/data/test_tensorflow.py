import itertools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from lbm_jax import open_dataset
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.datasets.index import Index
from lbm_jax.tools.resize import resize_dataset

pytestmark = pytest.mark.slow

# Mean levels in an image. TFDS has TensorFlow decode JPEG with its fast transform, up to 2.2 off its exact one
# on Bridge. Our pixels are those of the exact one.
JPEG_ERROR = 2.5


def stock_tfds(*arguments):
    if not (python := os.environ.get("LBM_TEST_TENSORFLOW")):
        pytest.skip("needs a Python with TensorFlow in LBM_TEST_TENSORFLOW, which `make test-slow` sets up")
    command = [python, Path(__file__).with_name("stock_tfds.py"), *arguments]
    subprocess.run(command, check=True, env=os.environ | {"NO_GCE_CHECK": "true"})


def compare(dataset, reference, pixel_error):
    ours, theirs = {}, np.load(reference)
    for number, episode in enumerate(open_dataset(dataset)):
        ours |= {f"{number}:{step}:{key}": value for key in episode for step, value in enumerate(episode[key])}
        ours |= {f"{number}::{key}": value for key, value in episode.metadata.items()}
    assert ours
    assert ours.keys() == set(theirs)
    for key in ours:
        found, expected, where = np.asarray(ours[key]), theirs[key], f"{dataset.name} {key}"
        assert found.shape == expected.shape, where
        assert found.dtype == expected.dtype or expected.dtype.kind == "U", where
        if found.ndim == 3 and found.dtype == np.uint8:
            assert np.abs(found.astype(int) - expected).mean() <= pixel_error, where
        else:
            np.testing.assert_array_equal(found, expected, where)


@pytest.mark.parametrize("embodiment", ["atlas", "ramen"])
def test_stock_tfds_opens_a_recording(sim_root, tmp_path, embodiment):
    stock_tfds("read", sim_root / f"sim_{embodiment}", tmp_path / "read.npz")
    compare(sim_root / f"sim_{embodiment}", tmp_path / "read.npz", 0)


def test_stock_tfds_agrees_on_bridge(rlds_root, tmp_path):
    stock_tfds("read", read_dataset(rlds_root / "bridge_dataset").folder, tmp_path / "read.npz")
    compare(rlds_root / "bridge_dataset", tmp_path / "read.npz", JPEG_ERROR)


def test_stock_tfds_opens_a_resized_copy(rlds_root, tmp_path):
    resize_dataset(rlds_root / "bridge_dataset", tmp_path / "small", 48, 90)
    stock_tfds("read", tmp_path / "small", tmp_path / "read.npz")
    compare(tmp_path / "small", tmp_path / "read.npz", JPEG_ERROR)


def test_what_stock_tfds_writes_in_every_oxe_schema_is_read_and_indexed(rlds_root, tmp_path):
    stock_tfds("write", rlds_root.parent / "oxe_schemas", tmp_path)
    references = sorted(tmp_path.glob("*.npz"))
    assert len(references) == 61
    for reference, kind in itertools.product(references, ("tfrecord", "array_record")):
        dataset = tmp_path / kind / reference.stem
        compare(dataset, reference, JPEG_ERROR)
        index, last = Index(read_dataset(dataset).split("train")), open_dataset(dataset)[-1]
        assert {shard.format for shard in index.split.shards} == {kind}
        for key, feature in index.split.step_features.items():
            if feature.kind == "image" and feature.is_indexed:
                (image,) = index.images(key, index.episode_starts[-1:] - 1)
                assert (np.asarray(read_samples([{key: image}])[0][key]) == last[key][-1]).all(), (dataset, key)
            elif feature.kind == "tensor" and feature.is_indexed:
                assert (index.column(key)[-1] == last[key][-1].ravel()).all(), (dataset, key)
