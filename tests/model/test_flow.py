import functools

import jax
import numpy as np
import pytest

from lbm_jax.model import transfer
from lbm_jax.model.objectives import FlowMatching
from lbm_jax.model.sampler import Sampler
from lbm_jax.robot.batch import Images, Observation
from lbm_jax.training.sharding import make_mesh
from lbm_jax.training.step import Trainer
from tests.support import toys
from tests.support.models import ToyModel


@pytest.fixture(scope="module")
def toy(toy_mixture):
    return ToyModel(toy_mixture, toys.LARGE_DESIGN)


def total_loss(toy, weights, batch, text):
    return FlowMatching(toy.config.flow).compute_loss(toy.skeleton.bind(weights), batch, text, jax.random.key(0)).sum()


@pytest.fixture(scope="module")
def gradients(toy):
    compiled = jax.jit(jax.value_and_grad(functools.partial(total_loss, toy)))
    return lambda batch, text: jax.device_get(compiled(toy.weights, batch, text))


@pytest.fixture(scope="module")
def sample(toy):
    compiled = jax.jit(lambda weights, *inputs: FlowMatching().sample_actions(toy.skeleton.bind(weights), *inputs))
    return lambda *inputs, weights=toy.weights: np.asarray(compiled(weights, *inputs))


def noise_like(batch, seed=0):
    return np.random.default_rng(seed).normal(size=batch.actions.shape).astype("f")


def valid_values(batch):
    return batch.observation.body.step_mask[..., None] & batch.observation.body.column_mask[:, None]


def poison(batch, text):
    """NaN in the padding of every float array, and white in the spare places for images."""
    body, images = batch.observation
    spare = ~np.isin(np.arange(images.camera.shape[1]), images.place)
    for padding in (~body.frame_mask, ~body.state_mask, ~body.step_mask, ~body.column_mask, ~text.mask, spare):
        assert padding.any()
    body = body._replace(state=np.where(body.frame_mask[..., None] & body.state_mask[:, None], body.state, np.nan))
    images = images._replace(pixels=np.where(spare[:, None, None, None], 255, images.pixels))
    actions = np.where(valid_values(batch), batch.actions, np.nan)
    text = text._replace(tokens=np.where(text.mask[..., None], text.tokens, np.nan))
    return batch._replace(observation=Observation(body, images), actions=actions), text


@pytest.fixture(scope="module")
def batch(toy):
    """One with a sample that has no history, and so with spare places for images."""
    return next(each for each in map(toy.batches().training, range(20)) if not each.observation.body.frame_mask.all())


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


