import shutil

import numpy as np
import pytest

from lbm_jax import LbmError, open_dataset
from lbm_jax.sim import recording


def test_a_continued_recording_equals_one_made_at_once_by_workers(sim_root, tmp_path, monkeypatch):
    continued = shutil.copytree(sim_root / "sim_atlas_mts", tmp_path / "continued")
    counts = recording.record("atlas_mts", "pick_place", 4, continued)
    monkeypatch.setattr(recording, "_EPISODES_PER_WORKER", 2)
    assert recording.record("atlas_mts", "pick_place", 4, tmp_path / "whole") == counts
    assert counts.episodes == 4
    for one, other in zip(open_dataset(continued), open_dataset(tmp_path / "whole"), strict=True):
        np.testing.assert_equal(dict(one), dict(other))
        assert one.metadata["episode_metadata/goal"] in one["language_instruction"][0]


def test_a_folder_with_other_content_is_left_alone(sim_root, tmp_path):
    with pytest.raises(LbmError, match="holds a recording of pick_place on atlas with seed 0"):
        recording.record("atlas", "pick_place", 5, sim_root / "sim_atlas", seed=1)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(LbmError, match="already holds other files"):
        recording.record("atlas", "pick_place", 1, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
