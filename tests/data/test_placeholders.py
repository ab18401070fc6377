import numpy as np
import pytest

from lbm_jax import LbmError, Policy
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.robot.codec import CodecSettings
from lbm_jax.training.config import load_config
from lbm_jax.training.train import train
from tests.support import toys


def rover_episodes():
    """The rear camera is absent from episode 1, and from frames 24 to 26. In episode 4 it shows a dark room."""
    episodes = toys.random_episodes(toys.ROVER)
    episodes[1]["rear"][:] = 0
    episodes[3]["rear"][2:5] = 0
    episodes[4]["rear"][:] = episodes[4]["rear"][0] % 8
    return episodes


def test_a_batch_has_no_placeholder_now_or_in_its_history(tmp_path):
    path = toys.write_source(tmp_path, toys.ROVER, rover_episodes())
    mixture = open_mixture(str(toys.write_yaml(tmp_path / "mixture.yaml", {"sources": [{"source": path.name}]})))
    codec = fit_codec(mixture, CodecSettings(horizon=4, image_size=8, history=1))
    batch = Batches(mixture, codec, size=200, seed=0).training(0)
    images = batch.observation.images
    is_absent = np.isin(batch.frame, [*range(7, 19), 24, 25, 26])
    np.testing.assert_array_equal((images.place[:, 0] >= 0).sum(axis=1), 2 - is_absent)
    assert images.pixels[0, images.place[images.place >= 0]].any(axis=(1, 2, 3)).all()


def test_a_camera_that_was_never_there_is_not_asked_for(tmp_path):
    episodes = toys.random_episodes(toys.ROVER)
    for episode in episodes:
        episode["rear"][:] = 1
    episodes[1]["front"][:] = 0
    assert toys.open_source(tmp_path, toys.ROVER, episodes).camera_sets() == (("front",),)


def test_a_policy_does_without_a_camera_that_its_data_often_lacked(tmp_path, toy_overrides):
    paths = [toys.write_source(tmp_path, toys.ARM), toys.write_source(tmp_path, toys.ROVER, rover_episodes())]
    entries = [{"source": path.name, "weight": weight} for path, weight in zip(paths, (1, 2), strict=True)]
    mixture = toys.write_yaml(tmp_path / "mixture.yaml", {"sources": entries})
    train(load_config("tiny", toy_overrides | {"mixture": str(mixture)}), tmp_path / "run")
    policy = Policy.load(str(tmp_path / "run"))
    assert policy.describe("rover")["cameras"] == [["front", "rear"], ["front"]]
    image = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)

    def chunk(**images):
        return policy.infer(policy.example_observation("rover") | {"images": images}, "rover")["actions"]

    np.testing.assert_array_equal(chunk(front=image), chunk(front=image, rear=0 * image))
    assert (chunk(front=image) != chunk(front=image, rear=image)).any()
    with pytest.raises(LbmError, match="rover needs"):
        chunk(rear=image)
