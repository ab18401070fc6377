"""Every built-in source, on random episodes in its dataset's schema."""

import json
import shutil
import zlib

import numpy as np
import pytest
from tensorflow_datasets.proto import tf_example_pb2

from lbm_jax import EpisodeWriter
from lbm_jax.data.datasets.formats import read_dataset
from lbm_jax.data.datasets.images import encode_png
from lbm_jax.data.datasets.rlds import tfrecord
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.mixture_spec import load_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.io import builtin
from lbm_jax.io.schema import load_yaml
from lbm_jax.robot.codec import CodecSettings
from lbm_jax.robot.embodiment import load_embodiment
from tests.support import toys

STEPS = 4
SPECS = {name: load_yaml(builtin.find("source", name), SourceSpec) for name in builtin.names("source")}
WITH_SCHEMA = [name for name, spec in SPECS.items() if spec.checked == "schema"]
IMAGE = np.full((STEPS, 6, 8, 3), [200, 100, 0], np.uint8)
SPOKEN = "a success"


def robot_layout(name):
    robot = load_embodiment(name)
    images = {f"observation/{camera}": IMAGE for camera in robot.cameras}
    return images | {
        "observation/state": robot.state_size,
        "action": robot.action_size,
        "language_instruction": SPOKEN,
    }


# For datasets whose schema files are not at hand, from their documentation. A number is the size of a tensor.
DOCUMENTED = {
    "toto": {"observation/image": IMAGE, "observation/state": 7, "observation/natural_language_instruction": SPOKEN}
    | {"action/world_vector": 3, "action/rotation_delta": 3},
    "language_table": {"observation/rgb": IMAGE, "observation/effector_translation": 2, "action": 2}
    | {"observation/instruction": np.array([list(SPOKEN.encode().ljust(512, b"\0"))] * STEPS, np.int32)},
    "furniture_bench": {"observation/image": IMAGE, "observation/wrist_image": IMAGE, "observation/state": 35}
    | {"action": 8, "language_instruction": SPOKEN},
    "droid": {f"observation/{name}_left": IMAGE for name in ("exterior_image_1", "exterior_image_2", "wrist_image")}
    | {"language_instruction": "", "language_instruction_2": SPOKEN, "language_instruction_3": ""}
    | {
        f"{group}/{name}_position": size
        for group in ("observation", "action_dict")
        for name, size in (("cartesian", 6), ("joint", 7), ("gripper", 1))
    },
    **{name: robot_layout(name) for name in ("atlas", "atlas_mts", "ramen", "aloha")},
    **{
        f"libero_{suite}": {"observation/image": IMAGE, "observation/wrist_image": IMAGE, "observation/state": 8}
        | {"action": 7, "language_instruction": SPOKEN}
        for suite in ("spatial", "object", "goal", "10")
    },
    "libero_hdf5": {"observation/agentview_rgb": IMAGE, "observation/eye_in_hand_rgb": IMAGE, "action": 7}
    | {"observation/ee_states": 6, "observation/gripper_states": 2, "language_instruction": SPOKEN},
    "umi": {"observation/camera0_rgb": IMAGE, "observation/robot0_gripper_width": 1, "action": 7}
    | {"observation/robot0_eef_pos": 3, "observation/robot0_eef_rot_axis_angle": 3},
}
DOCUMENTED["droid"]["action_dict/joint_velocity"] = 7
DOCUMENTED["droid_joints"] = DOCUMENTED["droid"]


def write_documented(folder, layout, rng):
    with EpisodeWriter(folder) as writer:
        for _ in range(2):
            steps = {key: rng.random((STEPS, each)) if isinstance(each, int) else each for key, each in layout.items()}
            writer.add(steps, {"episode_metadata/file_path": "lab/success/day/trajectory.h5"})


def store_random(stored, feature, count, rng):
    if feature.kind == "text":
        stored.bytes_list.value.extend([SPOKEN.encode()] * count)
    elif feature.kind == "image":
        stored.bytes_list.value.extend([encode_png(IMAGE[0])] * count)
    elif feature.encoding:
        blobs = [rng.random(feature.size).astype(feature.dtype).tobytes() for _ in range(count)]
        stored.bytes_list.value.extend(map(zlib.compress, blobs) if feature.encoding == "zlib" else blobs)
    elif feature.dtype.startswith("float"):
        stored.float_list.value.extend(rng.random(count * feature.size))
    else:
        stored.int64_list.value.extend([1] * count * feature.size)


