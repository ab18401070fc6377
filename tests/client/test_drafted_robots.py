"""Made-up robots with every kind of action, from their recordings through `lbm init` to the executor."""

import dataclasses
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lbm_jax import LbmError
from lbm_jax.client.robot import Robot as ClientRobot
from lbm_jax.client.safety import hold_still, limit_chunk
from lbm_jax.data.sources.source import open_source
from lbm_jax.evaluation.rollout import SimulatedExecutor
from lbm_jax.policy.description import describe_actions
from lbm_jax.tools.init.draft import write_draft
from lbm_jax.tools.init.labels import read_label
from tests.support import toys
from tests.support.recordings import trailing, wander, write_numbers

RATE_HZ = 10
STEPS = 80
# Each kind's column names in the action and in the state.
KINDS = {
    "target": (["left_shoulder", "left_elbow"],) * 2,
    "pose": (["x", "y", "z", "roll", "pitch", "yaw"],) * 2,
    "step": (["right_shoulder", "right_elbow"],) * 2,
    "pose_step": (
        [f"right_{each}" for each in ("dx", "dy", "dz", "droll", "dpitch", "dyaw")],
        [f"right_{each}" for each in ("x", "y", "z", "roll", "pitch", "yaw")],
    ),
    "velocity": (["base_vx", "base_vy"], ["base_x", "base_y"]),
    "gripper": (["gripper"],) * 2,
    "flag": (["shutter"], ["photos"]),
    "constant": (["neck"],) * 2,
}
# The data of these looks like that of a target, a constant and a gripper. No state has the place that they change.
VELOCITIES = {
    "wheels": (["left_wheel", "right_wheel"],) * 2,
    "cruise": (["forward"], ["battery"]),
    "conveyor": (["conveyor"], ["temperature"]),
}


@dataclasses.dataclass
class Limb:
    """Some columns of a robot, and the physics that they drive."""

    kind: str
    place: np.ndarray

    def commands(self, rng):
        size = len(self.place)
        time = np.arange(STEPS)[:, None]
        if self.kind == "gripper":
            return 1.0 * (np.abs(time - rng.integers(25, 35)) > 15) * 2 - 1
        if self.kind == "flag":
            return 1.0 * (time % 9 == rng.integers(9))
        if self.kind == "constant":
            return np.full((STEPS, 1), 0.7)
        return {"target": 1, "pose": 0.5, "velocity": 1}.get(self.kind, 0.05) * wander(rng, size, STEPS)

    def do(self, command):
        if self.kind in ("step", "pose_step", "velocity"):
            self.place = self.place + command / (RATE_HZ if self.kind == "velocity" else 1)
        else:
            self.place = self.place + np.round(command) if self.kind == "flag" else command


class Robot:
    def __init__(self, kinds, rng):
        self.limbs = [Limb(kind, np.zeros(len(KINDS[kind][0]))) for kind in kinds]
        plans = [limb.commands(rng) for limb in self.limbs]
        self.plan = np.hstack(plans)
        for limb, plan in zip(self.limbs, plans, strict=True):
            limb.place = plan[0] if limb.kind in ("target", "pose", "gripper", "constant") else limb.place + 0.3
        self.steps = 0

    @property
    def place(self):
        return np.concatenate([limb.place for limb in self.limbs])

    def do(self, action):
        ends = np.cumsum([len(limb.place) for limb in self.limbs])
        for limb, command in zip(self.limbs, np.split(action, ends[:-1]), strict=True):
            limb.do(command)


def drafted(folder, kinds, form, seed):
    """A source of `named` or `unnamed` columns as `lbm init` drafts it, or of one `plain` vector."""
    episodes = []
    for episode in range(6):
        robot = Robot(kinds, np.random.default_rng([seed, episode]))
        places = [(robot.place, robot.do(action))[0] for action in robot.plan]
        episodes.append({"action": robot.plan, "observation/state": np.array(places)})
    names = {part: [name for kind in kinds for name in KINDS[kind][n]] for n, part in enumerate(("action", "state"))}
    write_numbers(folder / "data", episodes, RATE_HZ, **names if form == "named" else {})
    if form in ("named", "unnamed"):
        write_draft(folder / "data", folder / "robot.yaml")
    else:
        field = {"name": "all", "kind": "vector", "size": len(names["action"])}
        action = field | ({"hold": "zero"} if form == "hold: zero" else {})
        robot = {"name": "plain", "rate_hz": RATE_HZ, "state": [field], "action": [action]}
        keys = {"dataset": "./data", "state": "observation/state", "action": "action"}
        toys.write_yaml(folder / "robot.yaml", {"embodiment": robot} | keys)
    return open_source(folder / "robot.yaml")


