import jax
import numpy as np
import pytest

from lbm_jax.model import flow
from lbm_jax.robot.batch import Observation
from lbm_jax.training.sharding import make_mesh
from lbm_jax.training.step import Trainer
from tests.support.models import ToyModel


@pytest.fixture(scope="module")
def toy(toy_mixture):
    return ToyModel(toy_mixture)


@pytest.fixture(scope="module")
def gradients(toy):
    def loss(weights, batch, text):
        losses = flow.sample_losses(toy.skeleton.bind(weights), batch, text, jax.random.key(0), toy.config.flow)
        return losses.sum()

    compiled = jax.jit(jax.value_and_grad(loss))
    return lambda batch, text: jax.device_get(compiled(toy.weights, batch, text))


@pytest.fixture(scope="module")
def sample(toy):
    compiled = jax.jit(lambda weights, *inputs: flow.sample_chunks(toy.skeleton.bind(weights), *inputs))
    return lambda *inputs, weights=toy.weights: np.asarray(compiled(weights, *inputs))


def noise_like(batch, seed=0):
    return np.random.default_rng(seed).normal(size=batch.actions.shape).astype("f")


def valid_values(batch):
    return batch.observation.body.step_mask[..., None] & batch.observation.body.column_mask[:, None]


def poison(batch, text):
    """NaN in the padding of every float array, and white in the spare places for pictures."""
    body, images = batch.observation
    spare = ~np.isin(np.arange(images.camera.shape[1]), images.place)
    for padding in (~body.state_mask, ~body.step_mask, ~body.column_mask, ~text.mask, spare):
        assert padding.any()
    body = body._replace(state=np.where(body.state_mask, body.state, np.nan))
    images = images._replace(pixels=np.where(spare[:, None, None, None], 255, images.pixels))
    actions = np.where(valid_values(batch), batch.actions, np.nan)
    text = text._replace(tokens=np.where(text.mask[..., None], text.tokens, np.nan))
    return batch._replace(observation=Observation(body, images), actions=actions), text


@pytest.fixture(scope="module")
def batch(toy):
    """One with a spare place for a picture."""
    candidates = map(toy.batches().training, range(20))
    return next(b for b in candidates if (b.observation.images.place >= 0).sum() < b.observation.images.camera.size)


def test_nan_in_any_padding_changes_neither_loss_nor_gradients(toy, batch, gradients):
    clean = gradients(batch, toy.text(batch))
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in clean[1].values())
    np.testing.assert_equal(gradients(*poison(batch, toy.text(batch))), clean)


def test_nan_in_any_padding_does_not_change_a_chunk(toy, batch, sample):
    start, committed = noise_like(batch), np.zeros_like(batch.recorded)
    clean = sample(batch.observation, toy.text(batch), start, committed)
    poisoned, text = poison(batch, toy.text(batch))
    assert clean[valid_values(batch)].std() > 0.1
    dirty = sample(poisoned.observation, text, np.where(valid_values(batch), start, np.nan), committed)
    np.testing.assert_array_equal(dirty, clean)


@pytest.mark.parametrize("embodiment", [0, 1])
def test_a_robot_trains_its_own_residuals_and_no_others(toy, gradients, embodiment):
    alone = toy.batches().held_out(embodiment, 0)
    _, found = gradients(alone, toy.text(alone))
    residuals = [path for path in found if "residual" in path]
    assert {path.split("/")[0] for path in residuals} == {"state_in", "action_in", "action_out"}
    for path in residuals:
        assert found[path][embodiment].any()
        assert not found[path][1 - embodiment].any()


def test_steps_past_the_end_of_an_episode_are_not_scored(toy, batch, gradients):
    ended = batch._replace(recorded=np.zeros_like(batch.recorded))
    assert gradients(ended, toy.text(batch))[0] == 0


