import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lbm_jax import open_dataset
from lbm_jax.data.datasets.provenance import read_import_note
from tests.data.importers.make_lerobot_sets import COLOURS, LENGTHS, TASKS, image

TABLE = "data/chunk-000/episode_000001.parquet"
VIDEO = "videos/chunk-000/observation.images.front/episode_000001.mp4"
SHARED_VIDEO = "videos/observation.images.front/chunk-000/file-000.mp4"


def numbers(episode, camera="front"):
    return np.packbits(episode[f"observation/{camera}"][:, 32, 4::8, COLOURS[camera]] > 127, axis=1)[:, 0].tolist()


def write_video(path, numbers_by_tick):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", 30, {"x264-params": "open-gop=1:keyint=20:scenecut=0:b-adapt=0"}, width=64, height=64
        )
        for tick, number in numbers_by_tick.items():
            frame = av.VideoFrame.from_ndarray(image(number))
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def change_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def change_column(path, name, values):
    table = pq.read_table(path)
    pq.write_table(table.set_column(table.column_names.index(name), name, pa.array(values)), path)


@pytest.mark.parametrize("name", ["v2.1_video", "v2.1_images", "v3.0_video", "v3.0_images"])
def test_a_set_that_lerobot_wrote_keeps_its_values_and_alignment(lerobot_set, imports, out, name):
    report = imports(lerobot_set(name))
    assert report == {"format": "lerobot", "episodes": 3, "frames": 16, "added": 3, "skipped": {}, "left_out": {}}
    episodes, first = open_dataset(out), 1
    for number, (episode, length, task) in enumerate(zip(episodes, LENGTHS, TASKS, strict=True)):
        shown, first = list(range(first, first + length)), first + length
        assert numbers(episode) == numbers(episode, "wrist") == shown
        assert episode["action"].tolist() == [[each, -each / 4] for each in shown]
        assert episode["observation/state"].tolist() == [[number, step] for step in range(length)]
        assert episode["language_instruction"].tolist() == [task] * length
        assert episode.metadata["episode_metadata/episode_id"] == number
        assert episode.metadata["episode_metadata/success"] == (number != 1)
    if "images" in name:
        np.testing.assert_array_equal(episodes[2]["observation/wrist"][-1], image(16, 2))
    note = read_import_note(out)
    assert note.rate_hz == 30
    assert note.column_names == {"observation/state": ("shoulder", "elbow"), "action": ("turn", "lift")}


def test_gr1_imports_without_flags(rlds_root, imports, out):
    root = rlds_root.parent / "lerobot/gr1_pick_place"
    report = imports(root)
    assert (report["frames"], list(report["left_out"])) == (2096, ["observation/egoview"])
    episodes = open_dataset(out)
    for number, episode in enumerate(episodes):
        table = pq.read_table(root / f"data/chunk-000/episode_{number:06d}.parquet")
        np.testing.assert_array_equal(episode["action"], np.float32(table["action"].to_pylist()))
        np.testing.assert_array_equal(episode["observation/state"], np.float32(table["observation.state"].to_pylist()))
    assert set(episodes[4]["language_instruction"]) == {"pick the cupcake from the counter and place it in the plate"}
    with av.open(str(root / "videos/chunk-000/observation.images.ego_view/episode_000004.mp4")) as video:
        frames = np.array([frame.to_ndarray(format="rgb24")[::4, ::4] for frame in video.decode()], np.int16)
    ours = episodes[4]["observation/ego_view"][:, ::4, ::4]
    assert len(ours) == len(frames) == 328
    early, aligned, late = (np.abs(np.roll(frames, shift, 0) - ours).mean((1, 2, 3)) for shift in (-1, 0, 1))
    assert aligned.max() < 2
    assert (aligned < np.minimum(early, late)).mean() > 0.95


def test_rows_that_were_cut_out_take_their_frames_with_them(lerobot_set, imports, out):
    root = lerobot_set("v2.1_video")
    write_video(root / VIDEO, {tick: 100 + tick for tick in range(60)})
    change_column(root / TABLE, "timestamp", np.array([39, 40, 41, 45, 46, 52, 59]) / 30)
    imports(root, "--exclude=observation/wrist")
    assert numbers(open_dataset(out)[1]) == [139, 140, 141, 145, 146, 152, 159]
    assert "observation/wrist" not in open_dataset(out)[1]


@pytest.mark.parametrize(
    ("name", "video", "ticks", "step"),
    [
        ("v2.1_video", VIDEO, [0, 1, 2, 4, 5, 6], 3),
        ("v2.1_video", VIDEO, range(6), 6),
        ("v2.1_video", VIDEO, range(1, 7), 0),
        ("v3.0_video", SHARED_VIDEO, [*range(11), *range(12, 16)], 6),
    ],
)
def test_an_absent_frame_costs_its_episode_only_on_request(
    lerobot_set, imports, refuses, out, name, video, ticks, step
):
    root = lerobot_set(name)
    write_video(root / video, dict.fromkeys(ticks, 0))
    error = refuses(root)
    assert f"{video} has no frame at" in error
    assert f"for step {step}." in error
    assert error.startswith("lbm: Episode 1: ")
    report = imports(root, "--skip-missing")
    assert (report["episodes"], report["added"], report["skipped"]) == (2, 1, {"1": str(root / video)})
    assert [episode.metadata["episode_metadata/episode_id"] for episode in open_dataset(out)] == [0, 2]


