import re

import numpy as np
import pytest

from lbm_jax import EpisodeWriter, LbmError, open_dataset
from lbm_jax.data.datasets import encoding
from lbm_jax.data.datasets import writer as appender
from lbm_jax.data.datasets.rlds import tfrecord
from tests.support import toys


def episode(number=0, steps=3):
    rng = np.random.default_rng(number)
    return {
        "observation/front": rng.integers(256, size=(steps, 6, 8, 3), dtype=np.uint8),
        "observation/grid": rng.integers(-9, 9, (steps, 2, 2), np.int16),
        "action": np.full((steps, 2), number + 0.5),
        "touching": np.arange(steps) == 1,
        "language_instruction": "saisis la tasse à café",
        "phase": [f"phase {step}" for step in range(steps)],
    }


def write(folder, numbers, split="train"):
    with EpisodeWriter(folder, split) as writer:
        for number in numbers:
            writer.add(episode(number))
    return writer.episodes


def stored(folder, split="train"):
    return [int(each["action"][0, 0]) for each in open_dataset(folder, split)]


def test_what_is_added_is_read_back(tmp_path):
    steps = episode(steps=4) | {"is_terminal": np.zeros(4, bool)}
    with EpisodeWriter(str(tmp_path / "mes données")) as writer:
        writer.add(steps, {"about/operator": "Zoë", "success": True, "goal": [0.5, 2]})
    (read,) = open_dataset(tmp_path / "mes données")
    for key, values in (steps | {"language_instruction": [steps["language_instruction"]] * 4}).items():
        np.testing.assert_array_equal(read[key], values, key)
    assert [read[key].dtype for key in ("observation/grid", "action", "touching")] == [np.int16, np.float32, bool]
    assert read["is_last"].tolist() == [False, False, False, True]
    np.testing.assert_equal(read.metadata, {"about/operator": "Zoë", "success": True, "goal": [0.5, 2]})


def test_reopening_appends_to_each_split(tmp_path):
    assert [write(tmp_path, [0], "val"), write(tmp_path, [1, 2]), write(tmp_path, []), write(tmp_path, [3])] == [
        1,
        2,
        2,
        3,
    ]
    assert (stored(tmp_path), stored(tmp_path, "val")) == ([1, 2, 3], [0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": np.zeros((4, 2))}, "'action' has 4 steps, and 'observation/front' has 3"),
        ({"action": np.zeros((3, 5))}, "'action' is float32 [5], and was float32 [2]"),
        ({"action": [[1], [1, 2], [3]]}, "'action' is not one array"),
        ({"action": 1.0}, "'action' is a single value"),
        ({"action": ...}, "'action' is absent"),
        ({"reward": np.zeros(3)}, "'reward' is new"),
        ({"touching": np.full(3, 0.5)}, "'touching' is float32 [], and was bool []"),
        ({"phase": ["a", None, "c"]}, "'phase' holds values that are empty"),
        ({"phase": [b"\xff\xd8"] * 3}, "not UTF-8 text"),
        ({"observation/front": np.zeros((3, 7, 8, 3), np.uint8)}, "is uint8 [7, 8, 3], and was uint8 [6, 8, 3]"),
        ({"observation/front": np.zeros((3, 64, 64, 3), np.float32)}, "Give images as uint8 [steps, height, width, 3]"),
        ({"wrist": {"left": np.zeros(3)}}, "Flatten it"),
        ({"observation": np.zeros(3)}, "'observation' clashes with 'observation/front'"),
        ({"is_last/x": np.zeros(3)}, "'is_last' clashes with 'is_last/x'"),
        ({"is_last": np.zeros((3, 2))}, "one bool a step"),
        ({"left hand": np.zeros(3)}, "'left hand' is not a valid key"),
        ({3: np.zeros(3)}, "3 is not a valid key"),
        (episode(steps=0), "has no steps"),
    ],
)
def test_a_bad_episode_is_refused_and_the_writer_goes_on(tmp_path, changes, message):
    write(tmp_path, [0])
    with EpisodeWriter(tmp_path) as writer:
        with pytest.raises(LbmError, match=f"episode 1.*{re.escape(message)}"):
            writer.add({key: value for key, value in (episode() | changes).items() if value is not ...})
        writer.add(episode(1))
    assert stored(tmp_path) == [0, 1]


def test_mistakes_in_using_the_writer(tmp_path):
    with pytest.raises(LbmError, match="no split named"):
        EpisodeWriter(tmp_path, "../up")
    with pytest.raises(LbmError, match="Choose from: jpeg, png"):
        EpisodeWriter(tmp_path, images="gif")
    with pytest.raises(LbmError, match="not open"):
        EpisodeWriter(tmp_path).add(episode())
    with EpisodeWriter(tmp_path / "a") as writer, pytest.raises(LbmError, match="clashes with 'steps'"):
        writer.add(episode(), {"steps": 3})
    toys.write_dataset(tmp_path / "toy", toys.random_episodes(toys.ARM))
    for folder in (tmp_path, tmp_path / "toy"):
        with pytest.raises(LbmError, match="already holds other files"):
            write(folder, [0])


def test_an_episode_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_EPISODE_BYTES", 2000)
    with EpisodeWriter(tmp_path) as writer:
        writer.add(episode())
        with pytest.raises(LbmError, match="'observation/front' passes the limit"):
            writer.add(episode(steps=20))


def test_shards_are_cut_by_size(tmp_path, monkeypatch):
    monkeypatch.setattr(appender, "BYTES_PER_SHARD", 1500)
    write(tmp_path, range(5))
    assert len(list(tmp_path.glob("*.tfrecord-*"))) == 3
    assert stored(tmp_path) == list(range(5))


@pytest.mark.parametrize("before", [[], [0, 1]])
def test_ctrl_c_in_the_middle_of_a_record_keeps_the_whole_ones(tmp_path, monkeypatch, before):
    def interrupt(file, record):
        file.write(record[:99])
        raise KeyboardInterrupt

    with EpisodeWriter(tmp_path) as writer, monkeypatch.context() as patch:
        for number in before:
            writer.add(episode(number))
        patch.setattr(tfrecord, "write_record", interrupt)
        with pytest.raises(KeyboardInterrupt):
            writer.add(episode(7))
    assert len(list(tmp_path.glob("*tfrecord*"))) == bool(before)
    write(tmp_path, [2])
    assert stored(tmp_path) == [*before, 2]


def test_an_exception_in_the_block_keeps_what_was_added(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write(tmp_path, (2 // number for number in (2, 1, 0)))
    assert stored(tmp_path) == [1, 2]


def test_a_second_writer_is_refused_until_the_first_is_closed(tmp_path):
    with EpisodeWriter(tmp_path) as first:
        first.add(episode(0))
        with pytest.raises(LbmError, match="open in another writer"):
            write(tmp_path, [1], "val")
        with pytest.raises(LbmError, match="open in another writer"):
            toys.write_dataset(tmp_path, toys.random_episodes(toys.ARM))
    write(tmp_path, [2])
    assert stored(tmp_path) == [0, 2]
