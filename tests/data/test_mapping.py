"""Each kind of conversion, against values worked out by hand."""

import sys

import numpy as np
import pytest

from lbm_jax import LbmError
from tests.support import toys

HALF = np.sqrt(0.5)
GRIPPER = {"kind": "gripper", "open": 1, "closed": 0}
POSE = {"kind": "pose", "rotation": "rows"}
QUARTER_TURN_ABOUT_Z = [1, 2, 3, 0, -1, 0, 1, 0, 0]


def open_one(folder, field, mapping, episodes, rate=10, **changes):
    robot = {"name": "one", "rate_hz": rate, "cameras": [], "action": [{"name": "x"} | field]}
    stored = [{key: np.array(values, np.float32) for key, values in episode.items()} for episode in episodes]
    keys = {"state": {}, "language": [], "held_out": 0, "action": {"x": {"key": "a"} | mapping}}
    return toys.open_source(folder, robot, stored, **keys | changes)


def actions(source):
    return source.chunks(np.arange(source.index.episode_starts[-1]), 1).actions[:, 0]


@pytest.mark.parametrize(
    ("field", "mapping", "stored", "expected"),
    [
        (POSE, {"rotation": "euler_xyz"}, [1, 2, 3, 0, 0, np.pi / 2], QUARTER_TURN_ABOUT_Z),
        (POSE, {"rotation": "euler_zxy"}, [1, 2, 3, np.pi / 2, 0, 0], QUARTER_TURN_ABOUT_Z),
        # Roll, then yaw about the fixed z: x goes to y, y to z, and z to x.
        (POSE, {"rotation": "euler_xyz"}, [0, 0, 0, np.pi / 2, 0, np.pi / 2], [0, 0, 0, 0, 0, 1, 1, 0, 0]),
        # About z, then about the fixed x: x goes to z, y to -x, and z to -y.
        (POSE, {"rotation": "euler_zxy"}, [0, 0, 0, np.pi / 2, np.pi / 2, 0], [0, 0, 0, 0, -1, 0, 0, 0, -1]),
        (POSE, {"rotation": "rotvec"}, [1, 2, 3, 0, 0, np.pi / 2], QUARTER_TURN_ABOUT_Z),
        (POSE, {"rotation": "quat_xyzw"}, [1, 2, 3, 0, 0, HALF, HALF], QUARTER_TURN_ABOUT_Z),
        (POSE, {"rotation": "quat_wxyz"}, [1, 2, 3, HALF, 0, 0, HALF], QUARTER_TURN_ABOUT_Z),
        (
            POSE,
            {"columns": [12, 13, 14, 0, 4, 8, 1, 5, 9]},
            [0, 1, 0, 0, -1, 0, 0, 0, 0, 0, 1, 0, 1, 2, 3, 1],
            QUARTER_TURN_ABOUT_Z,
        ),
        (
            POSE,
            {"rotation": "euler_xyz", "scale": [1e-3] * 3 + [np.pi / 180] * 3},
            [1000, 2000, 3000, 0, 0, 90],
            QUARTER_TURN_ABOUT_Z,
        ),
        ({"kind": "delta_pose"}, {"columns": [1, 0, None, None, None, None]}, [5, 7], [7, 5, 0, 0, 0, 0]),
        (GRIPPER, {"open": 0.08, "closed": 0}, [0.02], [0.25]),
        (GRIPPER, {"clip": [0, 1], "open": 0, "closed": 1}, [-1], [1]),
        ({"kind": "joints", "size": 2}, {"wrap": {1: [0, 360]}}, [-179, -179], [-179, 181]),
    ],
)
def test_one_step(tmp_path, field, mapping, stored, expected):
    np.testing.assert_allclose(actions(open_one(tmp_path, field, mapping, [{"a": [stored]}])), [expected], atol=1e-5)


def test_features_are_joined_and_shifted_within_their_episode(tmp_path):
    episodes = [{"a": [[1, 2], [3, 4]], "b": [5, 6]}, {"a": [[7, 8]], "b": [9]}]
    source = open_one(
        tmp_path, {"kind": "vector", "size": 2}, {"key": ["a", "b"], "slice": [1, 3], "shift": 1}, episodes
    )
    assert actions(source).tolist() == [[4, 6], [4, 6], [8, 9]]


def test_a_relative_gripper_stays_as_commanded(tmp_path):
    commands = [[0, 1, 0.05, 0, -1, 0], [0, -0.5, 0], [0, 0]]
    source = open_one(
        tmp_path, GRIPPER, {"relative": True, "open": -1, "closed": 1}, [{"a": each} for each in commands]
    )
    assert actions(source).ravel().tolist() == [1, 0, 0, 0, 1, 1, 0, 1, 1, 1, 1]