def drive(source, robot, steps, *, speed=1, fails_after=STEPS):
    """Its policy plays the robot's plan. Returns the robot's place after each step, and whether it was held."""
    described = source.embodiment.describe() | {"chunk_steps": 16, "history_steps": []}
    described["action"] = describe_actions(source.embodiment, source.envelope)

    def infer(observation, name, seed, prefix):
        if robot.steps > fails_after:
            raise LbmError("the server is gone")
        return {"actions": robot.plan[round(robot.steps * speed) :][:16]}

    policy = types.SimpleNamespace(describe=lambda name: described, infer=infer)
    executor = SimulatedExecutor(policy, "", speed=speed, latency=0, naive=False, seed=0)
    places, held = [], []
    for robot.steps in range(steps):
        state = {name: robot.place[columns] for name, columns in source.embodiment.state_columns.items()}
        robot.do(executor.step({"state": state}))
        assert not executor.limited
        places.append(robot.place)
        held.append(bool(executor.holding))
    return np.array(places), np.array(held)


@settings(max_examples=25)
@given(
    kinds=st.lists(st.sampled_from(list(KINDS)), min_size=1, unique=True),
    form=st.sampled_from(["named", "unnamed", "plain"]),
    seed=st.integers(0, 1000),
    fails_after=st.integers(0, 40),
)
@example(list(KINDS), "named", 0, 20)
@example(list(KINDS), "unnamed", 0, 20)
@example(list(KINDS), "plain", 0, 20)
@example(["pose_step", "gripper"], "hold: zero", 0, 20)
def test_a_hold_moves_nothing(kinds, form, seed, fails_after):
    with tempfile.TemporaryDirectory() as folder:
        source = drafted(Path(folder), kinds, form, seed)
        robot = Robot(kinds, np.random.default_rng([seed, 1]))
        places, held = drive(source, robot, 60, fails_after=fails_after)
        before = held.argmax() - 1
        assert 0 < before < 50
        assert np.abs(places[before:] - places[before]).max() < 1e-5

        # Training holds still after an episode's end in the same way.
        robot = Robot(kinds, np.random.default_rng([seed, 0]))
        chunk = source.chunks(np.array([0]), STEPS + 5).actions[0]
        places = np.array([(robot.do(action), robot.place)[1] for action in chunk])
        assert np.abs(places[STEPS:] - places[STEPS]).max() < 1e-5