@pytest.mark.parametrize(
    ("ticks", "timestamps"),
    [(range(7), 5 + np.arange(7) / 24), (range(7), np.zeros(7)), ([0, 1, 3, 4, 6, 7, 9], np.arange(7) / 30)],
    ids=["slow clock", "no clock", "uneven video"],
)
def test_a_video_with_one_frame_a_row_is_matched_by_position(lerobot_set, imports, out, ticks, timestamps):
    root = lerobot_set("v2.1_video")
    write_video(root / VIDEO, dict(zip(ticks, range(100, 107), strict=True)))
    change_column(root / TABLE, "timestamp", timestamps)
    imports(root)
    assert numbers(open_dataset(out)[1]) == list(range(100, 107))


def test_a_shared_video_is_matched_by_position_within_each_episode(lerobot_set, imports, out):
    root = lerobot_set("v3.0_video")
    table = root / "data/chunk-000/file-000.parquet"
    change_column(table, "timestamp", pq.read_table(table)["timestamp"].to_numpy() * 1.3)
    imports(root)
    assert [number for episode in open_dataset(out) for number in numbers(episode)] == list(range(1, 17))


def test_frames_that_neither_count_nor_clock_can_match_are_refused(lerobot_set, refuses):
    root = lerobot_set("v2.1_video")
    write_video(root / VIDEO, dict.fromkeys(range(9), 0))
    change_column(root / TABLE, "timestamp", np.zeros(7))
    assert "9 frames for 7 rows, whose 'timestamp' does not rise" in refuses(root)


def test_a_range_counts_missing_episodes_and_needs_only_its_own_files(lerobot_set, imports, refuses, out):
    root = lerobot_set("v2.1_video")
    (root / VIDEO).unlink()
    assert f"{VIDEO} is missing" in refuses(root, "--episodes", ":2")
    assert "within 0:3" in refuses(root, "--episodes", "3:5")
    assert imports(root, "--episodes", "2:")["episodes"] == 1
    assert imports(root, "--episodes", "0:1")["episodes"] == 2
    assert [numbers(episode)[0] for episode in open_dataset(out)] == [13, 1]


@pytest.mark.parametrize("name", ["v2.1_video", "v2.1_images"])
def test_size_shrinks_every_camera(lerobot_set, imports, refuses, out, name):
    root = lerobot_set(name)
    imports(root, "--size", "32")
    images = open_dataset(out)[2]["observation/wrist"]
    assert images.shape[1:] == (32, 32, 3)
    assert np.packbits(images[-1, 16, 2::4, COLOURS["wrist"]] > 127)[0] == 16
    assert "size is 32, not None" in refuses(root)


def test_a_partial_download_is_imported_on_request_and_completed_later(lerobot_set, imports, refuses, out):
    root = lerobot_set("v2.1_video")
    video = (root / VIDEO).read_bytes()
    (root / VIDEO).write_text("version https://git-lfs.github.com/spec/v1\n")
    error = refuses(root)
    assert f"{VIDEO} is missing" in error
    assert "--skip-missing" in error
    assert not out.exists()
    assert imports(root, "--skip-missing")["skipped"] == {"1": str(root / VIDEO)}
    (root / VIDEO).write_bytes(video)
    assert [imports(root)["added"], imports(root)["added"]] == [1, 0]
    assert [numbers(episode)[0] for episode in open_dataset(out)] == [1, 13, 6]


@pytest.mark.parametrize("name", ["v2.1_video", "v3.0_video"])
def test_a_recorded_camera_that_is_not_downloaded_is_not_dropped_unasked(lerobot_set, imports, refuses, name):
    root = lerobot_set(name)
    shutil.rmtree(next(root.glob("videos/**/observation.images.wrist")))
    assert "--exclude an absent camera" in refuses(root, "--skip-missing")
    assert imports(root, "--exclude", "observation/wrist")["episodes"] == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_path": "../{episode_index}.parquet"}, "data_path leads outside"),
        ({"video_path": "/tmp/{video_key}.mp4"}, "video_path leads outside"),
        ({"data_path": "{episode_index.__class__}"}, "uses only {episode_index}, {episode_chunk}"),
        ({"data_path": "{episode_index:09999999999d}"}, "uses only"),
        ({"codebase_version": "v1.6"}, "codebase_version: Input should be 'v2.0', 'v2.1' or 'v3.0'"),
        ({"features": {"front": {"shape": [3]}}}, "features.front.dtype: this key is required"),
        ({"fps": 0}, "fps: Input should be greater than 0"),
    ],
)
def test_a_bad_info_file_is_refused(lerobot_set, refuses, out, changes, message):
    root = lerobot_set("v2.1_video")
    change_info(root, lambda info: info.update(changes))
    error = refuses(root)
    assert "info.json" in error
    assert message in error
    assert not out.exists()


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("action", [[1.0]] + [[1.0, 2.0]] * 6, "'action' is not one array"),
        ("action", [[1, None]] * 7, "'action' holds values that are empty"),
    ],
)
def test_bad_rows_are_refused(lerobot_set, refuses, column, values, message):
    root = lerobot_set("v2.1_video")
    change_column(root / TABLE, column, values)
    assert message in refuses(root)


@pytest.mark.parametrize("file", [TABLE, VIDEO])
def test_a_file_that_is_cut_short_is_named(lerobot_set, refuses, file):
    root = lerobot_set("v2.1_video")
    (root / file).write_bytes((root / file).read_bytes()[:600])
    assert file in refuses(root)


def test_metadata_saved_on_windows_is_read(lerobot_set, imports, out):
    root = lerobot_set("v2.1_images")
    for path in (root / "meta").iterdir():
        text = path.read_text().replace("\\u00e9", "é").replace("\n", "\r\n")
        path.write_bytes(f"{text}\r\n".encode("utf-8-sig"))
    imports(root)
    assert open_dataset(out)[1]["language_instruction"][0] == TASKS[1]
