import numpy as np
import pytest

from lbm_jax import LbmError
from lbm_jax.data.sources import selection
from tests.support import toys

TAKEN_OVER = np.isin(np.arange(20), [2, 3, 4, 7, 8, 19])  # The episodes start at frames 0, 8 and 14.


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    episodes = toys.random_episodes(toys.ARM, [8, 6, 6])
    for episode, marks in zip(episodes, np.split(TAKEN_OVER, [8, 14]), strict=True):
        episode["intervention"] = marks
    return toys.write_source(tmp_path_factory.mktemp("weights"), toys.ARM, episodes, held_out=0)


def open_with(path, **keys):
    return toys.change_source(path, **{"keep_frames": None, "frame_weights": None} | keys)


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ({"keep_frames": "intervention"}, TAKEN_OVER),
        ({"keep_frames": {"key": "intervention", "equals": False}}, ~TAKEN_OVER),
        ({"keep_frames": {"key": "intervention", "equals": 0}}, ~TAKEN_OVER),
        ({"frame_weights": {"key": "intervention", "weight": 4}}, 1 + 3 * TAKEN_OVER),
        ({"frame_weights": {"key": "intervention", "equals": True, "weight": 4}}, 1 + 3 * TAKEN_OVER),
        ({"frame_weights": {"key": "intervention", "equals": False, "weight": 0.25}}, 1 + 3 * TAKEN_OVER),
        ({"frame_weights": {"key": "intervention", "equals": 0, "weight": 0.25}}, 1 + 3 * TAKEN_OVER),
        (
            {
                "keep_frames": {"key": "number", "at_least": 1},
                "frame_weights": [
                    {"key": "intervention", "weight": 2},
                    {"key": "words", "contains": "éé", "weight": 3},
                ],
            },
            (1 + TAKEN_OVER) * np.repeat([0, 1, 3], [8, 6, 6]),
        ),
    ],
)
def test_takeovers_are_selected_or_weighted(path, monkeypatch, keys, weights):
    monkeypatch.setattr(selection, "BLOCK_FRAMES", 7)
    source = open_with(path, **keys)
    independent = source.draw("training", 200_000, np.random.default_rng(0))
    in_blocks = source.selection.frames("training", source.selection.positions_at(np.linspace(0, 1, 200_000)))
    for drawn in (independent, in_blocks):
        np.testing.assert_allclose(np.bincount(drawn, minlength=20) / len(drawn), weights / weights.sum(), rtol=0.05)


def test_weights_leave_the_kept_frames_and_so_the_statistics_alone(path):
    weighted = open_with(path, frame_weights={"key": "intervention", "weight": 4})
    assert weighted.selection.key == open_with(path).selection.key


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"key": "interventoin", "weight": 2}, r"\.0: .* Did you mean 'intervention'"),
        ({"key": "intervention"}, r"\.0\.weight: this key is required"),
        ({"key": "intervention", "weight": 0}, r"\.0\.weight: .* use 'keep_frames'"),
        ({"key": "intervention", "weight": 1e9}, r"\.0\.weight: .* 1000"),
        ({"key": "intervention", "equals": "yes", "weight": 2}, r"\.0: 'intervention' is a number"),
        ([{"key": "intervention", "weight": 2}] * 21, ": .* at most 20"),
    ],
)
def test_a_wrong_weight_is_named(path, rules, message):
    with pytest.raises(LbmError, match=rf"arm\.yaml, line \d+: frame_weights{message}"):
        open_with(path, frame_weights=rules)
