"""One file with an embodiment and its source: `lbm init`'s draft, its schema, and the mistakes of whoever edits it."""

import json
import re

import jsonschema
import numpy as np
import pytest
import yaml

from lbm_jax import EpisodeWriter, LbmError
from lbm_jax.cli.main import main
from lbm_jax.data.sources.source import open_source
from lbm_jax.io import builtin
from lbm_jax.robot.embodiment import load_embodiment
from schemas.generate import generate
from tests.support import toys

SCHEMA = jsonschema.Draft202012Validator(json.loads(builtin.ROBOT_SCHEMA.read_text()))
ROBOT = """\
embodiment:
  name: arm
  rate_hz: 3
  cameras: [front]
  state:
    - {name: hand, kind: pose, rotation: rotvec}
  action:
    - {name: hand, kind: pose, rotation: rotvec, relative_to: hand}
    - {name: grip, kind: gripper, open: 1, closed: 0}
dataset: ./données
held_out: 2e-1
cameras:
  front: front
state: observation/state
action:
  hand: {key: action, slice: [0, 6]}
  grip: {key: action, slice: [6, 7]}
language: words
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("robot")
    episodes = [each | {"rear_view": each["front"]} for each in toys.random_episodes(toys.ARM)]
    toys.write_dataset(folder / "données", episodes)
    (folder / "données/lbm_import.json").write_text('{"format": "x", "origin": "x", "images": "png", "rate_hz": 3}')
    return folder / "robot.yaml"


@pytest.mark.parametrize(
    ("old", "new", "line", "remedy"),
    [
        ("held_out: 2e-1", "split: trian", 11, "Did you mean 'train'?"),
        ("held_out:", "heldout:", 11, "Did you mean 'held_out'?"),
        ("name: arm", "name: my arm", 2, "as in my_arm."),
        ("  rate_hz:", "  rate:", 3, "Did you mean 'rate_hz'?"),
        ("kind: gripper", "kind: griper", 9, "Did you mean 'gripper'?"),
        ("relative_to: hand", "relative_to: hnad", 8, "Did you mean 'hand'?"),
        ("slice: [6, 7]", "slice: [7, 8]", 17, "Did you mean [6, 7]?"),
        ("slice: [0, 6]", "slice: [0, 5]", 16, "Did you mean [0, 6]?"),
        ("state: observation/state", "state: observation/sate", 14, "Did you mean 'observation/state'?"),
        ("front: front", "front: frnt", 13, "Did you mean 'front'?"),
        ("front: front", "frnt: front", 13, "Did you mean 'front'?"),
        ("cameras: [front]", "cameras: [front, rear]", 4, "Did you mean 'rear_view'?"),
        ("rate_hz: 3", "rate_hz: 5000", 3, "The nearest valid rate is 1000."),
        ("rate_hz: 3", "rate_hz: -3", 3, "above 0, such as 3."),
        ("rate_hz: 3", "rate_hz: 30", 3, "Did you mean 3?"),
        ("language: words", "language: words\nstate: action", 19, "'state' appears twice"),
    ],
)
def test_a_mistake_gets_its_line_and_the_nearest_choice(file, old, new, line, remedy):
    file.write_text(ROBOT.replace(old, new))
    with pytest.raises(LbmError) as error:
        open_source(file)
    assert str(error.value).startswith(f"{file}, line {line}: ")
    assert remedy in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(file, encoding):
    file.write_text(ROBOT)
    expected = open_source(file).spec
    file.write_text(ROBOT, encoding, newline="\r\n")
    assert (open_source(file).spec, expected.held_out) == (expected, 0.2)


def test_stating_the_datas_own_rate_resamples_it(file):
    file.write_text(ROBOT.replace("rate_hz: 3", "rate_hz: 6") + "rate_hz: 3\n")
    assert open_source(file).chunks(np.array([0]), 20).recorded.sum() == 13


def test_the_published_schema_is_current_takes_every_source_and_refuses_mistakes():
    assert builtin.ROBOT_SCHEMA.read_text() == generate(), "Run: python schemas/generate.py"
    for name in builtin.names("source"):
        SCHEMA.validate(json.loads(json.dumps(yaml.safe_load(builtin.find("source", name).read_text()))))
    text = ROBOT.replace("2e-1", "0.2")  # Editors read YAML 1.2, where both are numbers.
    SCHEMA.validate(yaml.safe_load(text))
    for old, new in (("held_out:", "heldout:"), ("kind: gripper", "kind: griper"), ("rate_hz: 3", "rate_hz: 0")):
        assert not SCHEMA.is_valid(yaml.safe_load(text.replace(old, new)))


def draft(dataset, out):
    assert main(["init", str(dataset), f"--out={out}"]) == 0
    SCHEMA.validate(yaml.safe_load(out.read_text()))
    return open_source(out)


def test_a_draft_identifies_what_it_can_and_leaves_out_what_a_robot_lacks(tmp_path):
    time, rng = np.arange(30)[:, None] / 25, np.random.default_rng(0)
    with EpisodeWriter(tmp_path / "my: data #1") as writer:
        for _ in range(3):
            joints = np.sin(time * 3 + rng.uniform(0, 6, 5))
            steps = {"observation/joint_pos": joints, "observation/blob": rng.random((30, 4)), "timestamp": time}
            steps |= {"observation/object_pose": joints, "states": joints, "observation/bad": joints * np.nan}
            steps |= {"action/joint_pos": joints + 0.02, "action/gripper": 80.0 * (time < 0.5), "task": "wave"}
            steps |= {"action/index_finger": time, "mystery": time, "goal_image": np.zeros((30, 8, 8, 3), "u1")}
            writer.add(steps | dict.fromkeys(("observation/on", "observation/cam/left"), np.zeros((30, 8, 8, 3), "u1")))
    source = draft(tmp_path / "my: data #1", out := tmp_path / "files/robot.yaml")
    robot = source.embodiment
    assert (robot.rate_hz, set(robot.cameras), source.spec.language) == (25, {"on", "left"}, ("task",))
    assert {(each.name, each.kind) for each in robot.state} == {("joint_pos", "joints"), ("blob", "vector")}
    actions = {(each.name, each.relative_to, each.open) for each in robot.action}
    assert actions == {("joint_pos", "joint_pos", None), ("gripper", None, 80), ("index_finger", None, None)}
    assert all("# GUESS: " in line for line in out.read_text().splitlines() if line.startswith(("    - ", "  rate_hz")))
    left_out = {"observation/object_pose", "observation/bad", "states", "mystery", "goal_image", "timestamp"}
    assert set(re.findall(r"# Left out (\S+):", out.read_text())) == left_out

    out.write_text("edited")
    assert main(["init", str(tmp_path / "my: data #1"), f"--out={out}"]) == 2
    assert out.read_text() == "edited"


def test_named_columns_split_off_a_gripper_and_their_text_stays_a_comment(tmp_path):
    toys.write_dataset(tmp_path / "arm", episodes := toys.random_episodes(toys.ARM))
    names = ["a\ntransform: evil.py:run", "b", "c", "left gripper", "d", "e", "f"]
    columns = {"action": names, "observation/state": ["d", "e", "f", "gripper", "x", "y"]}
    note = {"format": "x", "origin": "x", "images": "png", "rate_hz": 15, "column_names": columns}
    (tmp_path / "arm/lbm_import.json").write_text(json.dumps(note))
    source = draft(tmp_path / "arm", tmp_path / "robot.yaml")
    assert [(each.kind, each.size) for each in source.embodiment.action] == [
        ("vector", 3),
        ("gripper", 1),
        ("vector", 3),
    ]
    assert [each.hold for each in source.embodiment.action] == [None] * 3  # Equal names do not make equal values.
    assert (source.spec.transform, source.embodiment.rate_hz) == (None, 15)
    np.testing.assert_array_equal(source.chunks(np.array([0]), 7).actions[0], episodes[0]["action"])


def test_a_recording_is_drafted_as_its_stand_in(sim_root, tmp_path):
    source = draft(sim_root / "sim_atlas", tmp_path / "robot.yaml")
    assert source.embodiment.is_same(load_embodiment("atlas"))
    assert "GUESS" not in source.path.read_text()
