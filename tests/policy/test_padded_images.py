"""The model sees an image with the geometry of its training, whether or not a client pads it."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbm_jax import Policy
from lbm_jax.cli.main import main
from lbm_jax.data.datasets.images import decode_image, encode_jpeg
from lbm_jax.robot.letterbox import Bars, as_in_training, find_bars
from tests.support import toys


def scene(height, width, brightest=255):
    return np.random.default_rng(0).integers(brightest + 1, size=(height, width, 3), dtype=np.uint8)


def padded(image):
    """As openpi's `resize_with_pad` places an image that it has scaled."""
    height, width, _ = image.shape
    side = max(height, width)
    square = np.zeros((side, side, 3), np.uint8)
    square[(side - height) // 2 :, (side - width) // 2 :][:height, :width] = image
    return square


def chunk(policy, image):
    name = policy.embodiments[0]
    observation = policy.example_observation(name)
    return policy.infer(observation | {"images": dict.fromkeys(observation["images"], image)}, name)["actions"]


def test_a_released_policy_acts_the_same_on_a_padded_image():
    policy = Policy.load(Path(__file__).with_name("released") / "1")
    np.testing.assert_array_equal(chunk(policy, padded(scene(168, 224))), chunk(policy, scene(168, 224)))


@given(st.integers(90, 216), st.booleans(), st.sampled_from([3, 255]))
def test_bars_are_removed_exactly_even_from_a_dim_scene(short, upright, brightest):
    image = scene(*((224, short) if upright else (short, 224)), brightest)
    np.testing.assert_array_equal(as_in_training(padded(image), None), image)


def test_a_black_sky_is_not_taken_for_a_part_of_the_bar():
    image = scene(126, 224)
    image[:40] = 0
    np.testing.assert_array_equal(as_in_training(padded(image), None), image)


def lit(rows, columns=slice(None), shape=(224, 224)):
    image = np.zeros((*shape, 3), np.uint8)
    image[rows, columns] = scene(*shape)[rows, columns]
    return image


DARK = {
    "black": lit(slice(0)),
    "an object in the dark": lit(slice(28, 196), slice(60, 164)),
    "a black sky": lit(slice(28, None)),
    "a lit table off the centre": lit(slice(60, 210)),
    "a lit strip": lit(slice(100, 124)),
    "dark margins with noise": np.maximum(lit(slice(28, 196)), scene(224, 224, 1)),
    "a fade": np.tile(np.clip(84 - np.abs(np.arange(224) - 111.5), 0, None).astype("u1")[:, None, None], (1, 224, 3)),
    "a camera's own margins": lit(slice(30, 210), shape=(240, 320)),
}


@pytest.mark.parametrize("name", DARK)
def test_a_dark_scene_stays_whole(name):
    assert as_in_training(DARK[name], None).shape == DARK[name].shape


def test_bars_are_found_in_compressed_training_images():
    stored = [decode_image(encode_jpeg(padded(scene(126, 224)), quality)) for quality in (60, 90)]
    assert find_bars(stored) == Bars(height=224, width=224, top=49)
    assert find_bars([*stored, scene(224, 224)]) is None


def test_a_policy_that_trained_on_bars_keeps_them_and_adds_them(toy_run, tmp_path, monkeypatch):
    episodes = toys.random_episodes(toys.ARM)
    for episode in episodes:
        episode["front"] = np.array(list(map(padded, episode["front"])))
    robot = toys.write_robot_file(tmp_path, toys.ARM, episodes)
    assert main(["finetune", str(robot), f"--from={toy_run}", f"--workdir={tmp_path / 'run'}", "--config.steps=0"]) == 0
    policy, seen = Policy.load(tmp_path / "run"), []
    monkeypatch.setattr(policy, "_sample", lambda observation, *rest: seen.append(observation.images.pixels) or rest[1])
    for image in (padded(scene(60, 100)), scene(60, 100)):
        chunk(policy, image)
    np.testing.assert_array_equal(*seen)
    assert not seen[0][0, 0, 0].any()
