"""Cameras and recordings as people really store them."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pytest
import yaml

from lbm_jax import EpisodeWriter, LbmError, open_dataset
from lbm_jax.cli.main import main
from lbm_jax.data.datasets.base import Feature
from lbm_jax.data.datasets.rlds.writer import DatasetWriter
from lbm_jax.data.sources.source import open_source
from lbm_jax.policy.observation import read_images
from tests.support import lerobot_sets, toys


def drafted(dataset, tmp_path, *flags):
    assert main(["init", str(dataset), "--out", str(tmp_path / "draft.yaml"), *flags]) == 0
    return open_source(tmp_path / "draft.yaml")


def imported(path, tmp_path):
    assert main(["data", "import", str(path), "--out", str(tmp_path / "copy")]) == 0
    return tmp_path / "copy"


def findings(source, capsys):
    capsys.readouterr()
    assert main(["data", "check", str(source.path), "--json", "--out", str(source.path.with_suffix(".html"))]) == 0
    return {each["kind"]: each for each in json.loads(capsys.readouterr().out)["findings"]}


def moving(rng, steps=60):
    """Steps, and the position before each."""
    actions = rng.normal(0, 0.02, (steps, 3)).astype("f")
    return actions, np.cumsum(actions, axis=0) - actions + rng.normal(size=3).astype("f")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"flip": "vertical"}, lambda image: image[::-1]),
        ({"flip": "horizontal"}, lambda image: image[:, ::-1]),
        ({"turn": 180}, lambda image: image[::-1, ::-1]),
        ({"turn": 90}, lambda image: image[::-1].swapaxes(0, 1)),  # The bottom left corner goes to the top left.
        ({"flip": "vertical", "turn": 90}, lambda image: image.swapaxes(0, 1)),
    ],
)
def test_a_camera_is_flipped_and_turned(tmp_path, keys, expected):
    source = toys.open_source(tmp_path, cameras={"front": {"key": "front"} | keys})
    stored = toys.random_episodes(toys.ARM)[0]["front"][2]
    np.testing.assert_array_equal(toys.images(source, [2])["front"][0], expected(stored))


def test_a_16_bit_camera_has_one_tone_curve_in_training_and_serving(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(4096, size=(60, 16, 24, 3), dtype=np.uint16)
    images[0, 0, :3] = [[0], [1024], [4095]]
    with EpisodeWriter(tmp_path / "hdr") as writer:
        for _ in range(3):
            writer.add(dict(zip(("action", "observation/state"), moving(rng), strict=True), front=images))
    np.testing.assert_array_equal(open_dataset(tmp_path / "hdr")[0]["front"], images)
    source = drafted(tmp_path / "hdr", tmp_path, "--rate=10")
    trained_on = toys.images(source, [0])["front"][0]
    assert trained_on[0, :3, 0].tolist() == [0, round(255 * 0.25 ** (1 / 2.2)), 255]
    served = read_images("observation", {"images": {"front": images[0]}}, source.embodiment, [["front"]])
    np.testing.assert_array_equal(served["front"], trained_on)
    with pytest.raises(LbmError, match=r"has 16 bits.*tone_curves"):
        toys.change_source(
            source.path, embodiment=yaml.safe_load(source.path.read_text())["embodiment"] | {"tone_curves": {}}
        )


@pytest.mark.parametrize("kind", ["rlds", "lerobot", "hdf5"])
def test_an_array_that_is_plainly_an_image_is_a_camera(tmp_path, kind):
    images = np.array([lerobot_sets.frame(number).transpose(2, 0, 1) for number in range(1, 35)])
    actions, state = moving(np.random.default_rng(0), 34)
    dataset = tmp_path / "set"
    if kind == "rlds":
        columns = {"action": actions, "observation/state": state, "observation/side": images}
        features = {key: Feature("tensor", each.shape[1:], each.dtype.name) for key, each in columns.items()}
        with DatasetWriter(dataset, "arrays", features, {}) as writer:
            writer.add(columns, {})
    elif kind == "lerobot":
        nested = pa.list_(pa.list_(pa.list_(pa.uint8())))
        lerobot_sets.write_set(
            dataset, columns=lambda rows: {"side": pa.array(images[np.subtract(rows, 1)].tolist(), nested)}
        )
    else:
        with h5py.File(tmp_path / "demo.hdf5", "w") as file:
            file.update(
                {"data/demo_0/actions": actions, "data/demo_0/obs/state": state, "data/demo_0/obs/side": images}
            )
        dataset = imported(tmp_path / "demo.hdf5", tmp_path)
    source = drafted(dataset, tmp_path, "--rate=30")
    assert list(map(lerobot_sets.shown, toys.images(source, [0, 20])["side"])) == [1, 21]


def test_nan_at_an_episodes_ends_is_trimmed(tmp_path, capsys):
    episodes = toys.random_episodes(toys.ARM, (7, 12))
    episodes[0]["observation/state"][0] = episodes[1]["action"][-2:] = np.nan
    source = toys.open_source(tmp_path, episodes=episodes, held_out=0)
    assert toys.kept_frames(source) == list(range(1, 17))
    assert source.chunks(np.array([15]), 4).recorded.tolist() == [[True, True, False, False]]
    assert "non_finite" not in findings(source, capsys)


@pytest.mark.parametrize("is_late", [False, True])
def test_the_audit_finds_a_state_from_after_its_action(tmp_path, capsys, is_late):
    rng = np.random.default_rng(0)
    with EpisodeWriter(tmp_path / "set") as writer:
        for actions, before in (moving(rng) for _ in range(4)):
            writer.add({"action": actions, "observation/state": before + is_late * actions})
    source = drafted(tmp_path / "set", tmp_path, "--rate=10")
    found = findings(source, capsys)
    assert ("future_input" in found) == is_late
    if is_late:
        fixed = toys.change_source(source.path, state=yaml.safe_load(found["future_input"]["fix"]["yaml"]))
        assert "future_input" not in findings(fixed, capsys)


@pytest.mark.parametrize(
    ("name", "episodes", "frames", "instruction"),
    [
        ("wall_clock", 3, 180, "stack the cups"),
        ("stale_file_index", 4, 118, "stack the cups"),
        ("language_dtype", 4, 118, "reach the cup"),
        ("remarks", 4, 118, "put the pear on the shelf"),
        ("dropped_frames", 3, 94, "stack the cups"),
        ("nan_ends", 4, 110, "stack the cups"),
    ],
)
def test_odd_lerobot_sets_are_used_in_place(rlds_root, tmp_path, name, episodes, frames, instruction):
    source = drafted(rlds_root.parent / "odd_files" / name, tmp_path)
    assert source.episode_count("training") + source.episode_count("held_out") == episodes
    assert source.frame_count("training") + source.frame_count("held_out") == frames
    assert instruction in toys.instructions(source, [1] * 20)


def test_joints_in_percent_wrap_at_200(rlds_root, tmp_path, capsys):
    found = findings(drafted(rlds_root.parent / "odd_files/wrap_percent", tmp_path), capsys)["angle_wrap"]
    (mapping,) = yaml.safe_load(found["fix"]["yaml"]).values()
    assert np.ptp(mapping["wrap"][4]) == pytest.approx(200)


def test_isaac_lab_has_its_rate_and_only_its_observations(rlds_root, tmp_path):
    source = drafted(imported(rlds_root.parent / "odd_files/isaac_lab", tmp_path), tmp_path)
    assert (source.index.episode_starts[-1], source.rate_hz, source.embodiment.state_size) == (66, 20, 20)
    assert all(key.startswith("observation/") for _, each in source.state.fields for key in each.key)


def test_libero_is_upright_and_its_actions_follow_their_observations(rlds_root, tmp_path):
    folder = rlds_root.parent / "odd_files/libero_upside_down"
    source = drafted(imported(folder, tmp_path), tmp_path)
    with h5py.File(folder / "SCENE0_demo.hdf5") as file:
        stored, actions = file["data/demo_0/obs/agentview_rgb"][0], file["data/demo_0/actions"][()]
    image = toys.images(source, [0])["agentview_rgb"][0]
    np.testing.assert_array_equal(image, stored[::-1, ::-1])
    assert image[-4:, :, 0].mean() > image[:4, :, 0].mean()
    np.testing.assert_allclose(source.chunks(np.array([0]), 3).actions[0], actions[1:4], rtol=1e-6)
