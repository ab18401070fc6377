import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lbm_jax.data import mixture

WEIGHTS = st.sampled_from([0, 1e-4, 1]) | st.floats(0.01, 10)
SOURCES = st.lists(st.tuples(WEIGHTS, st.integers(0, 6)), min_size=1, max_size=8).filter(lambda s: any(w for w, _ in s))


@given(SOURCES, st.integers(1, 16), st.integers(1, 8), st.floats(0, 0.999999))
def test_counts_are_within_one_of_expectation_and_every_shard_has_room(sources, per_shard, shards, offset):
    weights, cameras = map(np.array, zip(*sources, strict=True))
    probabilities, size = weights / weights.sum(), per_shard * shards
    drawn = mixture.draw_sources(probabilities, cameras, size, offset)
    assert (np.abs(np.bincount(drawn, minlength=len(weights)) - probabilities * size) < 1 + 1e-9).all()
    assert probabilities[drawn].all()
    images = cameras[drawn[mixture.deal(size, shards)]].reshape(shards, -1).sum(axis=1)
    capacity = mixture.image_capacity(probabilities, cameras, size, shards)
    assert images.max() <= capacity <= per_shard * (probabilities @ cameras) + 2 * cameras.max() + 1


def test_a_tiny_weight_is_not_rounded_away():
    offsets, probabilities = (np.arange(2000) + 0.5) / 2000, np.array([0.999, 0.001])
    drawn = np.concatenate([mixture.draw_sources(probabilities, np.ones(2, int), 8, offset) for offset in offsets])
    assert drawn.sum() == 16