def test_a_sample_does_not_see_its_neighbours(toy, batch, sample):
    start, committed, text = noise_like(batch), np.zeros_like(batch.recorded), toy.text(batch)
    body, images = batch.observation
    first = np.isin(np.arange(images.camera.shape[1]), images.place[0])[:, None, None, None]
    before = sample(batch.observation, text, start, committed)
    after = sample(
        Observation(body, images._replace(pixels=np.where(first, ~images.pixels, images.pixels))),
        text,
        start,
        committed,
    )
    assert np.abs(after[0] - before[0]).max() > 1e-3
    np.testing.assert_array_equal(after[1:], before[1:])


@pytest.mark.parametrize("length", [1, 3, 4])
def test_a_prefix_of_any_length_is_kept_and_shapes_the_rest(toy, batch, sample, length):
    committed = np.broadcast_to(np.arange(8) < length, batch.recorded.shape)
    starts = [np.where(committed[..., None], noise_like(batch, seed), noise_like(batch)) for seed in (1, 2)]
    one, other = (sample(batch.observation, toy.text(batch), start, committed) for start in starts)
    np.testing.assert_array_equal(one[:, :length], (starts[0] * valid_values(batch))[:, :length])
    assert (np.abs(one - other)[:, length:].max(axis=(1, 2)) > 1e-4).all()


def test_draws_that_share_an_observation_are_predicted_as_if_alone(toy, batch):
    @jax.jit
    def predict(network, *draws):
        return network.predict(network.encode(batch.observation, toy.text(batch)), *draws)

    rng, network = np.random.default_rng(0), toy.skeleton.bind(toy.weights)
    draws = np.stack([noise_like(batch, n) for n in range(3)], 1), rng.random((8, 3)), rng.random((8, 3, 8)) < 0.3
    alone = [predict(network, *(part[:, [n]] for part in draws)) for n in range(3)]
    np.testing.assert_allclose(predict(network, *draws), np.concatenate(alone, axis=1), atol=1e-4)


@pytest.mark.parametrize(("change", "tolerance"), [({"model.scan": True}, 1e-5), ({"model.dtype": "bfloat16"}, 0.05)])
def test_ways_of_computing_agree(toy_mixture, batch, change, tolerance):
    chunks = []
    for overrides in ({}, change):
        toy = ToyModel(toy_mixture, {"model.depth": 2, "model.image.tokens": 2, "model.euler_steps": 1} | overrides)
        inputs = batch.observation, toy.text(batch), noise_like(batch), np.zeros_like(batch.recorded)
        chunks.append(jax.jit(flow.sample_chunks)(toy.skeleton.bind(toy.weights), *inputs))
    assert np.linalg.norm(chunks[1] - chunks[0]) < tolerance * np.linalg.norm(chunks[0])


def test_both_modes_of_a_two_mode_target_are_kept(toy_mixture):
    """The same observation leads to +1 or -1 everywhere. A regression would answer 0."""
    toy = ToyModel(toy_mixture, {"steps": 1000, "model.width": 32, "optimizer.learning_rate": 3e-3})
    trainer, batch = Trainer(toy.skeleton, toy.config, make_mesh(1, 8)), toy.batches().training(0)
    state, text, valid, rng = trainer.initial_state(), toy.text(batch), valid_values(batch), np.random.default_rng(0)
    for _ in range(toy.config.steps):
        actions = (rng.choice([-1, 1], (8, 1, 1)) * valid).astype("f")
        target = batch._replace(actions=actions, recorded=batch.observation.body.step_mask)
        state, _ = trainer.step(state, *trainer.place(target, text))

    network, sample = toy.skeleton.bind(state.ema), jax.jit(flow.sample_chunks)
    nothing = np.zeros_like(batch.recorded)
    chunks = np.array([sample(network, batch.observation, text, noise_like(batch, n), nothing) for n in range(40)])
    means = chunks.mean(axis=(2, 3), where=valid)
    assert (np.abs(np.abs(means) - 1) < 0.25).mean() > 0.9
    assert 0.3 < (means > 0).mean() < 0.7
    assert (np.ptp(means, axis=0) > 1.5).all()  # For every observation.
