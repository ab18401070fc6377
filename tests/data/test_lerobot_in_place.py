import json
import shutil

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import yaml

from lbm_jax import LbmError, open_dataset
from lbm_jax.cli.main import main
from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import open_source
from lbm_jax.io import buckets, cache, huggingface, storage
from lbm_jax.robot.codec import CodecSettings
from tests.data.importers.conftest import lerobot_set  # noqa: F401
from tests.support import lerobot_sets, toys
from tests.support.lerobot_sets import CAMERA, CODECS, ODDITIES, shown, write_set

VECTOR = [{"name": "counter", "kind": "vector", "size": 2}]
ROBOT = {"name": "counter", "rate_hz": 30, "cameras": ["top"], "state": VECTOR, "action": VECTOR}
SETTINGS = CodecSettings(horizon=4, image_size=16, image_crop=0.9, history=1)


def robot_file(folder, dataset="./set", **changes):
    keys = {"cameras": {"top": "observation/top"}, "state": "observation/state", "action": "action"}
    return toys.write_yaml(folder / "counter.yaml", {"embodiment": ROBOT, "dataset": dataset} | keys | changes)


def check_frames(source, count):
    """Reads the frames singly, in a random order, and all at once."""
    frames = np.random.default_rng(0).permutation(source.index.episode_starts[-1])
    expected = source.index.column("action")[frames, 0].tolist()
    assert len(expected) == count
    assert [shown(read_samples([each])[0]["top"]) for each in source.images(frames)] == expected
    assert [shown(each["top"]) for each in read_samples(source.images(frames))] == expected


def batches_of(path):
    mixture = open_mixture(str(path))
    return Batches(mixture, fit_codec(mixture, SETTINGS), size=8, seed=0)


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    lengths=st.lists(st.integers(4, 30), min_size=2, max_size=4),
    version=st.sampled_from(["v2.0", "v2.1", "v3.0", "v3.0"]),
    oddities=st.sets(st.sampled_from(ODDITIES)),
    codec=st.sampled_from(sorted(CODECS)),
)
def test_each_row_gets_its_own_frame_whatever_the_oddities(tmp_path_factory, lengths, version, oddities, codec):
    folder = tmp_path_factory.mktemp("odd")
    write_set(folder / "set", lengths, version, oddities, codec)
    source = open_source(robot_file(folder, language="language_instruction"))
    check_frames(source, sum(lengths))
    assert toys.instructions(source, [0, sum(lengths) - 1]) == ["count up"] * 2
    assert main(["data", "import", str(folder / "set"), "--out", str(folder / "copy")]) == 0
    imported = [shown(image) for episode in open_dataset(folder / "copy") for image in episode["observation/top"]]
    assert imported == list(range(1, 1 + sum(lengths)))


@pytest.mark.parametrize("name", ["v2.1_video", "v2.1_images", "v3.0_video", "v3.0_images"])
def test_batches_equal_those_of_a_lossless_import(lerobot_set, tmp_path, name):  # noqa: F811
    root = lerobot_set(name)
    assert main(["data", "import", str(root), "--out", str(tmp_path / "copy"), "--images=png"]) == 0
    assert main(["init", str(root), "--out", str(tmp_path / "a.yaml")]) == 0
    toys.write_yaml(tmp_path / "b.yaml", yaml.safe_load((tmp_path / "a.yaml").read_text()) | {"dataset": "./copy"})
    in_place, imported = batches_of(tmp_path / "a.yaml"), batches_of(tmp_path / "b.yaml")
    assert in_place.instructions == imported.instructions
    jax.tree.map(np.testing.assert_array_equal, in_place.training(3), imported.training(3))


def test_cached_frames_change_no_batch_and_keep_to_their_limit(tmp_path):
    write_set(tmp_path / "set")
    batches, size = batches_of(robot_file(tmp_path)), 34 * 16 * 16 * 3
    expected = batches.training(1)
    for steps, limit, count in ((1, size, 0), (9, size - 1, 0), (9, size, 1)):
        before = set((cache.root() / "frames").glob("[!.]*"))
        batches.cache_frames(range(steps), limit)
        assert len(set((cache.root() / "frames").glob("[!.]*")) - before) == count
    shutil.rmtree(tmp_path / "set/videos")  # Nothing is decoded any more.
    (found,) = batches.stream(1, 2, workers=1)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_bad_episode_is_named_and_each_remedy_works(tmp_path, capsys, version):
    root = write_set(tmp_path / "set", version=version, dropped=1)
    with pytest.raises(LbmError, match=r"episode 1 cannot be used.*12 frames for 14 rows. Add \[1\] to 'exclude', or"):
        open_source(robot_file(tmp_path))
    check_frames(open_source(robot_file(tmp_path), Access(partial=True)), 20)
    check_frames(open_source(robot_file(tmp_path, exclude=[1])), 20)
    assert main(["init", str(root), "--out", str(tmp_path / "draft.yaml")]) == 0
    assert "Episode 1 is excluded" in capsys.readouterr().err
    check_frames(open_source(tmp_path / "draft.yaml"), 20)
    assert [main(["data", "inspect", str(root), *flags]) for flags in ([], ["--partial"])] == [2, 0]