def write_in_schema(folder, schema, rng):
    """With the real feature and split names, and two episodes a split."""
    folder.mkdir(parents=True)
    shutil.copyfile(schema / "features.json", folder / "features.json")
    info = json.loads((schema / "dataset_info.json").read_text())
    info["splits"] = [{"name": split["name"], "shardLengths": [2]} for split in info["splits"]]
    (folder / "dataset_info.json").write_text(json.dumps(info))
    for name, split in read_dataset(folder).splits.items():
        with (folder / f"{info['name']}-{name}.tfrecord-00000-of-00001").open("wb") as file:
            for _ in range(2):
                example = tf_example_pb2.Example()
                for prefix, features, count in (
                    ("steps/", split.step_features, STEPS),
                    ("", split.episode_features, 1),
                ):
                    for key, feature in features.items():
                        store_random(example.features.feature[prefix + key], feature, count, rng)
                tfrecord.write_record(file, example.SerializeToString())


@pytest.fixture(scope="module")
def access(rlds_root, tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("oxe"), np.random.default_rng(0)
    for name in WITH_SCHEMA:
        dataset = SPECS[name].dataset
        write_in_schema(root / dataset / "0.1.0", rlds_root.parent / "oxe_schemas" / dataset, rng)
        write_documented(root / dataset / "9.9.9", {"other": 1}, rng)  # The pinned version is chosen.
    for name, layout in DOCUMENTED.items():
        if not (root / SPECS[name].dataset).exists():
            write_documented(root / SPECS[name].dataset, layout, rng)
    return Access(root, {"bridge": rlds_root / "bridge_dataset"})


def test_no_source_goes_untested():
    """The others are trained on in the tests of the simulator, of fine-tuning, of Bridge and of the importers."""
    assert SPECS.keys() - {*WITH_SCHEMA, *DOCUMENTED} == {
        "sim_atlas",
        "sim_atlas_mts",
        "sim_ramen",
        "sim_solo",
        "bridge",
        "tri_sim",
    }
    assert all(spec.checked for spec in SPECS.values())


@pytest.mark.parametrize("name", [*WITH_SCHEMA, *DOCUMENTED])
def test_a_source_yields_a_valid_batch(access, tmp_path, name):
    path = toys.write_yaml(tmp_path / "one.yaml", {"sources": [{"source": name}]})
    mixture = open_mixture(str(path), Access(access.root))
    batches = Batches(mixture, fit_codec(mixture, CodecSettings(horizon=48, image_size=4)), size=6, seed=0)
    for batch in (batches.training(0), batches.held_out(0, 0)):
        assert np.isfinite(batch.observation.body.state).all()
        assert 0 < np.abs(batch.actions).max() <= 5.2
        assert {batches.instructions[row] for row in batch.instruction} == {SPOKEN if SPECS[name].language else ""}
        images = batch.observation.images
        for camera, places in zip(SPECS[name].cameras, images.place[:, 0].T, strict=True):
            swapped = name in ("hydra", "mutex", "fanuc") or (name, camera) == ("autolab_ur5", "wrist")
            assert (images.pixels[0, places] == ([0, 100, 200] if swapped else [200, 100, 0])).all()


@pytest.mark.parametrize("name", WITH_SCHEMA)
def test_the_pinned_count_is_the_published_one(rlds_root, name):
    dataset = read_dataset(rlds_root.parent / "oxe_schemas" / SPECS[name].dataset)
    assert SPECS[name].expect.episodes == sum(split.listed for split in dataset.splits.values())
    assert SPECS[name].expect.version == dataset.version


@pytest.mark.parametrize(
    ("name", "drop", "count"), [("oxe_magic_soup", [], 25), ("libero", [], 4), ("lbm_pretrain", ["tri_sim"], 15)]
)
def test_a_whole_mixture_fits_one_batch(access, name, drop, count):
    mixture = open_mixture(name, Access(access.root, {} if name == "libero" else access.datasets, drop=frozenset(drop)))
    codec = fit_codec(mixture, CodecSettings(horizon=48, image_size=4))
    batch = Batches(mixture, codec, size=1024, seed=0, shards=8).training(0)
    np.testing.assert_allclose(np.bincount(batch.source, minlength=count), 1024 * mixture.probabilities(0), atol=1)


def test_the_pretraining_mixture_names_no_stand_in():
    assert [
        name for name in load_mixture("lbm_pretrain").sources() if SPECS[name].checked == "simulated_episodes"
    ] == []