def test_without_their_own_heads_robots_have_only_the_shared_one(toy, toy_mixture, batch):
    shared = ToyModel(toy_mixture, toys.LARGE_DESIGN | {"model.own_heads": False})
    dropped = toy.weights.keys() - shared.weights.keys()
    assert dropped == {path for path in toy.weights if "residual" in path}
    zeroed = toy.weights | {path: 0 * toy.weights[path] for path in dropped}
    layout = toy.codec.layout
    carried = transfer.carry_over(toy.weights, layout, shared.weights, layout)
    losses = [
        jax.jit(functools.partial(total_loss, model))(weights, batch, toy.text(batch))
        for model, weights in ((toy, zeroed), (shared, carried))
    ]
    np.testing.assert_allclose(*losses, rtol=1e-5)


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
    def predict(network, noisy, level, committed):
        context = network.encode(batch.observation, toy.text(batch))
        return network.predict(context, noisy, network.modulation(context, level), committed)

    rng, network = np.random.default_rng(0), toy.skeleton.bind(toy.weights)
    draws = np.stack([noise_like(batch, n) for n in range(3)], 1), rng.random((8, 3)), rng.random((8, 3, 8)) < 0.3
    alone = [predict(network, *(part[:, [n]] for part in draws)) for n in range(3)]
    np.testing.assert_allclose(predict(network, *draws), np.concatenate(alone, axis=1), atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_the_sampler_agrees_with_the_plain_network(toy, toy_mixture, batch, sample, dtype, tolerance):
    tuned = ToyModel(toy_mixture, toys.LARGE_DESIGN | {"model.dtype": dtype, "model.euler_steps": 1})
    inputs = batch.observation, toy.text(batch), noise_like(batch), np.zeros_like(batch.recorded)
    found = Sampler(tuned.skeleton, toy.weights, tuned.config.model, toy.config.model.euler_steps)(*inputs)
    assert np.linalg.norm(found - sample(*inputs)) < tolerance * np.linalg.norm(found)


def kept_for_the_gradient(toy, batch):
    backward = jax.eval_shape(
        lambda: jax.vjp(lambda weights: total_loss(toy, weights, batch, toy.text(batch)), toy.weights)[1]
    )
    return sum(each.size for each in jax.tree.leaves(backward))


@pytest.mark.parametrize("change", [{"model.remat": "full", "model.scan": False}, {"model.remat": "products"}])
def test_remat_and_scan_leave_the_gradients_alone(toy, toy_mixture, batch, gradients, change):
    other = ToyModel(toy_mixture, toys.LARGE_DESIGN | change)
    assert kept_for_the_gradient(other, batch) < 0.8 * kept_for_the_gradient(toy, batch)
    found = jax.jit(jax.grad(functools.partial(total_loss, other)))(toy.weights, batch, toy.text(batch))
    for path, expected in gradients(batch, toy.text(batch))[1].items():
        np.testing.assert_allclose(found[path], expected, atol=1e-4 * np.abs(expected).max(), err_msg=path)


def test_packed_images_give_the_chunks_of_unpacked_ones(toy, batch, sample):
    """Unpacked, every sample has a place of its own for each camera and frame."""
    body, images = batch.observation
    own, rows = np.maximum(images.place, 0).reshape(8, -1), np.arange(images.place[0].size)
    place = np.where(images.place >= 0, rows.reshape(images.place.shape[1:]), -1)
    unpacked = Images(images.pixels[0][own], images.camera[0][own], np.zeros_like(own), place)
    assert unpacked.camera.size > images.camera.size
    rest = toy.text(batch), noise_like(batch), np.zeros_like(batch.recorded)
    np.testing.assert_allclose(sample(Observation(body, unpacked), *rest), sample(batch.observation, *rest), atol=5e-5)


def test_an_earlier_state_and_earlier_images_reach_the_chunk(toy, batch, sample):
    (body, images), rest = batch.observation, (noise_like(batch), np.zeros_like(batch.recorded))
    text, has_history = toy.text(batch), body.frame_mask[:, 1]
    before = sample(batch.observation, text, *rest)
    for changed in (
        Observation(body._replace(state=body.state * [[1], [-1]]), images),
        Observation(
            body, images._replace(place=np.where(has_history[:, None, None], images.place[:, [0, 0]], images.place))
        ),
    ):
        np.testing.assert_array_equal(
            np.abs(sample(changed, text, *rest) - before).max(axis=(1, 2)) > 1e-6, has_history
        )


def test_an_earlier_state_enters_as_a_velocity_whatever_the_rate(toy):
    """At 3 Hz the history reaches back a whole step of a third of a second, and at 30 Hz a tenth of a second."""
    states = np.array([[[0.5], [0.5 - 0.3 / 3]], [[-0.2], [-0.2 - 0.3 / 10]]], "f")
    found = toy.skeleton.bind(toy.weights)._with_velocities(states, np.array([3, 30], "f"))
    np.testing.assert_allclose(found[..., 0], [[0.5, np.arcsinh(0.6)], [-0.2, np.arcsinh(0.6)]], rtol=1e-5)


def test_hubers_loss_is_the_square_of_a_small_error_and_grows_as_a_large_one_does(toy, batch):
    def loss(huber, error):
        """A network of zeros predicts zeros."""
        network = toy.skeleton.bind(jax.tree.map(np.zeros_like, toy.weights))
        target = batch._replace(actions=error * np.ones_like(batch.actions))
        config = toy.config.flow.model_copy(update={"huber": huber, "prefix_probability": 0})
        return FlowMatching(config).compute_loss(network, target, toy.text(batch), jax.random.key(0))[0]

    found = jax.jit(jax.vmap(functools.partial(loss, 0.02)))(np.array([1e-4, 0.02, 1.5], "f"))
    np.testing.assert_allclose(found, [1e-8, 2 * 0.02**2 * (2**0.5 - 1), 2 * 0.02 * (1.5 - 0.02)], rtol=1e-3)


@pytest.mark.parametrize(("huber", "least_share"), [(0, 0.3), (0.02, 0.1)])
def test_both_modes_of_a_two_mode_target_are_kept(toy_mixture, huber, least_share):
    """The same observation leads to +1 or -1 everywhere. A regression would answer 0.

    Only the squared error keeps their shares. The other loss leans to the mode that happened to be more common.
    """
    toy = ToyModel(
        toy_mixture, {"steps": 1000, "model.width": 32, "optimizer.learning_rate": 3e-3, "flow.huber": huber}
    )
    trainer, batch = Trainer(toy.skeleton, toy.config, make_mesh(1, 8)), toy.batches().training(0)
    state, text, valid, rng = trainer.initial_state(), toy.text(batch), valid_values(batch), np.random.default_rng(0)
    for _ in range(toy.config.steps):
        actions = (rng.choice([-1, 1], (8, 1, 1)) * valid).astype("f")
        target = batch._replace(actions=actions, recorded=batch.observation.body.step_mask)
        state, _ = trainer.step(state, *trainer.place(target, text))

    network, sample = toy.skeleton.bind(state.ema), jax.jit(FlowMatching().sample_actions)
    nothing = np.zeros_like(batch.recorded)
    chunks = np.array([sample(network, batch.observation, text, noise_like(batch, n), nothing) for n in range(40)])
    means = chunks.mean(axis=(2, 3), where=valid)
    assert (np.abs(np.abs(means) - 1) < 0.25).mean() > 0.9
    assert least_share < (means > 0).mean() < 1 - least_share
    assert (np.ptp(means, axis=0) > 1.5).all()  # For every observation.
