import numpy as np
import pytest

from lbm_jax import LbmError, open_dataset
from tests.support import toys

EPISODES = toys.random_episodes(toys.ROVER)


def test_what_was_written_comes_back(tmp_path):
    toys.write_dataset(tmp_path / "1.0.0", EPISODES)
    episodes = open_dataset(tmp_path)
    for number, (found, written) in enumerate(zip(episodes, EPISODES, strict=True)):
        for key, column in written.items():
            np.testing.assert_array_equal(found[key], column)
        assert np.flatnonzero(found["is_last"]).tolist() == [len(found["action"]) - 1]
        assert found.metadata == {"number": number}
    assert [each.metadata["number"] for each in (episodes[-1], *episodes[1:3])] == [4, 1, 2]
    with pytest.raises(KeyError, match="Did you mean 'action'"):
        episodes[0]["actions"]


def test_an_interrupted_writer_keeps_its_finished_shards_and_goes_on(tmp_path):
    def interrupted():
        with toys.open_writer(tmp_path, EPISODES[0]) as writer:
            for episode in EPISODES[:3]:
                toys.add_episode(writer, episode)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert len(open_dataset(tmp_path)) == 2
    toys.write_dataset(tmp_path, EPISODES[2:])
    assert tuple(len(episode["action"]) for episode in open_dataset(tmp_path)) == toys.LENGTHS


def test_mistakes_in_naming_a_dataset(tmp_path):
    with pytest.raises(LbmError, match="does not exist"):
        open_dataset(tmp_path / "absent")
    for version in ("1.0.0", "2.0.0"):
        folder = toys.write_dataset(tmp_path / version, EPISODES)
    with pytest.raises(LbmError, match=r"holds 1\.0\.0, 2\.0\.0"):
        open_dataset(tmp_path)
    with pytest.raises(LbmError, match="Did you mean 'train'"):
        open_dataset(folder, split="trian")
    (folder / "toy-train.tfrecord-00001").unlink()
    with pytest.raises(LbmError, match="00001 is missing"):
        open_dataset(folder)


def test_real_bridge_recordings(rlds_root):
    episodes = open_dataset(rlds_root / "bridge_dataset")
    assert len(episodes) == 25
    assert sum(np.abs(episode["action"]).sum() for episode in episodes) == pytest.approx(204.04919)
    assert episodes[0]["observation/image_0"].dtype == np.uint8
    assert isinstance(episodes[0]["language_instruction"][0], str)