def test_a_slower_source_is_interpolated_the_short_way_round(tmp_path):
    poses = [[0, 0, 0, 0, 0, np.radians(170)], [3, 0, 0, 0, 0, np.radians(-160)]]
    source = open_one(tmp_path, {"kind": "pose", "rotation": "euler_xyz"}, {}, [{"a": poses}], rate=30, rate_hz=10)
    _, (chunk,), (recorded,) = source.chunks(np.array([0]), 5)
    np.testing.assert_allclose(chunk[:, 0], [0, 1, 2, 3, 3], atol=1e-4)
    np.testing.assert_allclose(np.degrees(chunk[:, 5]) % 360, [170, 180, 190, 200, 200], atol=1e-2)
    assert recorded.tolist() == [True] * 4 + [False]


def test_another_rate_keeps_a_grippers_commands_and_refuses_steps(tmp_path):
    source = open_one(tmp_path / "a", GRIPPER, {}, [{"a": [1, 0]}], rate=30, rate_hz=10)
    assert source.chunks(np.array([0]), 4).actions.ravel().tolist() == [1, 1, 1, 0]
    with pytest.raises(LbmError, match="rate_hz: 'x' is a step"):
        open_one(tmp_path / "b", {"kind": "delta_pose"}, {}, [{"a": [[0] * 6]}], rate=30, rate_hz=10)


@pytest.mark.parametrize(("rotation", "stored"), [("quat_xyzw", [np.nan] * 7), ("rows", [0] * 9)])
def test_what_is_no_rotation_names_the_episode(tmp_path, rotation, stored):
    with pytest.raises(LbmError, match="episode 0"):
        actions(open_one(tmp_path, {"kind": "delta_pose"}, {"rotation": rotation}, [{"a": [stored]}]))


def test_a_transform_is_run_again_when_its_file_changes(tmp_path):
    code = tmp_path / "my steps.py"
    code.write_text("def total(episode):\n    return {'b': episode['a'].cumsum()}\n")
    episodes = [{"a": [1, 2]}, {"a": [3]}]
    source = open_one(tmp_path, {"kind": "vector", "size": 1}, {"key": "b"}, episodes, transform="my steps.py:total")
    assert actions(source).ravel().tolist() == [1, 3, 3]
    code.write_text("def total(episode):\n    return {'b': -episode['a']}\n")
    assert actions(toys.change_source(source.path)).ravel().tolist() == [-1, -2, -3]
    for body, message in (("episode['c']", "line 2: KeyError"), ("{'b': [1]}", "a row for each step")):
        code.write_text(f"def total(episode):\n    return {body}\n")
        with pytest.raises(LbmError, match=f"transform: .*{message}"):
            toys.change_source(source.path)


def test_a_transform_is_run_again_when_a_module_that_it_imports_changes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "steps.py").write_text("import numpy, gains\ndef scale(e):\n    return {'b': gains.GAIN * e['a']}\n")
    (tmp_path / "gains.py").write_text("GAIN = 2")
    source = open_one(
        tmp_path, {"kind": "vector", "size": 1}, {"key": "b"}, [{"a": [1, 2]}], transform="steps.py:scale"
    )
    assert actions(source).ravel().tolist() == [2, 4]
    (tmp_path / "gains.py").write_text("GAIN = -3")
    monkeypatch.delitem(sys.modules, "gains")
    assert actions(toys.change_source(source.path)).ravel().tolist() == [-3, -6]


def test_instructions_come_from_any_text_and_else_from_the_source(tmp_path):
    def coded(text):
        return np.array([list(text.encode().ljust(512, b"\0"))], np.int32)

    texts = [("wipe", "nettoyé"), (" ", "push"), ("", "")]
    episodes = [{"action": np.zeros((1, 7), "f"), "one": [one], "two": coded(two)} for one, two in texts]
    robot = {"name": "arm", "rate_hz": 3, "cameras": [], "action": [{"name": "x", "kind": "vector", "size": 7}]}
    source = toys.open_source(tmp_path, robot, episodes, state={}, language=["one", "two"])
    assert [set(toys.instructions(source, [n] * 30)) for n in range(3)] == [{"wipe", "nettoyé"}, {"push"}, {""}]
    source = toys.change_source(source.path, instructions=["tidy", "clear"])
    assert [set(toys.instructions(source, [n] * 30)) for n in (1, 2)] == [{"push"}, {"tidy", "clear"}]
