import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbm_jax.robot.embodiment import Field
from lbm_jax.robot.wild_values import LONGEST_RUN, find_wild_values, scan_for_wild_values

EPISODES = np.repeat(np.arange(10), 60)


def swaying(size=0.3):
    return (size * np.sin(np.arange(600)[:, None] / [9, 13])).astype(np.float32)


@given(
    st.integers(0, 9),
    st.integers(0, 60 - LONGEST_RUN),
    st.integers(1, LONGEST_RUN),
    st.sampled_from([9999, -9999, 50, 3e38]),
    st.sampled_from([0, 1e-4, 0.3]),
)
def test_a_short_run_of_wild_values_is_found_anywhere(episode, start, length, value, size):
    values = swaying(size)
    frames = 60 * episode + start + np.arange(length)
    values[frames, 1] = value
    wild = find_wild_values(values, EPISODES)
    assert (wild.frames.tolist(), set(wild.columns)) == (frames.tolist(), {1})
    assert set(wild.replacements) == {values[frames[0] - 1 if start else frames[-1] + 1, 1]}
    blocks = [(values[:300], EPISODES[:300]), (values[300:], EPISODES[300:])]
    np.testing.assert_equal(scan_for_wild_values(values, blocks), wild)


@pytest.mark.parametrize(
    ("frames", "move"),
    [
        (np.arange(70, 90), 100),  # A step that lasts.
        (np.arange(70, 91), 5.5 * np.hanning(21)),  # A reach whose peak alone is far out.
        (np.r_[70:90, 200], 100),  # A short visit to a level that it holds elsewhere.
        (np.array([70]), 1),  # A flag.
        (np.array([70, 200]), 255),
        (np.array([70]), np.nan),
        (np.array([70]), np.inf),
    ],
)
def test_a_rare_move_is_not_wild(frames, move):
    values = np.zeros((600, 1), np.float32)
    values[frames, 0] = move
    assert not len(find_wild_values(values, EPISODES).frames)


def test_a_sentinel_that_recurs_is_wild_each_time():
    values = np.hstack([swaying(), np.zeros((600, 1), np.float32)])
    values[5::60] = 9999
    assert len(find_wild_values(values, EPISODES).frames) == 30


def test_the_units_say_how_far_is_far():
    values = swaying(0.01)
    values[100] = 30
    fields = [Field(name=units, kind="joints", size=1, units=units) for units in ("deg", "rad")]
    assert find_wild_values(values, EPISODES, fields).columns.tolist() == [1]
