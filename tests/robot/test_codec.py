import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from lbm_jax.io import builtin
from lbm_jax.robot import geometry, representation
from lbm_jax.robot.codec import Codec, CodecSettings, resize
from lbm_jax.robot.embodiment import Embodiment, load_embodiment
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.statistics import Scaling, fit_statistics
from tests.support import toys

ROBOTS = [*map(load_embodiment, builtin.names("embodiment")), *map(Embodiment.model_validate, (toys.ARM, toys.ROVER))]
NAMES, SEEDS = st.sampled_from([robot.name for robot in ROBOTS]), st.integers(0, 2**32)


def random_values(fields, shape, rng):
    parts = [np.zeros((*shape, 0))]
    for field in fields:
        values = rng.uniform(-1, 1, (*shape, field.size))
        if field.kind == "pose":
            turns = Rotation.from_rotvec(rng.uniform(-0.7, 0.7, (np.prod(shape), 3))).as_matrix()
            values[..., 3:] = geometry.from_matrix(turns.reshape(*shape, 3, 3), field.rotation)
        parts.append(values)
    return np.concatenate(parts, axis=-1)


def random_chunks(robot, count, seed):
    rng = np.random.default_rng(seed)
    return random_values(robot.state, (count,), rng), random_values(robot.action, (count, robot.chunk_steps(48)), rng)


def fit(robot, state, actions):
    represented = representation.represent_state(robot, state), representation.represent_actions(robot, actions, state)
    return fit_statistics(robot, *represented, np.ones(actions.shape[:2], bool))


@pytest.fixture(scope="module")
def codec():
    statistics = {robot.name: fit(robot, *random_chunks(robot, 300, 0)) for robot in ROBOTS}
    return Codec(Layout.of(ROBOTS), statistics, CodecSettings(horizon=48, image_size=8))


@given(NAMES, SEEDS)
def test_decode_inverts_encode_within_the_clipping_range(codec, name, seed):
    state, actions = random_chunks(codec.layout.embodiment(name), 4, seed)
    encoded = codec.encode_actions(name, actions, state)
    within = (np.abs(encoded) < codec.settings.clip).all(axis=-1)[:, : actions.shape[1]]
    assert within.mean() > 0.3
    np.testing.assert_allclose(codec.decode_actions(name, encoded, state)[within], actions[within], atol=1e-4)


@given(NAMES, SEEDS)
def test_the_masks_mark_exactly_what_is_encoded(codec, name, seed):
    state, actions = random_chunks(codec.layout.embodiment(name), 2, seed)
    body, encoded = codec.encode_state(name, state[:, None]), codec.encode_actions(name, 10 * actions, state)
    np.testing.assert_array_equal(encoded != 0, body.step_mask[..., None] & body.column_mask[:, None])
    np.testing.assert_array_equal(body.state[:, 0] != 0, body.state_mask)
    assert np.abs(encoded).max() == 1.5


@given(SEEDS)
def test_moving_the_whole_robot_does_not_change_its_encoded_reach(codec, seed):
    atlas = codec.layout.embodiment("atlas")
    state, actions = random_chunks(atlas, 1, seed)
    before, shift = codec.encode_actions("atlas", actions, state), random_chunks(atlas, 1, seed + 1)[0][:, :9]
    state[:, :9] = geometry.absolute_poses(state[:, None, :9], shift)[:, 0]
    actions[..., :9] = geometry.absolute_poses(actions[..., :9], shift)
    np.testing.assert_allclose(codec.encode_actions("atlas", actions, state), before, atol=1e-4)


def test_a_chunk_lasts_the_same_time_at_any_rate(codec):
    assert [codec.steps(name) for name in ("atlas", "widowx")] == [48, 8]
    assert [codec.layout.embodiment(name).action_size for name in ("atlas", "atlas_mts", "ramen")] == [60, 33, 20]


def test_each_step_has_its_own_range_and_rare_moves_survive_clipping():
    action = [{"name": "x", "kind": "joints", "size": 3, "units": "rad"}]
    robot, rng = Embodiment(name="r", rate_hz=1.25, action=action), np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (5000, 2, 3)) * [[1, 0, 1e-5], [3, 0, 1e-5]]
    actions[:10, :, 1] = 2
    half_range = fit(robot, np.zeros((5000, 0)), actions).action.half_range
    # Percentiles 2 and 98; the rare move; and a floor, above the noise of a joint at rest.
    np.testing.assert_allclose(half_range, [[0.96, 2, 0.05], [2.88, 2, 0.05]], rtol=0.02)


def test_images_are_cropped_about_their_centre(codec):
    cropping = Codec(codec.layout, codec.statistics, CodecSettings(horizon=48, image_size=8, image_crop=0.5))
    image = np.pad(np.full((24, 48, 3), 200, np.uint8), ((8, 8), (16, 16), (0, 0)))
    whole, cropped = (each.encode_images([{"rear": image}], capacity=1, cameras=1).pixels for each in (codec, cropping))
    assert (whole.min(), cropped.min()) == (0, 200)


@given(
    st.integers(1, 90),
    st.integers(1, 90),
    st.sampled_from([1, 0.9, 0.5]),
    st.sampled_from(["bilinear", "bicubic"]),
    SEEDS,
)
def test_resizing_agrees_with_pillow(height, width, crop, name, seed):
    """Away from black and white, since the two clip a cubic's overshoot in another order."""
    image = np.random.default_rng(seed).integers(40, 216, (height, width, 3), np.uint8)
    ours = resize(image, CodecSettings(horizon=1, image_size=32, image_crop=crop, image_filter=name))
    box = np.array([1 - crop, 1 - crop, 1 + crop, 1 + crop]) / 2 * [width, height, width, height]
    pillow = Image.fromarray(image).resize((32, 32), Image.Resampling[name.upper()], tuple(box))
    assert np.abs(ours.astype(int) - pillow).max() <= (1 if name == "bilinear" else 2)


@given(st.floats(1e-3, 1e6), SEEDS)
def test_a_scaling_that_holds_some_values_is_bounded_monotonic_and_invertible(reach, seed):
    values = np.sort(reach * np.random.default_rng(seed).standard_normal((50, 3, 2)) ** 3, axis=0)
    scaling = Scaling(np.ones((3, 2), np.float32), np.ones((3, 2), np.float32)).holding(values[[0, -1]])
    normalised = scaling.normalise(values, 1.5)
    assert np.abs(normalised).max() <= 5
    assert (np.diff(normalised, axis=0) >= 0).all()
    np.testing.assert_allclose(scaling.restore(normalised, 1.5), values, rtol=1e-5, atol=1e-6)
