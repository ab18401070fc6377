"""Bags that the rosbags library writes. Every value is its message's time of receipt, so alignment can be read off."""

import numpy as np
import pytest
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from lbm_jax import open_dataset
from lbm_jax.data.datasets.images import encode_jpeg
from lbm_jax.data.datasets.provenance import read_import_note
from tests.support import toys
from tests.support.lerobot_sets import frame, shown

STORE = get_typestore(Stores.ROS2_HUMBLE)
START = 1_750_000_000 * 10**9
FEATURES = {
    "observation/front": "/front/compressed",
    "observation/wrist": "/wrist",
    "observation/state": "/joint_states",
    "action": {"topic": "/cmd_vel", "field": "linear"},
    "language_instruction": "/task",
}


def message(kind, *values):
    package, _, name = kind.partition("/")
    return STORE.types[f"{package}/msg/{name}"](*values)


def write_bag(path, storage=StoragePlugin.MCAP, silence=(0, 0)):
    """Returns the seconds at which each topic's messages arrive."""
    rng = np.random.default_rng(0)
    header = message("std_msgs/Header", message("builtin_interfaces/Time", 1, 0), "")

    def times(start, rate):
        return np.round(start + np.arange(3 * rate) / rate + rng.uniform(0, 0.4 / rate, 3 * rate), 4)

    def joints(number, time, names):
        values = np.array([time + 10 * "abg".index(name) for name in names])
        return message("sensor_msgs/JointState", header, names, values, np.zeros(0), np.zeros(0))

    def padded_bgr(number, _):
        rows = np.pad((frame(number) * [1, 1, 0]).astype(np.uint8)[..., ::-1].reshape(32, -1), ((0, 0), (0, 8)))
        return message("sensor_msgs/Image", header, 32, 64, "bgr8", 0, 200, rows.ravel())

    def jpeg(number, _):
        return message(
            "sensor_msgs/CompressedImage", header, "jpeg", np.frombuffer(encode_jpeg(frame(number)), np.uint8)
        )

    def twist(_, time):
        return message("geometry_msgs/Twist", *(message("geometry_msgs/Vector3", time, 0.0, z) for z in (1.0, 2.0)))

    commands = times(0.05, 20)
    streams = [
        ("/front/compressed", np.delete(times(0.3, 12), 9), jpeg),
        ("/wrist", times(0, 30), padded_bgr),
        ("/joint_states", times(0, 50), lambda n, time: joints(n, time, ["b", "a"] if n % 2 else ["a", "b"])),
        ("/joint_states", times(0.1, 10), lambda n, time: joints(n, time, ["g"])),
        ("/cmd_vel", commands[(commands < silence[0]) | (commands > silence[1])], twist),
        ("/task", np.array([1.0]), lambda *_: message("std_msgs/String", "wipe the table")),
    ]
    queue = [(time, topic, make(n, time)) for topic, each, make in streams for n, time in enumerate(each.tolist())]
    with Writer(path, version=9, storage_plugin=storage) as writer:
        kinds = {topic: each.__msgtype__ for _, topic, each in queue}
        connections = {topic: writer.add_connection(topic, kind, typestore=STORE) for topic, kind in kinds.items()}
        for time, topic, each in sorted(queue, key=lambda each: each[0]):
            writer.write(connections[topic], START + round(time * 1e9), STORE.serialize_cdr(each, each.__msgtype__))
    return [each for _, each, _ in streams]


def topics(folder, **features):
    content = {"rate_hz": 10, "instruction": "wait", "features": FEATURES | features}
    return f"--topics={toys.write_yaml(folder / 'topics.yaml', content)}"


@pytest.mark.parametrize("storage", list(StoragePlugin))
def test_each_step_takes_the_last_message_that_had_arrived(tmp_path, imports, out, storage):
    front, wrist, arm, gripper, commands, _ = write_bag(tmp_path / "bag", storage)
    assert imports(tmp_path / "bag", topics(tmp_path))["format"] == "rosbag"
    (episode,) = open_dataset(out)
    ticks = np.arange(front[0], min(wrist[-1], arm[-1], gripper[-1], commands[-1]), 0.1) + 1e-9

    def latest(times):
        return np.array([np.flatnonzero(times <= tick)[-1] for tick in ticks])

    assert list(map(shown, episode["observation/front"])) == latest(front).tolist()
    assert 0 in np.diff(latest(front))  # At the dropped message.
    assert list(map(shown, episode["observation/wrist"])) == latest(wrist).tolist()
    assert not episode["observation/wrist"][..., 2].any()
    expected = np.column_stack([arm[latest(arm)], arm[latest(arm)] + 10, gripper[latest(gripper)] + 20])
    np.testing.assert_allclose(episode["observation/state"], expected, rtol=1e-6)
    np.testing.assert_allclose(episode["action"][:, 0], commands[latest(commands)], rtol=1e-6)
    assert episode["language_instruction"].tolist() == ["wait" if tick < 1 else "wipe the table" for tick in ticks]
    note = read_import_note(out)
    assert (note.rate_hz, note.column_names) == (10, {"observation/state": ("a", "b", "g"), "action": ("x", "y", "z")})


def test_a_long_silence_names_its_bag_and_both_remedies_work(tmp_path, imports, refuses, out):
    write_bag(tmp_path / "bags/1")
    write_bag(tmp_path / "bags/2", silence=(1, 2))
    assert "bags/2 has no message on '/cmd_vel' for" in refuses(tmp_path / "bags", topics(tmp_path))
    assert list(imports(tmp_path / "bags", topics(tmp_path), "--skip-missing")["skipped"]) == ["2"]
    patient = FEATURES["action"] | {"max_age_seconds": 2}
    assert "topics" in refuses(tmp_path / "bags", topics(tmp_path, action=patient))  # One import has one file.
    assert imports(tmp_path / "bags", topics(tmp_path, action=patient), f"--out={out}2")["episodes"] == 2


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (None, "Pass --topics FILE, as docs/importing.md shows. It has: /cmd_vel (geometry_msgs/msg/Twist), "),
        ("/cmd_vell", "Did you mean '/cmd_vel'?"),
        ({"topic": "/cmd_vel", "field": "liner"}, "Did you mean 'linear'?"),
        ({"topic": "/cmd_vel", "feild": "linear"}, "Did you mean 'field'?"),
        ({"topic": "/cmd_vel", "joints": ["a"]}, "no JointState"),
        ({"topic": "/joint_states", "joints": ["c"]}, "has no joint 'c'"),
        ({"topic": "/joint_states", "field": "effort"}, "has 0 values of 'effort'"),
    ],
)
def test_a_mistake_in_the_topics_is_named(tmp_path, refuses, action, expected):
    write_bag(tmp_path / "bag")
    assert expected in refuses(
        next(tmp_path.glob("bag/*.mcap")), *([topics(tmp_path, action=action)] if action else [])
    )


def test_a_topic_that_starts_late_loses_no_steps_unasked(tmp_path, imports, refuses, out):
    write_bag(tmp_path / "bag", silence=(0, 2.5))
    assert "lacks '/cmd_vel' for its first 2.5 s" in refuses(tmp_path / "bag", topics(tmp_path))
    imports(tmp_path / "bag", topics(tmp_path, action=FEATURES["action"] | {"initial": [-1, 0, 0]}))
    commands = open_dataset(out)[0]["action"][:, 0]
    assert (commands[:20] == -1).all()
    assert commands[-1] > 2.5
