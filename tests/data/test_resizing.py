import json

import numpy as np
import pytest

from lbm_jax import LbmError, open_dataset
from lbm_jax.cli.main import main
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.provenance import read_recording
from tests.support import toys


def resize(origin, out, *flags):
    return main(["data", "resize", str(origin), "--out", str(out), "--size=6", *flags])


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_only_the_images_change(tmp_path, capsys, kind):
    episodes = toys.random_episodes(toys.ARM)
    for episode in episodes:
        episode["front"][:] = episode["front"][:, :1, :1]
    origin = toys.write_dataset(tmp_path / "origin", episodes)
    if kind == "array_record":
        toys.to_array_record(origin)
    assert resize(origin, tmp_path / "small", "--json") == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 5
    assert read_dataset(tmp_path / "small").split("train").step_features["front"].shape == (6, 10, 3)
    for number, (found, written) in enumerate(zip(open_dataset(tmp_path / "small"), episodes, strict=True)):
        np.testing.assert_allclose(found["front"].astype(int), written.pop("front")[:, :6, :10], atol=4)
        np.testing.assert_equal(
            {key: list(found[key]) for key in written}, {key: list(written[key]) for key in written}
        )
        assert found.metadata == {"number": number}


def test_a_copy_follows_its_download_and_keeps_what_is_done(tmp_path, capsys):
    origin, out = toys.write_dataset(tmp_path / "origin", toys.random_episodes(toys.ARM)), tmp_path / "small"
    late = (origin / "toy-train.tfrecord-00001").rename(tmp_path / "late")
    assert (resize(origin, out), resize(origin, out, "--partial")) == (2, 0)
    done = (out / "toy-train.tfrecord-00000").stat().st_ino
    late.rename(origin / "toy-train.tfrecord-00001")
    assert resize(origin, out) == 0
    assert (len(list(open_dataset(out))), (out / "toy-train.tfrecord-00000").stat().st_ino) == (5, done)
    assert (resize(origin, out, "--quality=50"), resize(origin, origin)) == (2, 2)
    assert "already holds other files" in capsys.readouterr().err


def test_a_copy_of_a_recording_is_still_one_and_cannot_grow(sim_root, tmp_path, capsys):
    assert resize(sim_root / "sim_ramen", tmp_path) == 0
    assert read_recording(tmp_path).embodiment == "ramen"
    assert main(["record", "--embodiment=ramen", "--task=pick_place", "--episodes=4", f"--out={tmp_path}"]) == 2
    assert "is a resized copy" in capsys.readouterr().err


def test_a_copy_does_not_mix_two_versions_of_its_origin(tmp_path, capsys):
    origin, out = toys.write_dataset(tmp_path / "origin", toys.random_episodes(toys.ARM)), tmp_path / "small"
    assert resize(origin, out) == 0
    (origin / "toy-train.tfrecord-00001").replace(origin / "toy-train.tfrecord-00000")
    assert resize(origin, out, "--partial") == 2
    assert "may be out of date" in capsys.readouterr().err


def test_a_copy_that_stopped_while_it_caught_up_is_refused(tmp_path):
    origin = toys.write_dataset(tmp_path / "origin", toys.random_episodes(toys.ARM))
    assert resize(origin, tmp_path / "small") == 0
    shard = origin / "toy-train.tfrecord-00001"
    shard.write_bytes(shard.read_bytes()[:-9])
    assert resize(origin, tmp_path / "small") == 2
    with pytest.raises(LbmError, match="repeating its `lbm data resize`"):
        open_dataset(tmp_path / "small")
