import json
import pickle
import shutil

import imagecodecs
import numpy as np
import pytest
import zarr

from lbm_jax import open_dataset
from lbm_jax.cli.main import main
from lbm_jax.data.datasets.provenance import read_import_note

ENDS = [3, 8, 12]
IMAGES = np.random.default_rng(0).integers(0, 256, (12, 16, 24, 3), np.uint8)
IMAGES[:3] //= 255  # The first episode is so dark that it could pass for one from 0 to 1.
ACTIONS = np.arange(24, dtype=np.float32).reshape(12, 2)


def write_buffer(path, arrays, ends=ENDS, zarr_format=2):
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    root.create_array("meta/episode_ends", data=np.array(ends))
    for name, values in arrays.items():
        root.create_array(f"data/{name}", data=values, chunks=(5, *values.shape[1:]))
    return path


def write_by_hand(folder, values, chunks, **keys):
    """Writes an array of format 2 with one row a chunk, as another program would."""
    folder.mkdir(exist_ok=True)
    description = {"shape": values.shape, "chunks": [1, *values.shape[1:]], "dtype": values.dtype.str, "order": "C"}
    defaults = {"zarr_format": 2, "fill_value": None, "compressor": None, "filters": None}
    (folder / ".zarray").write_text(json.dumps(defaults | description | keys))
    for row, chunk in enumerate(chunks):
        (folder / f"{row}{'.0' * (values.ndim - 1)}").write_bytes(chunk)


def joined(out, key):
    return np.concatenate([episode[key] for episode in open_dataset(out)])


@pytest.mark.parametrize(
    ("images", "zarr_format"),
    [(IMAGES, 2), (np.float32(IMAGES), 2), (np.float32(IMAGES / 255), 2), (np.moveaxis(IMAGES, 3, 1), 3)],
    ids=["uint8", "0 to 255", "0 to 1", "channels first"],
)
def test_arrays_keep_their_names_and_values(tmp_path, imports, out, images, zarr_format):
    arrays = {"img": images, "action": ACTIONS, "state": -ACTIONS, "n_contacts": np.zeros((12, 1))}
    write_buffer(tmp_path / "download/é.zarr", arrays, zarr_format=zarr_format)
    assert imports(tmp_path / "download")["format"] == "zarr"
    assert [len(episode["action"]) for episode in open_dataset(out)] == [3, 5, 4]
    np.testing.assert_array_equal(joined(out, "observation/img"), IMAGES)
    np.testing.assert_array_equal(joined(out, "action"), ACTIONS)
    np.testing.assert_array_equal(joined(out, "observation/state"), -ACTIONS)
    assert not joined(out, "observation/n_contacts").any()


@pytest.mark.parametrize("inner", [".", "umi.zarr"])
def test_a_zip_of_umi_gets_its_action_from_the_hands(tmp_path, imports, out, inner):
    values = np.random.default_rng(1).random((12, 14), np.float32)
    parts = [f"robot{hand}_{part}" for hand in (0, 1) for part in ("eef_pos", "eef_rot_axis_angle", "gripper_width")]
    store = write_buffer(
        tmp_path / "umi.zarr", dict(zip(parts, np.split(values, [3, 6, 7, 10, 13], axis=1), strict=True))
    )
    unset = ["effort", "distance", "decodingspeed", "photometric", "planar", "usecontainer", "index", "keeporientation"]
    codec = {"id": "imagecodecs_jpegxl", "level": 99, "lossless": False, "numthreads": 1} | dict.fromkeys(unset)
    chunks = [imagecodecs.jpegxl_encode(image, lossless=True, effort=3) for image in IMAGES]
    write_by_hand(store / "data/camera0_rgb", IMAGES, chunks, compressor=codec, fill_value=0)
    imports(shutil.make_archive(tmp_path / "dataset.zarr", "zip", store if inner == "." else tmp_path, inner))
    np.testing.assert_array_equal(joined(out, "observation/camera0_rgb"), IMAGES)
    np.testing.assert_array_equal(joined(out, "action"), values)
    assert read_import_note(out).column_names["action"][6:8] == ("robot0_gripper_width", "robot1_x")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("keys", [{"filters": [{"id": "pickle"}], "dtype": "|O"}, {"compressor": {"id": "pickle"}}])
def test_nothing_is_unpickled(tmp_path, imports, refuses, keys):
    store = write_buffer(tmp_path / "a.zarr", {"action": ACTIONS})
    write_by_hand(store / "data/info", np.zeros(12), [pickle.dumps(Touch(tmp_path / "ran"))] * 12, **keys)
    assert "--exclude observation/info" in refuses(store)
    assert imports(store, "--exclude", "observation/info")["episodes"] == 3
    assert not (tmp_path / "ran").exists()


def test_an_absent_chunk_is_not_read_as_zeros(tmp_path, imports, refuses):
    store = write_buffer(tmp_path / "a.zarr", {"img": IMAGES, "action": ACTIONS})
    (store / "data/img/2.0.0.0").unlink()
    assert "data/img/2.0.0.0 is missing" in refuses(store)
    assert list(imports(store, "--skip-missing")["skipped"]) == ["2"]


@pytest.mark.parametrize(
    ("arrays", "ends", "message"),
    [
        ({"action": ACTIONS}, [3, 5, 4], "does not rise"),
        ({"action": ACTIONS}, [3, 13], "has 12 rows, and meta/episode_ends counts 13"),
        ({"state": ACTIONS}, ENDS, "neither the array 'data/action' nor"),
        ({"action": ACTIONS, "img": IMAGES / 127.5 - 1}, ENDS, "from 0 to 255 or from 0 to 1"),
    ],
)
def test_a_bad_buffer_is_refused(tmp_path, refuses, arrays, ends, message):
    assert message in refuses(write_buffer(tmp_path / "a.zarr", arrays, ends))


def test_a_zip_that_is_cut_short_is_named(tmp_path, refuses):
    (tmp_path / "a.zarr.zip").write_bytes(b"PK\x03\x04" + bytes(100))
    assert "not a whole zip file" in refuses(tmp_path / "a.zarr.zip")


@pytest.mark.parametrize("text", ["5", "3:3", "-1:", "1:2:3", "a:b"])
def test_a_bad_range_is_refused(tmp_path, capsys, text):
    with pytest.raises(SystemExit):
        main(["data", "import", str(tmp_path), "--out", str(tmp_path / "out"), f"--episodes={text}"])
    assert "such as 0:10" in capsys.readouterr().err


def test_push_t_imports_without_loss(rlds_root, imports, out):
    store = rlds_root.parent / "zarr/pusht_cchi_v7_replay.zarr"
    imports(store, "--episodes", "1:3")
    start, _, end = zarr.open_array(store / "meta/episode_ends", mode="r")[:3]
    for key, name in {"observation/img": "img", "observation/state": "state", "action": "action"}.items():
        np.testing.assert_array_equal(joined(out, key), zarr.open_array(store / "data" / name, mode="r")[start:end])
