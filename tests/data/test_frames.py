import os

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lbm_jax import LbmError
from tests.support import toys


def joined(robot, key):
    return np.concatenate([episode[key] for episode in toys.random_episodes(robot)])


def test_any_frame_is_read_in_place(tmp_path):
    source = toys.open_source(
        tmp_path, toys.ROVER, cameras={"front": "front", "rear": {"key": "rear", "channels": "bgr"}}
    )
    frames = np.arange(sum(toys.LENGTHS))
    state, actions, _ = source.chunks(frames, 1)
    np.testing.assert_array_equal(state, joined(toys.ROVER, "observation/state"))
    np.testing.assert_array_equal(actions[:, 0], joined(toys.ROVER, "action"))
    images = toys.images(source, frames)
    np.testing.assert_array_equal(images["front"], joined(toys.ROVER, "front"))
    np.testing.assert_array_equal(images["rear"], joined(toys.ROVER, "rear")[..., ::-1])
    assert toys.instructions(source, frames) == [text.strip() for text in joined(toys.ROVER, "words")]


def test_each_field_holds_still_in_its_own_way_past_the_end(tmp_path):
    episode = toys.random_episodes(toys.ROVER)[0]
    _, actions, recorded = toys.open_source(tmp_path, toys.ROVER).chunks(np.array([5]), 4)
    assert recorded.tolist() == [[True, True, False, False]]
    hold = [0, 0, *episode["action"][-1, 2:8], *episode["observation/state"][-1, 6:]]
    np.testing.assert_array_equal(actions[0], [*episode["action"][5:], hold, hold])


def test_a_mapping_converts_units_rotations_and_grippers(tmp_path):
    hand = {"key": "action", "slice": [1, 7], "rotation": "euler_xyz", "scale": [1e-3] * 3 + [1] * 3}
    grip = {"key": "action", "slice": [0, 1], "open": -1, "closed": 1}
    found = toys.open_source(tmp_path, action={"hand": hand, "grip": grip}).chunks(np.array([0]), 1).actions[0, 0]
    stored = joined(toys.ARM, "action")[0]
    turn = Rotation.from_euler("xyz", stored[4:]).as_rotvec()
    np.testing.assert_allclose(found, [*stored[1:4] / 1000, *turn, (1 - stored[0]) / 2], atol=1e-6)


def test_training_never_draws_a_held_out_episode(tmp_path):
    source = toys.open_source(tmp_path, held_out=0.3, early_frames={"count": 1, "share": 0.5})
    training, held_out = (source.draw(subset, 4000, np.random.default_rng(0)) for subset in ("training", "held_out"))
    assert set(held_out) == {*range(7), *range(22, 31)}
    assert set(training) == set(range(41)) - set(held_out)
    assert np.isin(training, [7, 19, 31]).mean() == pytest.approx(0.5 + 0.5 * 3 / 25, abs=0.03)


def test_a_grown_dataset_is_indexed_again(tmp_path):
    before = toys.open_source(tmp_path, held_out=0).frame_count("training")
    assert toys.open_source(tmp_path, held_out=0).frame_count("training") == 2 * before


def test_an_image_that_changed_under_the_index_is_noticed(tmp_path):
    source = toys.open_source(tmp_path)
    shard, offset = source.index.split.shards[0].path, int(source.index.column("front")[0, 0])
    with shard.open("rb+") as file:
        os.pwrite(file.fileno(), b"changed", offset + 100)
    with pytest.raises(LbmError, match=r"00000 has changed"):
        toys.images(source, [0])


def test_nan_in_a_recording_names_the_episode(tmp_path):
    episodes = toys.random_episodes(toys.ARM)
    episodes[1]["action"][4, 0] = np.nan
    with pytest.raises(LbmError, match=r"episode 1 of .*arm data has NaN"):
        toys.open_source(tmp_path, episodes=episodes).chunks(np.array([0, 9]), 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": "absent"}, "dataset: there is no folder .*absent.*--data-root"),
        ({"dataset": "ftp://host/data"}, "dataset: ftp://host/data cannot be read"),
        ({"embodiment": "atlass"}, "Did you mean 'atlas'"),
        ({"cameras": {"frnt": "front"}}, "cameras.frnt: .*Did you mean 'front'"),
        ({"cameras": {"front": "action"}}, "cameras.front: the dataset has no image named 'action'"),
        ({"language": "word"}, "language: .*Did you mean 'words'"),
        ({"state": "action"}, "state: 'action' has 7 values, and the embodiment 6"),
        ({"action": {"hand": {"key": "action", "slice": [0, 6]}}}, "'grip' has no mapping"),
        ({"state": {"hand": {"key": "action", "slice": [2, 8]}}}, "state.hand.slice: the field needs 6"),
        ({"state": {"hand": {"key": "observation/state", "scale": [1, 2]}}}, "state.hand.scale"),
        ({"state": {"hand": {"key": "action", "columns": [0, 1, 2, 3, 4, 7]}}}, "state.hand.columns: .*0 to 6"),
        ({"state": {"hand": {"key": "observation/state", "wrap": {6: [0, 1]}}}}, "state.hand.wrap"),
        ({"keep_episodes": "numbr"}, "keep_episodes.0: .*Did you mean 'number'"),
        ({"keep_frames": {"key": "words", "at_least": 1}}, "keep_frames.0: 'words' is text"),
        ({"keep_episodes": {"key": "number", "equals": "one"}}, "keep_episodes.0: 'number' is a number"),
        ({"keep_episodes": {"key": "number", "equals": 9}}, "no frame is left.*keep_episodes"),
        ({"exclude": [5]}, "exclude: the episodes are 0 to 4"),
        ({"exclude": "absent.txt"}, "exclude: there is no file"),
        ({"transform": "absent.py:fix"}, "transform: there is no .*absent.py"),
    ],
)
def test_a_wrong_mapping_names_the_file_and_key(tmp_path, changes, message):
    with pytest.raises(LbmError, match=rf"arm\.yaml(, line \d+)?: .*{message}"):
        toys.open_source(tmp_path, **changes)
