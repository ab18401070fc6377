import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lbm_jax.evaluation.log import Case, Rollout
from lbm_jax.practice import value
from lbm_jax.practice.experience import Outcomes
from lbm_jax.practice.record import Record, Round


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=4), st.floats(0, 1), st.floats(0, 1))
@settings(derandomize=True, max_examples=30, deadline=None)
def test_lambda_returns_follow_their_recursion_and_stop_at_each_end(episodes, discount, trace):
    ends = np.concatenate([np.arange(length) == length - 1 for length, _ in episodes])
    succeeded = ends & np.repeat([won for _, won in episodes], [length for length, _ in episodes])
    values = np.random.default_rng(0).random(len(ends))
    expected = succeeded.astype(float)
    for frame in np.flatnonzero(~ends)[::-1]:
        expected[frame] = discount * ((1 - trace) * values[frame + 1] + trace * expected[frame + 1])
    found = value.lambda_returns(values, ends, succeeded, np.full(len(ends), discount), np.full(len(ends), trace))
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_the_good_steps_of_a_failure_have_an_advantage_and_no_episode_is_remembered(monkeypatch):
    """Random walks, which succeed if they end above zero. Four features identify the episode and say nothing else."""
    monkeypatch.setattr(value, "_ITERATIONS", 4)
    monkeypatch.setattr(value, "_STEPS", 100)
    monkeypatch.setattr(value, "_DISCOUNT_HORIZON", 2)
    rng = np.random.default_rng(0)
    moves = rng.choice([-1, 1], (400, 9))
    places = moves.cumsum(axis=1) - moves
    times = np.broadcast_to(np.arange(9), moves.shape)
    names = np.repeat(rng.normal(size=(400, 1, 4)), 9, axis=1)
    features = np.dstack([places, times, names]).reshape(-1, 6).astype(np.float16)
    ends = times.ravel() == 8
    won = np.repeat(moves.sum(axis=1) > 0, 9)
    never = np.zeros(3600, bool)
    outcomes = Outcomes(np.arange(3600), np.arange(3600) // 9, ends, ends & won, never, np.full(3600, np.nan), never)

    found = value.judge(features, [outcomes], [0.5], seed=0)

    undecided = ~won & (np.abs(places.ravel()) <= 1) & ~ends
    assert found.advantages[undecided & (moves.ravel() > 0)].mean() > 0.03
    assert found.advantages[undecided & (moves.ravel() < 0)].mean() < -0.1
    starts = times.ravel() == 0
    assert abs(found.values[starts & won].mean() - found.values[starts & ~won].mean()) < 0.03
    assert 0.2 < found.explained < 0.5


def test_rewards_grade_the_failures_and_a_time_limit_is_not_blamed_on_the_last_moves(monkeypatch):
    """Random walks, whose reward is their place. Only one succeeds."""
    monkeypatch.setattr(value, "_ITERATIONS", 4)
    monkeypatch.setattr(value, "_STEPS", 100)
    moves = np.random.default_rng(0).choice([-1, 1], (400, 9))
    places = (moves.cumsum(axis=1) - moves).ravel()
    frames = np.arange(3600)
    ends = frames % 9 == 8
    outcomes = Outcomes(frames, frames // 9, ends, frames == 8, frames < 0, 1e6 * places, ends & (frames != 8))

    found = value.judge(np.ones((3600, 1), np.float16), [outcomes], [0.5], seed=0)

    assert np.corrcoef(found.advantages[~ends], moves.ravel()[~ends])[0, 1] > 0.7
    assert abs(found.advantages[ends].mean()) < 0.01


def played(outcomes):
    same = {"goal": "", "prompts": (), "stages": 0, "seconds": 1, "followed": False, "moved_original": False}
    rollouts = [Rollout(episode=number, succeeded=each == "1", **same) for number, each in enumerate(outcomes)]
    return [Case(embodiment="arm", task="task", stages=("success",), rollouts=rollouts)]


@pytest.mark.parametrize(
    ("kept", "new", "is_better"),
    [("1111", "1111", False), ("0011", "1111", False), ("0001", "1111", True), ("1110", "0000", False)],
)
def test_a_new_policy_is_kept_only_if_it_wins_clearly(kept, new, is_better):
    result = Round.of(1, played(kept), played(new), 0.5)
    assert result.is_better == is_better
    assert result.tasks == {"arm/task": (kept.count("1"), new.count("1"))}
    assert -1 <= result.gain[0] < (new.count("1") - kept.count("1")) / 4 < result.gain[1] <= 1


@pytest.mark.parametrize(("last", "leading"), [("0011", 2), ("0111", 2), ("0001", 1)])
def test_a_policy_trains_on_unless_it_solved_fewer_starts(last, leading):
    games = [("0000", ""), ("0000", "1111"), ("0011", last)]
    rounds = [Round.of(number, played(kept), new and played(new), None) for number, (kept, new) in enumerate(games)]
    record = Record.model_construct(rounds=rounds)
    assert (record.best_round, record.leading_round) == (1, leading)
