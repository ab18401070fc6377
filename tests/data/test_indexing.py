import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from lbm_jax import LbmError, open_dataset
from lbm_jax.cli.main import main
from lbm_jax.data.datasets import index
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import open_source
from lbm_jax.robot.codec import CodecSettings
from tests.support import toys


@pytest.fixture
def indexed(monkeypatch):
    """The names of the shards that this process reads to index."""
    names, index_shard = [], index._index_shard

    def counted(split, shard, folder):
        index_shard(split, shard, folder)
        names.append(shard.path.name[-1])

    monkeypatch.setattr(index, "_index_shard", counted)
    return names


def cut(shard):
    shard.write_bytes(shard.read_bytes()[:-9])


def corrupt(shard):
    """With its size and its time of modification as they were."""
    before, content = shard.stat(), bytearray(shard.read_bytes())
    content[300] ^= 1
    shard.write_bytes(content)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
@pytest.mark.parametrize("damage", [cut, corrupt, os.unlink])
def test_a_damaged_shard_stops_inspect_and_train_even_after_indexing(tmp_path, capsys, kind, damage):
    mixture, dataset = toys.write_mixture(tmp_path), tmp_path / "rover data"
    if kind == "array_record":
        toys.to_array_record(dataset)
    open_mixture(str(mixture))
    damage(shard := dataset / f"toy-train.{kind}-00001")
    for command in (
        ["data", "inspect", dataset],
        ["train", "tiny", "--workdir", tmp_path / "run", f"--config.mixture={mixture}"],
    ):
        assert main(list(map(str, command))) == 2
        assert f"lbm: The shard {shard} " in capsys.readouterr().err


def test_inspect_counts_and_spares_training_the_reading(tmp_path, capsys, indexed):
    path = toys.write_source(tmp_path, toys.ARM)
    assert main(["data", "inspect", str(tmp_path / "arm data"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["splits"]["train"]["episodes"], report["splits"]["train"]["frames"]) == (5, sum(toys.LENGTHS))
    assert report["features"]["front"]["shape"] == [12, 20, 3]
    open_source(path)
    assert indexed == ["0", "1", "2"]


def test_indexing_goes_on_from_the_shards_that_it_finished(tmp_path, indexed):
    path, shard = toys.write_source(tmp_path, toys.ARM), tmp_path / "arm data/toy-train.tfrecord-00002"
    whole = shard.read_bytes()
    cut(shard)
    with pytest.raises(LbmError, match="cut short"):
        open_source(path)
    shard.write_bytes(whole)
    assert open_source(path).index.episode_starts[-1] == sum(toys.LENGTHS)
    assert indexed == ["0", "1", "2"]


def test_processes_that_start_together_read_each_shard_once(tmp_path):
    path = toys.write_source(tmp_path, toys.ARM, toys.random_episodes(toys.ARM, [3] * 16))
    code = """
import pathlib, sys, time
from lbm_jax.data.datasets import index as indexing
from lbm_jax.data.sources import source as frames
index = indexing._index_shard
indexing._index_shard = lambda *arguments: (time.sleep(0.1), index(*arguments), print(arguments[1].first))
print("ready", flush=True), input()
assert frames.open_source(pathlib.Path(sys.argv[1])).index.episode_starts[-1] == 48
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", code, path], **pipes) for _ in range(3)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
    for process in processes:
        print(file=process.stdin, flush=True)
    read = [int(first) for process in processes for first in process.communicate()[0].split()]
    assert [process.returncode for process in processes] == [0] * 3
    assert sorted(read) == list(range(0, 16, 2))


def test_workers_build_the_same_index(tmp_path, monkeypatch, indexed):
    monkeypatch.setattr(index, "_BYTES_PER_WORKER", 1)
    monkeypatch.setattr(index, "usable_cores", lambda: 2)
    found = toys.images(toys.open_source(tmp_path), range(sum(toys.LENGTHS)))["front"]
    np.testing.assert_array_equal(found, np.concatenate([each["front"] for each in toys.random_episodes(toys.ARM)]))
    assert not indexed


def test_a_partial_download_keeps_each_episode_on_its_side(tmp_path, capsys):
    path = toys.write_source(tmp_path, toys.ARM, held_out=0.3, exclude=[4])
    (tmp_path / "arm data/toy-train.tfrecord-00000").unlink()
    with pytest.raises(LbmError, match=r"00000 is missing.*--partial"):
        open_source(path)
    source = open_source(path, Access(partial=True))
    assert "using 3 of 5 episodes" in capsys.readouterr().err
    assert (source.frame_count("training"), source.frame_count("held_out")) == toys.LENGTHS[2:4]
    assert [each.metadata["number"] for each in open_dataset(tmp_path / "arm data", partial=True)] == [2, 3, 4]


def test_statistics_follow_the_data_the_mapping_and_the_filters(tmp_path):
    def centre():
        mixture = open_mixture(str(tmp_path / "mixture.yaml"))
        return fit_codec(mixture, CodecSettings(horizon=4, image_size=8)).statistics["arm"].state.centre[0]

    toys.write_mixture(tmp_path)
    path, first = tmp_path / "arm.yaml", centre()
    toys.change_source(path, state={"hand": {"key": "observation/state", "scale": [2, 1, 1, 1, 1, 1]}})
    assert centre() == pytest.approx(2 * first)
    episodes = toys.random_episodes(toys.ARM)
    for episode in episodes:
        episode["observation/state"][:, 0] += 5
    for shard in toys.write_dataset(tmp_path / "other", episodes).glob("*.tfrecord-*"):
        (tmp_path / "arm data" / shard.name).write_bytes(shard.read_bytes())
    assert centre() == pytest.approx(2 * (first + 5))
    toys.change_source(path, exclude=[1, 3, 4])
    assert centre() == pytest.approx(np.percentile(2 * episodes[2]["observation/state"][:, 0], [2, 98]).mean())


def test_opening_an_index_allocates_far_less_than_it_holds(tmp_path):
    robot = toys.ARM | {"cameras": []}
    path = toys.write_source(tmp_path, robot, toys.random_episodes(robot, [50_000] * 4), drop_idle={})
    open_source(path)
    tracemalloc.start()
    source = open_source(path)
    source.chunks(source.draw("training", 8, np.random.default_rng(0)), 4), toys.instructions(source, [0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 200_000  # No column is narrower than four bytes a frame.
