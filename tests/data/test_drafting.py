"""The fields and the rate that `lbm init` drafts, on real recordings and on made-up ones with real names."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from lbm_jax import LbmError
from lbm_jax.cli.main import main
from lbm_jax.data.sources.source import open_source
from lbm_jax.robot.embodiment import load_embodiment
from tests.support.recordings import trailing, wander, write_numbers


def draft(dataset, out, *flags):
    assert main(["init", str(dataset), f"--out={out}", *flags]) == 0
    return open_source(out)


def summary(fields):
    return [(each.name, each.kind, each.size, each.relative_to, each.motion or each.holds_by) for each in fields]


def numbers_of(folder, out):
    """A LeRobot dataset's first episodes, without their videos."""
    info = json.loads((folder / "meta/info.json").read_text())
    tables = map(pq.read_table, sorted(folder.glob("data/*/*.parquet"))[:8])
    keys = {"action": "action", "observation/state": "observation.state"}
    episodes = [{key: np.array(table[name].to_pylist()) for key, name in keys.items()} for table in tables]
    names = {key.split("/")[-1]: np.ravel(info["features"][name]["names"]).tolist() for key, name in keys.items()}
    return write_numbers(out, episodes, info["fps"], **names)


def test_a_humanoids_named_joints_become_arms_and_hands_and_a_hold_keeps_the_grasp(rlds_root, tmp_path):
    source = draft(numbers_of(rlds_root.parent / "lerobot/g1_bottle", tmp_path / "g1"), tmp_path / "g1.yaml")
    assert summary(source.embodiment.action) == [
        ("left_arm", "joints", 7, "left_arm", "left_arm"),
        ("right_arm", "joints", 7, "right_arm", "right_arm"),
        ("left_hand", "joints", 6, "left_hand", "last"),
        ("right_hand", "joints", 6, "right_hand", "last"),
    ]
    stored = source.index.column("action")[:5]
    np.testing.assert_allclose(source.chunks(np.array([0]), 5).actions[0], stored, atol=1e-6)


def test_joint_velocities_and_a_gripper_are_told_apart(rlds_root, tmp_path):
    source = draft(numbers_of(rlds_root.parent / "lerobot/cr5_banana", tmp_path / "cr5"), tmp_path / "cr5.yaml")
    expected = [("joints_velocity", "velocity", 6, None, "zero"), ("gripper", "gripper", 1, None, "last")]
    assert summary(source.embodiment.action) == expected
    assert [(each.kind, each.units) for each in source.embodiment.state] == [("joints", "rad")]


def test_numbered_motors_are_cut_where_their_values_differ(rlds_root, tmp_path):
    source = draft(numbers_of(rlds_root.parent / "lerobot/gr1_pick_place", tmp_path / "gr1"), tmp_path / "gr1.yaml")
    action = source.embodiment.action
    relative = np.repeat([bool(each.relative_to) for each in action], [each.size for each in action])
    switches = np.repeat([each.motion == "switch" for each in action], [each.size for each in action])
    assert relative[[*range(7), *range(22, 29)]].all()
    assert np.flatnonzero(switches).tolist() == [29, 30, 31, 32, 33]


def test_robomimics_unnamed_columns_are_steps_and_a_gripper_that_opens_below_zero(rlds_root, tmp_path):
    assert main(["data", "import", str(rlds_root.parent / "hdf5/lift_low_dim.hdf5"), f"--out={tmp_path / 'lift'}"]) == 0
    action = draft(tmp_path / "lift", tmp_path / "lift.yaml", "--rate=20").embodiment.action
    assert summary(action[:-1]) == [("action", "vector", 6, None, "zero")]
    assert (action[-1].kind, action[-1].open, action[-1].closed) == ("gripper", -1, 1)


def test_bridge_takes_its_fields_and_rate_from_the_built_in_source_even_in_a_renamed_folder(rlds_root, tmp_path):
    (tmp_path / "copy").symlink_to(rlds_root / "bridge_dataset/1.0.0")
    robot = draft(tmp_path / "copy", tmp_path / "robot.yaml").embodiment
    assert (robot.rate_hz, robot.is_same(load_embodiment("widowx"))) == (5, True)


def test_a_rate_that_nothing_gives_is_required(tmp_path, capsys):
    rng = np.random.default_rng(0)
    episodes = [{"action": (path := wander(rng, 2)), "observation/state": trailing(path)} for _ in range(3)]
    folder = write_numbers(tmp_path / "bridge_dataset", episodes)  # A built-in source has the name, and other features.
    with pytest.raises(LbmError, match=r"robot.yaml, line \d+: embodiment.rate_hz: it is empty. Put in the steps"):
        draft(folder, tmp_path / "robot.yaml")
    assert "fill in rate_hz" in capsys.readouterr().out
    assert draft(folder, tmp_path / "given.yaml", "--rate=12.5").embodiment.rate_hz == 12.5
    noted = write_numbers(tmp_path / "noted", episodes, 30)
    for dataset, rate in ((folder, "0"), (folder, "nan"), (noted, "10")):
        assert main(["init", str(dataset), f"--out={tmp_path / 'none.yaml'}", f"--rate={rate}"]) == 2


@pytest.mark.parametrize(("extra", "sizes"), [("observation/wind", [2, 3, 1]), ("observation/keypoint", [2])])
def test_a_target_is_relative_to_just_the_columns_that_follow_it(tmp_path, extra, sizes):
    rng = np.random.default_rng(0)
    paths = [250 + 200 * wander(rng, 6) for _ in range(4)]
    episodes = [
        {"action": each[:, :2], "observation/state": trailing(each[:, :5]), extra: each[:, 5:]} for each in paths
    ]
    robot = draft(write_numbers(tmp_path / "pusher", episodes, 10), tmp_path / "robot.yaml").embodiment
    assert summary(robot.action) == [("action", "vector", 2, "state", "last")]
    assert sorted(each.size for each in robot.state) == sorted(sizes)


ALOHA = ["waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper"]
SO100 = ["shoulder_pan.pos", "shoulder_lift.pos", "elbow_flex.pos", "wrist_flex.pos", "wrist_roll.pos", "gripper.pos"]


@pytest.mark.parametrize(
    ("names", "fields"),
    [
        (
            [f"{side}_{each}" for side in ("left", "right") for each in ALOHA],
            "left_arm:joints left_gripper:gripper right_arm:joints right_gripper:gripper",
        ),
        (SO100, "arm:joints gripper:gripper"),
        (["x", "y", "z", "roll", "pitch", "yaw", "gripper"], "hand:pose gripper:gripper"),
        (["ee.x", "ee.y", "ee.z", "ee.rx", "ee.ry", "ee.rz"], "eef:vector"),
    ],
)
def test_the_usual_names_give_fields(tmp_path, names, fields):
    rng = np.random.default_rng(0)
    episodes = [{"action": (path := wander(rng, len(names))), "observation/state": trailing(path)} for _ in range(3)]
    robot = draft(
        write_numbers(tmp_path / "arm", episodes, 30, action=names, state=names), tmp_path / "robot.yaml"
    ).embodiment
    for part in (robot.state, robot.action):
        assert " ".join(f"{each.name}:{each.kind}" for each in part) == fields
    assert all(each.relative_to == each.name for each in robot.action if each.kind != "gripper")
