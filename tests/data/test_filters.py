import json

import numpy as np
import pytest

from lbm_jax import EpisodeWriter, LbmError
from lbm_jax.data.sources import filters, selection
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import open_source
from tests.support import toys

ROBOT = {
    "name": "slider",
    "rate_hz": 2,
    "action": [
        {"name": "speed", "kind": "velocity", "size": 1},
        {"name": "grip", "kind": "gripper", "open": 1, "closed": 0},
    ],
}
# Frames 0 to 11, 12 to 15, and 16 to 19.
SPEEDS = [[0, 0.001, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0], [1] * 4, [0] * 4]
GRIPS = [[1] * 9 + [0] * 3, [1] * 4, [1] * 4]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filters")
    for split, episodes in (("train", range(3)), ("val", [1])):
        with EpisodeWriter(folder / "data", split=split) as writer:
            for n in episodes:
                steps = {"action": np.array([SPEEDS[n], GRIPS[n]], "f").T, "mode": np.arange(len(SPEEDS[n])) % 3}
                steps["reward"] = np.arange(len(SPEEDS[n])) == 3 * n
                writer.add(
                    steps, {"success": n != 1, "path": f"{split}/{'good' if n else 'bad'}#{n}.h5", "task": f"task {n}"}
                )
    toys.write_yaml(folder / "robot.yaml", ROBOT)
    return folder


def open_with(folder, **keys):
    source = {"embodiment": "robot.yaml", "dataset": "./data", "action": "action", "held_out": 0}
    return open_source(toys.write_yaml(folder / "source.yaml", source | keys))


@pytest.mark.parametrize("block", [5, 1000])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"keep_episodes": "success"}, [*range(12), *range(16, 20)]),
        ({"keep_episodes": {"key": "success", "equals": False}}, range(12, 16)),
        ({"keep_episodes": {"key": "path", "contains": "good"}}, range(12, 20)),
        ({"keep_episodes": "reward"}, range(16)),
        ({"keep_frames": {"key": "mode", "at_least": 1, "at_most": 1}}, [1, 4, 7, 10, 13, 17]),
        ({"exclude": [0, 2]}, range(12, 16)),
        ({"stride": 5}, [0, 5, 10, 12, 16, 19]),  # Each first frame, and a phase that moves with the episode.
        # The last second before a move stays, a move of the gripper alone counts, and no episode vanishes.
        ({"drop_idle": {}}, [*range(3, 9), 10, 11, *range(12, 16), 18, 19]),
    ],
)
def test_a_filter_keeps_these_frames_and_counts_the_rest(folder, tmp_path, monkeypatch, block, keys, expected):
    monkeypatch.setenv("LBM_CACHE", str(tmp_path))
    for module in (filters, selection):
        monkeypatch.setattr(module, "BLOCK_FRAMES", block)
    source = open_with(folder, **keys)
    assert toys.kept_frames(source) == list(expected)
    assert source.selection.filtered_frames == {next(iter(keys)): 20 - len(expected)}
    assert np.flatnonzero(source.selection.has(np.arange(20))).tolist() == list(expected)


def test_an_exclusion_file_takes_numbers_and_names_as_editors_save_them(folder):
    listed = folder / "à exclure.txt"
    listed.write_bytes("\ufeff# Dropped it.\r\n0  # And again.\r\n\r\ntrain/good#2.h5\r\n".encode())
    assert toys.kept_frames(open_with(folder, exclude=listed.name)) == [12, 13, 14, 15]
    listed.write_text("good#2.h5")
    with pytest.raises(LbmError, match=r"no episode has the text 'good#2\.h5'"):
        open_with(folder, exclude=listed.name)


def test_a_filter_moves_no_episode_across_the_held_out_split(folder):
    source = open_with(folder, held_out=0.5, exclude=[0])
    assert (toys.kept_frames(source), toys.kept_frames(source, "held_out")) == ([12, 13, 14, 15], [16, 17, 18, 19])


def test_a_datasets_own_split_is_held_out(folder):
    source = open_with(folder, held_out_split="val", exclude=[0], language="task")
    assert (toys.kept_frames(source), toys.kept_frames(source, "held_out")) == ([*range(12, 20)], [*range(20, 24)])
    assert toys.instructions(source, [16, 20]) == ["task 2", "task 1"]


def test_early_frames_are_the_first_that_are_kept(folder):
    source = open_with(folder, drop_idle={}, early_frames={"count": 1, "share": 1})
    assert set(source.draw("training", 50, np.random.default_rng(0))) == {3, 12, 18}


def test_another_copy_of_the_dataset_is_reported_with_both_values(folder, capsys):
    open_with(folder, exclude=[1], expect={"version": "1.0.0", "episodes": 4, "kept_episodes": 2})
    assert "Warning" not in capsys.readouterr().err
    open_with(folder, expect={"version": "2.0.0", "episodes": 9, "kept_episodes": 2})
    warnings = [line.partition("expect.")[2].split() for line in capsys.readouterr().err.splitlines()]
    assert [(each[0], each[2], each[-1]) for each in warnings] == [
        ("version", "2.0.0,", "1.0.0."),
        ("episodes", "9,", "4."),
        ("kept_episodes", "2,", "3."),
    ]


def test_exclusions_follow_the_numbering_of_a_partial_download(tmp_path):
    path, data = toys.write_source(tmp_path, toys.ARM, exclude=[2], held_out=0), tmp_path / "arm data"
    (data / "toy-train.tfrecord-00000").unlink()
    assert open_source(path, Access(partial=True)).selection.episodes("training").tolist() == [1, 2]
    info = json.loads((data / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"][0] = "1"
    (data / "dataset_info.json").write_text(json.dumps(info))
    assert open_source(path, Access(partial=True)).selection.episodes("training").tolist() == [0, 2]
