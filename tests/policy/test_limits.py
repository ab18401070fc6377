"""What a policy records of its training data: default limits, accepted states, and how each column moves."""

import dataclasses
import itertools
import json
import types
from pathlib import Path

import numpy as np
import pytest

from lbm_jax import ChunkExecutor, LbmError, Policy
from lbm_jax.client import safety
from lbm_jax.client.retiming import retime
from lbm_jax.client.robot import Robot
from lbm_jax.data.opening import open_target
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import open_source
from lbm_jax.evaluation.rollout import SimulatedExecutor
from lbm_jax.policy.bundle import load_bundle, save_bundle
from lbm_jax.policy.description import describe_actions
from lbm_jax.robot.embodiment import Field
from lbm_jax.robot.envelope import Range, accepted_range, motions_of
from tests.support import toys
from tests.support.recordings import trailing, wander, write_numbers

JOINTS = {"name": "arm", "kind": "joints", "size": 2, "units": "rad"}


def source_of(folder, episodes, state=(JOINTS,), action=(JOINTS,)):
    write_numbers(folder / "data", episodes)
    robot = {"name": "toy", "rate_hz": 10, "state": list(state), "action": list(action)}
    keys = {"dataset": "./data", "held_out": 0, "state": "observation/state", "action": "action"}
    return open_source(toys.write_yaml(folder / "robot.yaml", {"embodiment": robot} | keys))


def reaches(count=4):
    rng = np.random.default_rng(0)
    return [{"action": (path := wander(rng, 2)), "observation/state": trailing(path)} for _ in range(count)]


def described(source):
    action = describe_actions(source.embodiment, source.envelope)
    return source.embodiment.describe() | {"action": action, "chunk_steps": 16, "history_steps": []}


@pytest.fixture(scope="module")
def policy(toy_run):
    return Policy.load(toy_run)


def test_a_wide_range_does_not_loosen_the_default_step(tmp_path):
    path = np.linspace([-3, -3], [3, 3], 600, dtype=np.float32)
    source = source_of(tmp_path, [{"action": path, "observation/state": trailing(path)}] * 4)
    (arm,) = described(source)["action"]
    np.testing.assert_allclose(arm["default_limits"]["step"], 0.1)  # 1 rad/s, at 10 Hz.


@pytest.mark.parametrize("released", [False, True])
def test_a_hand_in_millimetres_is_refused_by_name(policy, released):
    policy = Policy.load(Path(__file__).with_name("released") / "1") if released else policy
    observation = policy.example_observation("arm")
    observation["state"]["hand"][:3] = 400, 100, 250
    with pytest.raises(
        LbmError, match=r"observation\['state'\]\['hand'\] is far from the training data: value 0 is 400"
    ):
        policy.infer(observation, "arm")


def test_a_hold_never_goes_to_a_state_in_the_wrong_units(policy):
    chunk = {"actions": np.full((8, 11), 0.1)}
    fake = types.SimpleNamespace(describe=policy.describe, infer=lambda *_, **__: chunk)
    executor = SimulatedExecutor(fake, "rover", speed=1, latency=0, naive=False, seed=0)
    state = {"hand": np.full(6, 0.1), "joints": np.full(3, 0.1)}
    executor.step({"state": state})
    actions = [executor.step({"state": state | {"joints": np.full(3, 57.0)}}) for _ in range(12)]
    assert "['joints'] is far from the training data" in executor.holding
    np.testing.assert_allclose(actions[-1], [0, 0, *[0.1] * 9], atol=1e-5)


def test_a_robots_file_widens_what_a_trained_policy_accepts_and_replaces_a_default_limit(toy_run, policy, tmp_path):
    wider = {
        "state": [toys.ARM["state"][0] | {"limits": {"high": 500}}],
        "action": [toys.ARM["action"][0] | {"limits": {"step": 9}}, toys.ARM["action"][1]],
    }
    changed = Policy.load(toy_run, robot=toys.write_yaml(tmp_path / "arm.yaml", toys.ARM | wider)).describe("arm")
    safety.check_ranges(changed["state"], {"state": {"hand": [400, 0, 0, 0, 0, 0]}})
    assert set(policy.describe("arm")["action"][0]["default_limits"]) == {"low", "high", "step", "turn"}
    assert set(changed["action"][0]["default_limits"]) == {"low", "high", "turn"}
    json.dumps(changed, allow_nan=False)


def test_a_damaged_record_is_refused(toy_run, tmp_path):
    bundle = load_bundle(toy_run)
    swapped = {"envelopes": {"arm": bundle.manifest.envelopes["rover"]}}
    save_bundle(tmp_path, dataclasses.replace(bundle, manifest=bundle.manifest.model_copy(update=swapped)))
    with pytest.raises(LbmError, match="has an envelope that does not fit 'arm'"):
        Policy.load(tmp_path)