def test_a_partial_download_keeps_its_numbers_and_grows(tmp_path):
    video = write_set(tmp_path / "set", version="v2.1") / f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
    video.rename(tmp_path / "later")
    with pytest.raises(LbmError, match=r"episode_000001.mp4 of episode 1 is missing.*--partial"):
        open_source(robot_file(tmp_path))
    source = open_source(robot_file(tmp_path), Access(partial=True))
    assert source.name_frame(9)["episode"] == 2
    (tmp_path / "later").rename(video)
    check_frames(open_source(robot_file(tmp_path)), 34)


def test_a_video_that_changes_after_indexing_is_refused(tmp_path):
    video = write_set(tmp_path / "set") / f"videos/{CAMERA}/chunk-000/file-000.mp4"
    source = open_source(robot_file(tmp_path))
    video.write_bytes(bytes(video.stat().st_size))
    with pytest.raises(LbmError, match="has changed at byte"):
        toys.images(source, [5])


def test_a_black_video_is_an_absent_camera(tmp_path):
    root = write_set(tmp_path / "set", version="v2.1")
    black = [np.zeros((32, 64, 3), np.uint8)] * 14
    lerobot_sets.write_video(root / f"videos/chunk-000/{CAMERA}/episode_000001.mp4", black)
    source = open_source(robot_file(tmp_path))
    assert [len(each) for each in source.real_images(np.arange(34))] == [1] * 9 + [0] * 14 + [1] * 11


def test_it_is_read_from_a_bucket(tmp_path, bucket):
    root = write_set(tmp_path / "set")
    place = storage.location("s3://robots/counting")
    buckets.upload({place / str(path.relative_to(root)): path for path in root.rglob("*") if path.is_file()})
    check_frames(open_source(robot_file(tmp_path, str(place))), 34)


def test_a_draft_of_a_hub_dataset_pins_its_revision(tmp_path, monkeypatch):
    root = write_set(tmp_path / f"datasets--lab--counting/snapshots/{'a' * 40}")
    asked = []
    assert huggingface.is_repository_name("lab/counting")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **keys: asked.append((name, keys)) or root)
    assert main(["init", "hf://datasets/lab/counting", "--out", str(tmp_path / "draft.yaml")]) == 0
    source = open_source(tmp_path / "draft.yaml")
    assert (source.spec.dataset, source.embodiment.name) == (f"hf://datasets/lab/counting@{'a' * 40}", "counting")
    assert asked[-1] == ("lab/counting", {"repo_type": "dataset", "revision": "a" * 40, "allow_patterns": None})
    check_frames(source, 34)


def test_it_mixes_with_rlds_and_is_scored_offline(tmp_path, toy_overrides, capsys):
    write_set(tmp_path / "set")
    sources = [{"source": each.name} for each in (robot_file(tmp_path), toys.write_source(tmp_path, toys.ARM))]
    mixture = toys.write_yaml(tmp_path / "both.yaml", {"sources": sources})
    flags = toys.flags(toy_overrides | {"mixture": mixture})
    assert main(["train", "tiny", "--workdir", str(tmp_path / "run"), *flags]) == 0
    capsys.readouterr()
    offline = ["--offline", "--samples=3", "--draws=2", "--embodiment=counter", f"--out={tmp_path / 'report.html'}"]
    assert main(["eval", str(tmp_path / "run"), "--json", *offline]) == 0
    assert [each["source"] for each in json.loads(capsys.readouterr().out)["results"]] == ["counter"]


def test_subtasks_and_rephrasings_become_instructions(tmp_path):
    rows = [("subtask", "start low", 0), ("subtask", "end high", 0.2), ("plan", "think hard", 0)]
    rows += [("task_aug", "go upwards", 0), ("task_aug", "add one", 0)]
    cell = [{"role": "user", "style": style, "content": text, "timestamp": float(time)} for style, text, time in rows]
    root = write_set(tmp_path / "set", columns=lambda numbers: {"language_persistent": [cell] * len(numbers)})
    assert main(["init", str(root), "--out", str(tmp_path / "draft.yaml")]) == 0
    source = open_source(tmp_path / "draft.yaml")
    assert set(toys.instructions(source, [4, 5] * 30)) == {"count up", "start low", "go upwards", "add one"}
    assert set(toys.instructions(source, [6] * 30)) == {"count up", "end high", "go upwards"}


def test_a_list_of_episodes_that_is_cut_short_is_refused(tmp_path):
    listed = write_set(tmp_path / "set", version="v2.1") / "meta/episodes.jsonl"
    listed.write_text("\n".join(listed.read_text().splitlines()[:2]))
    with pytest.raises(LbmError, match="lacks episode 2"):
        open_source(robot_file(tmp_path))
    (tmp_path / "set/data/chunk-000/episode_000002.parquet").unlink()
    check_frames(open_source(robot_file(tmp_path)), 23)
