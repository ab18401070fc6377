import jax
import numpy as np
import pytest

from lbm_jax.model.augmentation import augment
from lbm_jax.model.config import AugmentConfig
from tests.data.test_batches import open_batches, samples

KEY = jax.random.key(0)
ALL = AugmentConfig(**dict.fromkeys(AugmentConfig.model_fields, 0.2))


def changed(batch, config, key=KEY):
    return jax.device_get(jax.jit(augment, static_argnums=2)(batch, key, config))


def filled(batch, image):
    return batch.with_pixels(np.broadcast_to(image, batch.observation.images.pixels.shape).astype(np.uint8))


def test_an_images_change_depends_on_the_key_and_not_on_the_devices(toy_mixture):
    one, four = (open_batches(toy_mixture, shards=shards).training(0) for shards in (1, 4))
    np.testing.assert_equal(samples(changed(one, ALL)), samples(changed(four, ALL)))
    first, second = (changed(one, ALL, jax.random.key(seed)).observation.images.pixels for seed in (0, 1))
    assert (first != second).mean() > 0.9


@pytest.mark.parametrize("kind", AugmentConfig.model_fields)
def test_each_kind_changes_every_image_in_its_own_way(toy_mixture, kind):
    batch = open_batches(toy_mixture).training(0)
    batch = filled(batch, batch.observation.images.pixels[0, 0])
    pixels = changed(batch, AugmentConfig(**{"shift": 0, kind: 0.2})).observation.images.pixels[0, :8]
    assert len({each.tobytes() for each in pixels}) == 8


def test_moving_keeps_colours_and_colouring_keeps_grey(toy_mixture):
    batch = open_batches(toy_mixture).training(0)
    for colour, config in (
        ([200, 30, 90], AugmentConfig(shift=0.5, zoom=0.5)),
        ([90] * 3, AugmentConfig(shift=0, hue=0.5, saturation=1)),
    ):
        assert (changed(filled(batch, colour), config).observation.images.pixels == colour).all()


def test_repainting_moves_a_surface_as_one_and_seldom_a_small_object(toy_mixture):
    batch = open_batches(toy_mixture).training(0)
    image = np.full(batch.observation.images.pixels.shape[2:], 128)
    image[0, 0] = 220, 20, 20
    runs = [
        changed(filled(batch, image), AugmentConfig(shift=0, repaint=0.3), jax.random.key(seed)) for seed in range(8)
    ]
    pixels = np.concatenate([each.observation.images.pixels[0, :8] for each in runs]).reshape(64, -1, 3)
    spot, surface = pixels[:, 0], pixels[:, 1:]
    assert (surface == surface[:, :1]).all()
    assert 60 < np.abs(surface - 128.0).max() <= 77
    assert (spot == image[0, 0]).all(axis=1).mean() > 0.7