@pytest.mark.parametrize("glitch", [None, 9999, 2.5])
def test_default_limits_stop_a_jump_and_one_wild_reading_does_not_widen_them(tmp_path, glitch):
    episodes = reaches()
    largest = max(np.abs(np.diff(each["action"], axis=0)).max() for each in episodes)
    if glitch:
        episodes[1]["action"][20, 0] = episodes[2]["observation/state"][30, 0] = glitch
    source = source_of(tmp_path, episodes)
    robot = Robot.of(described(source))
    path = [np.zeros(2)]
    for _ in range(30):
        path.append(safety.limit(robot, np.array([50.0, 0]), path[-1])[0])
    assert largest < path[1][0] <= 2 * largest + 1e-6
    assert 1 < path[-1][0] < 2
    assert source.envelope.state["arm"].high[0] <= 1
    assert safety.limit(robot, np.array([50.0, 0]), np.zeros(2), speed=2)[0][0] == pytest.approx(2 * path[1][0])
    # A robot that stands outside the range is not pulled in.
    assert safety.limit(robot, np.array([3.01, 0]), np.array([3.0, 0]))[0][0] == pytest.approx(3)


@pytest.mark.parametrize("speed", [0.5, 1, 3])
def test_default_limits_leave_an_unseen_demonstration_of_a_stand_in_alone(sim_root, speed):
    (source,) = open_target("sim_atlas", Access(datasets={"sim_atlas": sim_root / "sim_atlas"}))
    robot = Robot.of(described(source))
    frames = source.index.frames_of(source.selection.episodes("held_out")[0])
    states, chunks, _ = source.chunks(frames, 1)
    actions = retime(robot, chunks[:, 0], speed)
    for last, action in itertools.pairwise(actions):
        assert safety.limit(robot, action, last, speed)[1] == []
    for field in source.embodiment.state:
        accepted = accepted_range(field, source.envelope.state[field.name], False)
        values = states[:, source.embodiment.state_columns[field.name]]
        assert ((accepted["low"] < values) & (values < accepted["high"])).all()


@pytest.mark.parametrize(
    ("field", "low", "high", "passing", "refused"),
    [
        ({"kind": "vector"}, [0, 0], [0, 0], [5000, -3], None),
        ({"kind": "joints", "units": "rad"}, [0.5, 0], [0.5, 0], [-1.5, 2], [29, 0]),
        ({"kind": "vector"}, [0, 0], [0.3, 0], [0.9, 0.8], [300, 0]),
        ({"kind": "joints", "units": "mm"}, [300, -100], [500, 100], [100, 400], [0.4, 0.05]),
    ],
)
def test_an_unusual_state_passes_and_a_wrong_unit_does_not(field, low, high, passing, refused):
    field = {"name": "a", "size": 2} | field
    fields = [field | {"accepted": accepted_range(Field(**field), Range(low=low, high=high), False)}]
    safety.check_ranges(fields, {"state": {"a": passing}})
    if refused:
        with pytest.raises(LbmError, match=r"\['history'\]\[0\]\['state'\]\['a'\] is far"):
            safety.check_ranges(fields, {"state": {"a": passing}, "history": [{"state": {"a": refused}}]})


def test_a_vector_that_nothing_explains_is_refused_until_it_is_declared(tmp_path):
    rng = np.random.default_rng(1)
    episodes = [each | {"action": np.c_[each["action"], wander(rng, 1)]} for each in reaches()]
    vector = {"name": "all", "kind": "vector", "size": 3}

    def executor(folder, field):
        description = described(source_of(tmp_path / folder, episodes, action=[field]))
        return ChunkExecutor(types.SimpleNamespace(describe=lambda name: description))

    with pytest.raises(LbmError, match=r"action 'all' moves the robot in its values \[2\].*give that field a `motion`"):
        executor("plain", vector)
    assert executor("declared", vector | {"motion": ["target", "target", "velocity"]}).rate_hz == 10


def test_sources_that_contradict_each_other_leave_a_column_unknown(tmp_path):
    vector = {"name": "all", "kind": "vector", "size": 2}
    stepping = [each | {"observation/state": trailing(np.cumsum(each["action"], axis=0))} for each in reaches()]
    idle = [each | {"action": 0 * each["action"]} for each in reaches()]
    targets, steps, nothing = (
        source_of(tmp_path / str(number), episodes, action=[vector])
        for number, episodes in enumerate((reaches(), stepping, idle))
    )
    field = targets.embodiment.action[0]
    assert motions_of(field, nothing.envelope.merged(steps.envelope).action["all"]) == ["step"] * 2
    assert motions_of(field, targets.envelope.merged(steps.envelope).action["all"]) == [None] * 2


def test_bridge_as_one_vector_stops_and_keeps_its_grip(rlds_root, tmp_path):
    vector = {"name": "all", "kind": "vector", "size": 7}
    robot = {"name": "plain", "rate_hz": 5, "state": [vector], "action": [vector]}
    keys = {"dataset": str(rlds_root / "bridge_dataset"), "state": "observation/state", "action": "action"}
    source = open_source(toys.write_yaml(tmp_path / "robot.yaml", {"embodiment": robot} | keys))
    held = safety.hold_still(Robot.of(described(source)), np.array([*[0.02] * 6, 1]), {})
    assert held.tolist() == [0, 0, 0, 0, 0, 0, 1]