@pytest.mark.parametrize("form", ["named", "unnamed", "plain"])
@pytest.mark.parametrize("speed", [1, 2])
def test_any_speed_and_the_smoothing_keep_each_step_flag_and_grip(tmp_path, form, speed):
    kinds = ["flag", "gripper", "step", "velocity", "target"]
    source = drafted(tmp_path, kinds, form, 0)
    robot, expected = (Robot(kinds, np.random.default_rng([0, 1])) for _ in range(2))
    places, held = drive(source, robot, 60 // speed, speed=speed)
    for action in expected.plan[:60]:
        expected.do(action)
    assert not held.any()
    assert set(places[:, 1]) == {-1, 1}
    np.testing.assert_allclose(robot.place[:6], expected.place[:6], atol=1e-5)
    np.testing.assert_allclose(robot.place[6:], expected.place[6:], atol=0.02)


def recorded(folder, make, **names):
    episodes = [make(np.random.default_rng(seed)) for seed in range(10)]
    return write_numbers(
        folder / "data", [{"action": a, "observation/state": s} for a, s in episodes], RATE_HZ, **names
    )


def described(source, envelope=True):
    robot = source.embodiment
    actions = describe_actions(robot, source.envelope if envelope else None)
    return ClientRobot.of(robot.describe() | {"chunk_steps": 16, "history_steps": [], "action": actions})


def plain(folder, size, **field):
    whole = {"name": "all", "kind": "vector", "size": size}
    robot = {"name": "plain", "rate_hz": RATE_HZ, "state": [whole | {"name": "sensed"}], "action": [whole | field]}
    keys = {"dataset": "./data", "state": "observation/state", "action": "action"}
    return open_source(toys.write_yaml(folder / "plain.yaml", {"embodiment": robot} | keys))


def velocity(kind, rng):
    """Returns the commands and the state."""
    time = np.arange(STEPS)[:, None]
    if kind == "wheels":
        commands = np.minimum(1, np.minimum(time, time[::-1]) / 10) * (0.4 + 0.2 * wander(rng, 2, STEPS))
        return commands, trailing(commands)
    commands = np.full((STEPS, 1), 0.3) if kind == "cruise" else 1.0 * (np.abs(time - rng.integers(35, 45)) < 15)
    return commands, wander(rng, 1, STEPS)


def grip(rng):
    return 1.0 * (np.abs(np.arange(STEPS)[:, None] - rng.integers(25, 35)) > 15)


@pytest.mark.parametrize("kind", VELOCITIES)
@pytest.mark.parametrize("form", ["named", "unnamed", "plain"])
def test_what_may_be_a_velocity_is_refused_until_it_is_declared(tmp_path, kind, form):
    names = dict(zip(("action", "state"), VELOCITIES[kind], strict=True))
    size = len(names["action"])
    write_draft(
        recorded(tmp_path, lambda rng: velocity(kind, rng), **names if form == "named" else {}), tmp_path / "r.yaml"
    )
    source = plain(tmp_path, size) if form == "plain" else open_source(tmp_path / "r.yaml")
    with pytest.raises(LbmError, match="give that field a `motion`"):
        described(source).check_motions()
    declared = described(plain(tmp_path, size, motion="velocity"))
    declared.check_motions()
    assert not hold_still(declared, np.full(size, 0.3), {}).any()


@pytest.mark.parametrize("keys", [{"hold": "zero"}, {"motion": "step"}, {"motion": "velocity"}])
def test_declaring_a_whole_vector_stops_the_wheels_and_keeps_the_grip(tmp_path, keys):
    def make(rng):
        commands = np.hstack([velocity("wheels", rng)[0], grip(rng)])
        return commands, trailing(commands) * [1, 1, 0.08]

    recorded(tmp_path, make)
    source = plain(tmp_path, 3, **keys)
    # A released policy has no record of its data, and a `motion` may be meant for an on-off motor too.
    with pytest.raises(LbmError, match="a list with one for each value"):
        described(source, envelope="motion" in keys).check_motions()
    if "motion" in keys:
        source = plain(tmp_path, 3, motion=[keys["motion"]] * 2 + ["switch"])
    assert hold_still(described(source), np.array([0.4, 0.4, 1]), {}).tolist() == [0, 0, 1]


@pytest.mark.parametrize("names", [[], ["motor_0", "motor_1"]])
def test_a_hold_keeps_pressing_on_what_an_unnamed_finger_grasps(tmp_path, names):
    def make(rng):
        finger = np.clip(np.abs(np.arange(STEPS)[:, None] - rng.integers(38, 43)) / 8 - 1.5, 0, 1)
        commands = np.hstack([wander(rng, 1, STEPS), finger])
        return commands, np.maximum(trailing(commands), [-9, 0.3])

    write_draft(recorded(tmp_path, make, **{"action": names, "state": names} if names else {}), tmp_path / "r.yaml")
    held = hold_still(described(open_source(tmp_path / "r.yaml")), np.array([0.2, 0]), {"state": [0.2, 0.3]})
    assert held.tolist() == [0.2, 0]


def test_a_torque_is_never_held_at_a_position(tmp_path):
    def make(rng):
        angles = wander(rng, 2, STEPS)
        return np.sin(angles), angles

    data = recorded(tmp_path, make, action=["j1_torque", "j2_torque"], state=["j1_pos", "j2_pos"])
    write_draft(data, tmp_path / "r.yaml")
    (field,) = open_source(tmp_path / "r.yaml").embodiment.action
    assert (field.relative_to, field.hold) == (None, None)


def test_joints_that_no_state_follows_are_not_taken_for_targets(tmp_path):
    names = ["joint_1.pos", "joint_2.pos"]
    data = recorded(tmp_path, lambda rng: (0.05 * wander(rng, 2, STEPS), wander(rng, 2, STEPS)), action=names)
    write_draft(data, tmp_path / "r.yaml")
    for source in (open_source(tmp_path / "r.yaml"), plain(tmp_path, 2, kind="joints")):
        with pytest.raises(LbmError, match="does not know how"):
            described(source).check_motions()


def test_the_server_limits_a_jump_within_a_chunk_and_a_value_out_of_range(tmp_path):
    source = drafted(tmp_path, ["target"], "named", 0)
    robot = described(source)
    chunk = source.chunks(np.array([10]), 8).actions[0]
    state = {"left_arm": chunk[0] - 0.6}  # The robot trails its commands.
    np.testing.assert_array_equal(limit_chunk(robot, chunk, state, 0), chunk)
    limits = robot.parts[0].default_limits
    assert limit_chunk(robot, chunk + 400, state, 0).max(axis=0) == pytest.approx(limits["high"])
    chunk[1:, 0] += 1
    assert np.diff(limit_chunk(robot, chunk, state, 0)[:2, 0]) == pytest.approx(limits["step"][0])


@pytest.mark.parametrize(
    ("name", "quantity"), [("linear.x", "velocity"), ("cmd_angular_z", "velocity"), ("linear_rail_x", None)]
)
def test_only_a_twists_own_names_mean_a_velocity(name, quantity):
    assert read_label(name).quantity == quantity
