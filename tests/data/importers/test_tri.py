import numpy as np
import pytest
import yaml

from lbm_jax import open_dataset
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import open_source
from lbm_jax.io import builtin

FOUR = ("scene_left_0", "scene_right_0", "wrist_left_plus", "wrist_right_minus")
SIX = (*FOUR, "wrist_left_minus", "wrist_right_plus")
UPRIGHT, QUARTER_TURN = [1, 0, 0, 0, 1, 0], [0, -1, 0, 1, 0, 0]
SENSED = {
    "poses__right::panda__xyz": [0.1, 0.2, 0.3],
    "poses__right::panda__rot_6d": UPRIGHT,
    "poses__left::panda__xyz": [0.4, 0.5, 0.6],
    "poses__left::panda__rot_6d": QUARTER_TURN,
    "grippers__right::panda_hand": [0.02],
    "grippers__left::panda_hand": [0.04],
    "joint_position__right::panda": range(1, 8),
    "joint_position__left::panda": range(11, 18),
    "external_wrench__right::panda": range(21, 27),
    "external_wrench__left::panda": range(31, 37),
}
# The right hand moves 0.3 m and makes a quarter turn in the first tenth of a second.
ACTIONS = [[0, 0, 0, *UPRIGHT, 1, 1, 1, *UPRIGHT, 0.1, 0]] + [[0.3, 0, 0, *QUARTER_TURN, 1, 1, 1, *UPRIGHT, 0.1, 0]] * 2


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def write_episode(root, skill, station, number, success=True):
    folder = (
        root / f"tasks/{skill}/{station}/sim/bc/teleop/2024-11-18T15-43/diffusion_spartan/episode_{number}/processed"
    )
    folder.mkdir(parents=True)
    names, height = (SIX, 8) if station == "cabot" else (FOUR, 6)
    ids = {f"BFS_{index}": name for index, name in enumerate(names)}
    observations = {f"robot__actual__{key}": np.tile(np.array(row, float), (3, 1)) for key, row in SENSED.items()}
    observations |= {f"robot__desired__{key}": np.zeros((3, len(row))) for key, row in SENSED.items()}
    for index, camera in enumerate(ids):
        observations[camera] = (
            np.ones((3, height, 10, 3), np.uint8) * np.uint8([1, 2, 3])[:, None, None, None] + 10 * index
        )
        observations[f"{camera}_depth"] = np.zeros((3, height, 10), np.uint16)
    np.savez_compressed(folder / "observations.npz", **observations)
    np.savez(folder / "actions.npz", actions=ACTIONS, skill_type=np.array([Unpickled()] * 3))
    np.savez(folder / "summary.npz", episode_success=[[success]])
    np.savez(folder / "extrinsics.npz", **dict.fromkeys(ids, np.tile(np.eye(4), (3, 1, 1))))
    (folder / "metadata.yaml").write_text(yaml.safe_dump({"camera_id_to_semantic_name": ids, "other": 1}))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "tri_sim"


def test_a_station_with_more_cameras_joins_an_earlier_import(tmp_path, imports, out):
    write_episode(tmp_path, "BimanualPutRedBellPepperInBin", "riverway", 0)
    assert imports(tmp_path / "tasks")["format"] == "tri"
    write_episode(tmp_path, "PlaceCupByCoaster", "cabot", 0)
    assert imports(tmp_path / "tasks")["added"] == 1
    four, six = open_dataset(out)
    assert [each["language_instruction"][0] for each in (four, six)] == [
        "put red bell pepper in bin",
        "place cup by coaster",
    ]
    assert [each.metadata["episode_metadata/has_wrist_right_plus"] for each in (four, six)] == [False, True]
    assert [each["observation/wrist_right_plus"][:, 0, 0, 0].tolist() for each in (four, six)] == [
        [0] * 3,
        [51, 52, 53],
    ]
    assert [each["observation/extrinsics/wrist_right_plus"].sum() for each in (four, six)] == [0, 12]
    assert [each["observation/scene_left"].shape for each in (four, six)] == [(3, 6, 10, 3), (3, 8, 10, 3)]


def test_written_instructions_replace_the_skills_name(tmp_path, imports, out):
    write_episode(tmp_path, "TurnCup", "cabot", 0)
    wordings = {"original": ["turn it over"], "randomized": ["flip the cup"], "verbose": ["first, look at the cup"]}
    (tmp_path / "tasks/lbm_language_annotations.yaml").write_text(
        yaml.safe_dump({"language_dict": {"TurnCup": wordings}})
    )
    imports(tmp_path / "tasks")
    assert set(open_dataset(out)[0]["language_instruction"]) == {"turn it over", "flip the cup"}


def test_an_episode_without_a_file_is_skipped_on_request(tmp_path, imports, refuses):
    folders = [write_episode(tmp_path, "TurnCup", "cabot", number) for number in range(2)]
    (folders[0] / "observations.npz").unlink()
    assert "episode_0/processed/observations.npz is missing" in refuses(tmp_path / "tasks")
    assert imports(tmp_path / "tasks", "--skip-missing")["episodes"] == 1


def test_a_camera_that_is_listed_but_not_stored_is_an_error(tmp_path, refuses):
    listed = {"camera_id_to_semantic_name": {"BFS_9": "scene_left_0"}}
    (write_episode(tmp_path, "TurnCup", "cabot", 0) / "metadata.yaml").write_text(yaml.safe_dump(listed))
    assert "BFS_9" in refuses(tmp_path / "tasks")


@pytest.mark.parametrize(("file", "entry"), [("summary.npz", "episode_success"), ("observations.npz", "BFS_0")])
def test_a_pickle_in_place_of_an_array_is_refused(tmp_path, refuses, file, entry):
    np.savez(write_episode(tmp_path, "TurnCup", "cabot", 0) / file, **{entry: np.array([Unpickled()])})
    assert file in refuses(tmp_path / "tasks")


def test_the_built_in_source_gives_ramen_the_successes_at_its_own_rate(tmp_path, imports):
    for number, (station, success) in enumerate([("cabot", True), ("cabot", False), ("riverway", True)]):
        write_episode(tmp_path, "TurnCup", station, number, success)
    imports(tmp_path / "tasks")
    source = open_source(builtin.find("source", "tri_sim"), Access(tmp_path))
    drawn = set(source.draw("training", 99, np.random.default_rng(0)))  # The episodes are copies, so none is held out.
    assert drawn == {0, 1, 2, 6, 7, 8}
    state, actions, _ = source.chunks(np.array([6]), 4)
    hands = [0.1, 0.2, 0.3, *UPRIGHT, 0.4, 0.5, 0.6, *QUARTER_TURN]
    expected = [*hands, 0.02, 0.04, *range(1, 8), *range(11, 18), *range(21, 27), *range(31, 37)]
    np.testing.assert_allclose(state[0], expected, atol=1e-6)
    third_of_the_way = [0.1, 0, 0, 0.75**0.5, -0.5, 0, 0.5, 0.75**0.5, 0, 1, 1, 1, *UPRIGHT, 0.1, 0]
    np.testing.assert_allclose(actions[0, [0, 1, 3]], [ACTIONS[0], third_of_the_way, ACTIONS[1]], atol=1e-5)
