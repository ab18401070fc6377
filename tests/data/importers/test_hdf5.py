import json
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

from lbm_jax import EpisodeWriter, LbmError, open_dataset
from lbm_jax.data.datasets.images import encode_jpeg
from lbm_jax.data.datasets.provenance import read_import_note


def reds(steps, size=16):
    frames = np.zeros((steps, size, size, 3), np.uint8)
    frames[..., 0] = 100 + 20 * np.arange(steps)[:, None, None]
    return frames


def write_aloha(path, number, steps=3, compress=False, size=16):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["action"] = np.full((steps, 14), number, np.float32)
        file["observations/qpos"] = np.arange(steps * 14.0).reshape(steps, 14)
        file["observations/images/cam_high_depth"] = np.zeros((steps, size, size), np.uint16)
        frames = reds(steps, size)
        if compress:  # As OpenCV writes an RGB array.
            jpegs = [encode_jpeg(frame[..., ::-1]) for frame in frames]
            frames = np.array([np.frombuffer(jpeg.ljust(2000, b"\0"), np.uint8) for jpeg in jpegs])
            file["compress_len"] = [list(map(len, jpegs))]
        file["observations/images/cam_high"] = frames
    return path


def write_robomimic(path, demos):
    with h5py.File(path, "w") as file:
        for number in range(demos):
            file[f"data/demo_{number}/actions"] = np.full((2, 7), number)
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
        file["data/demo_10"].attrs["ep_meta"] = json.dumps({"lang": "lift it"})
        file["mask/valid"] = np.array([b"demo_10"])
    return path


@pytest.mark.parametrize(("name", "lengths"), [("lift_image.hdf5", [48]), ("lift_low_dim.hdf5", [59, 58])])
def test_real_robomimic_files_keep_every_observation(rlds_root, imports, out, name, lengths):
    path = rlds_root.parent / "hdf5" / name
    assert imports(path)["format"] == "robomimic"
    assert [len(episode["action"]) for episode in open_dataset(out)] == lengths
    with h5py.File(path) as file:
        for episode, demo in zip(open_dataset(out), file["data"].values(), strict=True):
            stored = {f"observation/{key}": each for key, each in demo["obs"].items()}
            stored |= {"action": demo["actions"], "reward": demo["rewards"], "states": demo["states"]}
            for key, array in stored.items():
                np.testing.assert_array_equal(episode[key], array[()].astype(np.float32), key)


def test_robomimic_demos_are_in_numeric_order_with_their_rate_text_and_masks(tmp_path, imports, out):
    imports(write_robomimic(tmp_path / "no suffix", 12))
    episodes = open_dataset(out)
    assert [episode["action"][0, 0] for episode in episodes] == list(range(12))
    assert [episode["language_instruction"][0] for episode in episodes[9:11]] == ["", "lift it"]
    assert [episode.metadata["episode_metadata/masks"] for episode in episodes[9:11]] == ["", "valid"]
    assert read_import_note(out).rate_hz == 20


@pytest.mark.parametrize("compress", [False, True])
def test_aloha_files_are_in_numeric_order_and_red_stays_red(tmp_path, imports, out, compress):
    for number in (10, 2):
        write_aloha(tmp_path / f"tâche/episode_{number}.hdf5", number, compress=compress)
    (tmp_path / "tâche/._episode_2.hdf5").write_text("what macOS leaves")
    assert list(imports(tmp_path / "tâche")["left_out"]) == ["observation/cam_high_depth"]
    first, second = open_dataset(out)
    assert (first["action"][0, 0], second["action"][0, 0], second["observation/state"][2, 1]) == (2, 10, 29)
    assert second.metadata == {"episode_metadata/file_path": "episode_10.hdf5"}
    np.testing.assert_allclose(second["observation/cam_high"], reds(3), atol=2 * compress)


@pytest.mark.parametrize(
    ("size", "choice", "is_png"), [(128, "auto", True), (130, "auto", False), (130, "png", True), (16, "jpeg", False)]
)
def test_the_choice_of_image_format(tmp_path, imports, out, size, choice, is_png):
    imports(write_aloha(tmp_path / "episode_0.hdf5", 0, size=size), "--images", choice)
    shard = next(out.glob("*.tfrecord-*")).read_bytes()
    assert (b"\x89PNG" in shard, b"JFIF" in shard) == (is_png, not is_png)


def test_a_mixed_folder_needs_a_format(tmp_path, imports, refuses):
    folder = write_aloha(tmp_path / "mixed/episode_0.hdf5", 0).parent
    write_robomimic(folder / "demos.hdf5", 11)
    assert "several formats: aloha, robomimic" in refuses(folder)
    assert "holds no tri dataset" in refuses(folder, "--format=tri")
    assert "Did you mean 'observation/state'?" in refuses(folder, "--format=aloha", "--exclude=observation/stat")
    assert imports(folder, "--format=aloha")["episodes"] == 1


def test_bad_files_are_named(tmp_path, refuses):
    assert "does not exist" in refuses(tmp_path / "absent")
    assert "holds no known dataset" in refuses(tmp_path)
    path = write_aloha(tmp_path / "in/episode_0.hdf5", 0)
    with h5py.File(path, "a") as file:
        file["observations/qvel"] = np.zeros((2, 14))
    assert "episode_0.hdf5: 'observation/qvel' has 2 steps, and 'action' has 3" in refuses(path.parent)
    path.write_bytes(path.read_bytes()[:1000])
    assert f"{path} cannot be read" in refuses(path.parent)


def test_a_folder_takes_one_origin_with_one_set_of_options(tmp_path, imports, refuses, out):
    path = write_aloha(tmp_path / "in/episode_0.hdf5", 0)
    imports(path.parent)
    before = {file: file.read_bytes() for file in out.iterdir()}
    assert "whose origin is" in refuses(write_aloha(tmp_path / "other/episode_0.hdf5", 0).parent)
    assert "whose images is auto, not jpeg" in refuses(path.parent, "--images=jpeg")
    assert "whose left_out is" in refuses(path.parent, "--exclude=action")
    write_aloha(path, 0, steps=4)
    assert "episode_0.hdf5 has changed" in refuses(path.parent)
    with pytest.raises(LbmError, match="holds an import"), EpisodeWriter(out):
        pass
    assert before == {file: file.read_bytes() for file in out.iterdir()}
    (out / "lbm_import.json").unlink()
    assert "already holds other files" in refuses(path.parent)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_stopped_import_goes_on_to_the_same_episodes(tmp_path, imports, out, sent, status):
    path = write_robomimic(tmp_path / "demos.hdf5", 400)
    command = [sys.executable, "-m", "lbm_jax", "data", "import", path, "--out", out, "--workers=1"]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
    ) as process:
        while process.poll() is None and not ((out / "dataset_info.json").exists() and any(out.glob(".episodes*"))):
            time.sleep(0.001)
        process.send_signal(sent)
    assert process.returncode == status
    assert 0 < imports(path)["added"] < 400
    assert [episode["action"][0, 0] for episode in open_dataset(out)] == list(range(400))
    assert not any(out.glob(".episodes*"))
