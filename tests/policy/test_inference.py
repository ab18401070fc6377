import json
import shutil

import numpy as np
import pytest

from lbm_jax import LbmError, Policy


@pytest.fixture(scope="module")
def policy(toy_run):
    return Policy.load(str(toy_run))


def test_a_chunk_is_unpadded_and_set_by_its_seed(policy):
    assert policy.embodiments == ["arm", "rover"]
    for name, shape in {"arm": (5, 7), "rover": (8, 11)}.items():
        observation = policy.example_observation(name)
        first, again, other = (policy.infer(observation, name, seed)["actions"] for seed in (0, 0, 1))
        assert (first.shape, first.dtype) == (shape, np.float32)
        np.testing.assert_array_equal(first, again)
        assert (first != other).any()


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "rover task"},
        {"prompt": ""},
        {"images": {"front": np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8)}},
        {"state": {"hand": [0.3, 0, 0, 0, 0, 1]}},
    ],
)
def test_every_input_reaches_the_chunk(policy, change):
    observation = policy.example_observation("arm")
    before, after = (policy.infer(each, "arm")["actions"] for each in (observation, observation | change))
    assert np.isfinite(after).all()
    assert (before[:, -1] != after[:, -1]).any()


def test_each_row_of_a_batch_is_that_observations_chunk(policy):
    first = policy.example_observation("rover")
    second = first | {"prompt": "rover task", "images": {name: each + 200 for name, each in first["images"].items()}}
    rows = (first, 3, None), (second, 4, np.full((2, 11), 0.4, np.float32))
    observations, seeds, prefixes = zip(*rows, strict=True)
    alone = [policy.infer(seen, "rover", seed, prefix=prefix)["actions"] for seen, seed, prefix in rows]
    np.testing.assert_allclose(
        policy.infer_batch(observations, "rover", seeds, prefixes=prefixes)["actions"], alone, atol=0.02
    )
    with pytest.raises(LbmError, match="as many seeds"):
        policy.infer_batch(observations, "rover", [0])


def test_a_chunk_goes_on_from_its_prefix(policy):
    observation, prefix = policy.example_observation("rover"), np.full((3, 11), 0.4, np.float32)
    free, bound = (policy.infer(observation, "rover", prefix=each)["actions"] for each in (None, prefix))
    np.testing.assert_array_equal(bound[:3], prefix)
    assert (bound[3:] != free[3:]).any()


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({}, {"embodiment": None}, "several robots.*arm, rover"),
        ({}, {"embodiment": "arn"}, "Did you mean 'arm'"),
        ({}, {"seed": -1}, "seed"),
        ({}, {"prefix": np.zeros((6, 7))}, "at most 5 actions of 7"),
        ({"state": {}}, {}, r"\['hand'\] is missing"),
        ({"state": {"hand": np.zeros(7)}}, {}, "Give 6 values"),
        ({"state": {"hand": np.full(6, np.nan)}}, {}, "NaN"),
        ({"state": np.zeros(6)}, {}, "dictionary by name"),
        ({"images": {}}, {}, r"needs \['front'\]"),
        ({"images": {"frnt": None}}, {}, "Did you mean 'front'"),
        ({"images": {"front": np.zeros((8, 8, 3))}}, {}, "Give uint8 RGB"),
        ({"images": {"front": np.zeros((3, 8, 8), np.uint8)}}, {}, "Give uint8 RGB"),
        ({"prompt": None}, {}, "must be text"),
        ({"prompt": "x" * 10_001}, {}, "at most 10000"),
    ],
)
def test_a_bad_call_is_refused_by_name(policy, change, arguments, message):
    with pytest.raises(LbmError, match=message):
        policy.infer(policy.example_observation("arm") | change, **{"embodiment": "arm"} | arguments)


@pytest.fixture
def folder(toy_run, tmp_path):
    return shutil.copytree(toy_run / "policy", tmp_path / "moved")


def test_a_policy_folder_needs_neither_its_run_nor_built_in_files(policy, folder, monkeypatch):
    monkeypatch.delattr("lbm_jax.io.builtin.find")
    observation = policy.example_observation("arm")
    np.testing.assert_equal(Policy.load(folder).infer(observation, "arm"), policy.infer(observation, "arm"))


@pytest.mark.parametrize("file", ["policy.json", "weights.safetensors", "statistics.safetensors"])
def test_a_cut_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:200])
    with pytest.raises(LbmError, match=file):
        Policy.load(folder)


def test_a_newer_format_asks_for_an_upgrade(folder):
    manifest = json.loads((folder / "policy.json").read_text())
    (folder / "policy.json").write_text(json.dumps(manifest | {"format_version": 99, "novelty": 1}))
    with pytest.raises(LbmError, match="Upgrade lbm-jax"):
        Policy.load(folder)
