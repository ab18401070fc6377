import numpy as np
import pytest

from lbm_jax import EpisodeWriter
from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import open_source
from lbm_jax.io.upgrades import upgrade_part
from tests.support import toys

ROBOT = {"name": "dot", "rate_hz": 10, "state": [], "action": [{"name": "place", "kind": "vector", "size": 1}]}


def write(folder, splits, **keys):
    """Each number stands for one recording, so equal numbers are copies. Their counters differ."""
    for split, recordings in splits.items():
        with EpisodeWriter(folder / "data", split=split) as writer:
            for each in recordings:
                writer.add({"action": np.float32([[each], [each + 0.5]]), "index": np.full(2, writer.episodes)})
    return toys.write_yaml(folder / "dot.yaml", {"embodiment": ROBOT, "dataset": "./data", "action": "action"} | keys)


def sides(path, access=None):
    return sides_of(open_source(path, access))


def sides_of(source):
    firsts = (source.index.episode_starts[source.selection.episodes(each)] for each in ("training", "held_out"))
    return tuple(source.index.column("action")[frames, 0].astype(int).tolist() for frames in firsts)


def test_the_default_holds_out_enough_and_nothing_that_a_smaller_dataset_trained_on(tmp_path):
    trained = set()
    size = 0
    for grown, expected in {1: 0, 2: 1, 10: 2, 40: 8, 90: 18, 91: 10, 180: 18, 206: 11}.items():
        training, held_out = sides(write(tmp_path, {"train": range(size, grown)}))
        assert (len(training), len(held_out)) == (grown - expected, expected)
        if size > 1:  # A lone episode has to be trained on.
            assert not trained & set(held_out)
        trained = set(training)
        size = grown


def test_a_copy_is_on_the_side_of_the_first(tmp_path):
    path = write(tmp_path, {"train": [0, 1, 0, 3, 1, 5, 6, 7, 8, 8]}, held_out=0.25)
    assert sides(path) == ([1, 3, 1, 5, 6, 7], [0, 0, 8, 8])
    released = Access(stored={"dot": upgrade_part({}, "source")})
    assert sides(path, released) == ([1, 0, 3, 5, 6, 7, 8], [0, 1, 8])


@pytest.mark.parametrize(
    ("recordings", "expected"),
    [([0] * 4, ([0] * 4, [])), ([0] * 5 + [1, 2], ([0] * 5 + [2], [1]))],
)
def test_copies_do_not_starve_training(tmp_path, recordings, expected):
    assert sides(write(tmp_path, {"train": recordings})) == expected


def test_a_declared_split_keeps_the_few_episodes_that_training_shares(tmp_path, capsys):
    path = write(tmp_path, {"train": [0, 1, 2, 3, 1, 5], "val": [9, 1]}, held_out_split="val")
    assert sides(path) == ([0, 2, 3, 5], [9, 1])
    assert "2 episodes are unused" in capsys.readouterr().err


def test_splits_that_are_the_same_episodes_are_divided(tmp_path):
    path = write(tmp_path, {"train": range(7), "val": [9, *range(7)[::-1]]}, held_out_split="val")
    assert sides(path) == ([1, 2, 3, 4, 6], [9, 5, 0])


def test_bridges_val_is_really_held_out(rlds_root, tmp_path):
    keys = {"embodiment": "widowx", "state": "observation/state", "action": "action", "held_out_split": "val"}
    source = open_source(toys.write_yaml(tmp_path / "b.yaml", keys | {"dataset": str(rlds_root / "bridge_dataset")}))
    states = source.index.column("observation/state")
    training, held_out = (
        {states[source.index.frames_of(each)].tobytes() for each in source.selection.episodes(subset)}
        for subset in ("training", "held_out")
    )
    assert (len(training), len(held_out), len(training & held_out)) == (20, 5, 0)


def test_no_source_trains_on_what_another_holds_out(tmp_path):
    for name, recordings in {"old": range(5), "new": range(1, 11)}.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name, {"train": recordings}).rename(tmp_path / name / f"{name}.yaml")
    entries = [{"source": f"./{name}/{name}.yaml"} for name in ("old", "new")]
    old, new = open_mixture(str(toys.write_yaml(tmp_path / "both.yaml", {"sources": entries}))).sources
    assert (sides_of(old), sides_of(new)) == (([2, 3, 4], [0]), ([2, 3, 4, 5, 7, 8, 9, 10], [1, 6]))
