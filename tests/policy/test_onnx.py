"""ONNX exports against the JAX policies that they come from."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import lbm_jax
from lbm_jax import LbmError, OnnxPolicy, Policy
from lbm_jax.cli.main import main
from lbm_jax.policy.onnx.graph import WeightFile
from lbm_jax.policy.onnx.runtime import Graphs
from lbm_jax.policy.onnx.translation import translate
from tests.support import random_towers, references
from tests.support.clients import serving

RELEASED = Path(__file__).with_name("released") / "1"


def random_policy(folder, overrides):
    """Saves a policy whose weights are all non-zero, so that every path through the network counts."""
    batches = lbm_jax.open_batches(lbm_jax.load_config("tiny", overrides))
    rng = np.random.default_rng(0)
    shapes = batches.skeleton.shapes
    weights = {
        path: rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[-2:-1]) + 4, dtype="f")
        for path, shape in shapes.items()
    }
    return batches.save_policy(weights, folder)


def observation_of(policy, name, seed=0):
    rng = np.random.default_rng(seed)
    observation = policy.example_observation(name) | {"prompt": "Stack the cups, then STOP."}
    for frame in (observation, *observation.get("history", ())):
        frame["images"] = {camera: rng.integers(0, 256, (30, 40, 3), np.uint8) for camera in frame["images"]}
        frame["state"] = {key: each + rng.normal(0, 0.01, each.shape) for key, each in frame["state"].items()}
    return observation


def export(run, out, *flags):
    assert main(["export", str(run), f"--out={out}", "--format=onnx", *flags]) == 0
    return out


def assert_same_actions(run, exported):
    ours, theirs = OnnxPolicy.load(exported), Policy.load(run)
    assert ours.embodiments == theirs.embodiments
    for name in ours.embodiments:
        assert ours.describe(name) == theirs.describe(name)
        observation = observation_of(theirs, name)
        first = theirs.infer(observation, name, 3)["actions"]
        for seen, prefix in (
            (observation, None),
            (observation, first[1:3]),
            (observation | {"history": [], "prompt": ""}, None),
        ):
            found, expected = (each.infer(seen, name, 3, prefix=prefix)["actions"] for each in (ours, theirs))
            np.testing.assert_allclose(found, expected, atol=1e-3)
        assert np.abs(ours.infer(observation, name, 4)["actions"] - first).max() > 1e-2


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(RELEASED, tmp_path_factory.mktemp("exported") / "mon robot")


def test_an_export_gives_the_same_actions_in_standard_operators(exported):
    assert_same_actions(RELEASED, exported)
    for path in exported.glob("onnx/*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert [each.domain for each in onnx.load(path, load_external_data=False).opset_import] == [""]


@pytest.mark.integration
@pytest.mark.parametrize("encoder", ["siglip", "clip", "convolutions", "resnet"])
def test_so_does_each_encoder_with_a_history(tmp_path, toy_overrides, encoder):
    keys = {"model.history": 2, "model.history_images": encoder != "convolutions", "model.image.convolutions": 1}
    if encoder == "resnet":
        keys |= {
            "model.image.encoder": references.HUB["resnet18"][0],
            "model.image.size": 64,
            "model.image.pretrained": False,
        }
    elif encoder != "convolutions":
        towers = str(random_towers.write(tmp_path, encoder))
        keys |= {"model.image.encoder": towers, "model.text.encoder": towers, "model.image.size": random_towers.SIZE}
        keys |= {"model.text.token_level": True, "model.scan": True, "model.remat": "full", "model.image.skip": 1}
    run = random_policy(tmp_path / "run", toy_overrides | keys)
    assert_same_actions(run, export(run, tmp_path / "onnx"))


@pytest.mark.integration
def test_8_bit_weights_are_smaller_and_give_nearly_the_same_actions(tmp_path, toy_overrides):
    run = random_policy(tmp_path / "run", toy_overrides | {"model.width": 256, "model.depth": 2})
    exports = export(run, tmp_path / "float"), export(run, tmp_path / "int8", "--int8")
    whole, small = ((each / "onnx/chunk.bin").stat().st_size for each in exports)
    assert small < whole / 2
    exact, rounded = map(OnnxPolicy.load, exports)
    name = exact.embodiments[0]
    expected, found, other = (
        policy.infer(observation_of(exact, name), name, seed)["actions"]
        for policy, seed in ((exact, 0), (rounded, 0), (exact, 1))
    )
    settings = exports[1] / "onnx/onnx.json"  # It then runs the graphs that a GPU would.
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"quantised": False}))
    on_a_gpu = OnnxPolicy.load(exports[1]).infer(observation_of(exact, name), name)["actions"]
    assert (found != on_a_gpu).any()
    for each in (found, on_a_gpu):
        assert 0 < np.abs(each - expected).mean() < 0.1 * np.abs(other - expected).mean()


@pytest.mark.integration
def test_the_server_takes_an_export_and_imports_no_jax(exported):
    policy = OnnxPolicy.load(exported)
    name = policy.embodiments[0]
    with serving(exported, f"--embodiment={name}") as server, lbm_jax.RemotePolicy(server.address) as remote:
        observation = observation_of(policy, name)
        np.testing.assert_array_equal(remote.infer(observation)["actions"], policy.infer(observation, name)["actions"])
    code = (
        "import lbm_jax, os, sys; p = lbm_jax.OnnxPolicy.load(sys.argv[1]); n = p.embodiments[0];"
        "p.infer(p.example_observation(n), n); print(os.environ['ORT_DISABLE_TELEMETRY'], 'jax' in sys.modules)"
    )
    plain = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code, exported], env=plain).split() == [b"1", b"False"]


def test_a_batch_is_its_rows(exported):
    policy = OnnxPolicy.load(exported)
    name = policy.embodiments[0]
    observations = [observation_of(policy, name, seed) for seed in range(2)]
    rows = [policy.infer(each, name, seed)["actions"] for seed, each in enumerate(observations)]
    np.testing.assert_array_equal(policy.infer_batch(observations, name, [0, 1])["actions"], rows)


@pytest.mark.parametrize("name", ["chunk.bin", "text.onnx", "tokenizer.json"])
def test_a_damaged_export_is_named(exported, tmp_path, name):
    copy = shutil.copytree(exported, tmp_path / "copy")
    (copy / "onnx" / name).write_bytes((copy / "onnx" / name).read_bytes()[:100])
    with pytest.raises(LbmError, match=f"{name} is missing or damaged"):
        OnnxPolicy.load(copy)


def test_each_loader_names_the_other(exported):
    with pytest.raises(LbmError, match=r"Use OnnxPolicy\.load"):
        Policy.load(exported)
    with pytest.raises(LbmError, match="lbm export --format onnx"):
        OnnxPolicy.load(RELEASED)
    with pytest.raises(LbmError, match="has no TensorrtExecutionProvider"):
        OnnxPolicy.load(exported, providers=["TensorrtExecutionProvider"])


def test_an_export_loads_from_a_bucket(exported, bucket):
    bucket.upload(exported, "onnx")
    policy = OnnxPolicy.load("s3://robots/onnx")
    name = policy.embodiments[0]
    assert np.isfinite(policy.infer(policy.example_observation(name), name)["actions"]).all()


def translated(folder, function, x):
    with (folder / "weights").open("wb") as file:
        model = translate(lambda _, arrays: function(arrays["x"]), {}, {"x": x}, WeightFile(file, "weights"), "float")
    (folder / "graph.onnx").write_bytes(model.SerializeToString())
    return Graphs(folder, None, False).run("graph.onnx", {"x": x})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(4, 3, order="F"),
        lambda x: jnp.take(x, jnp.array([[0, 7], [-1, 2]]), axis=1, mode="fill", fill_value=5),
        lambda x: x[(x[0] * 2).astype(int)],
        lambda x: jax.lax.scan(lambda total, row: (total + row, total * row), x[0], x)[1],
        lambda x: jax.lax.dynamic_slice_in_dim(x, (9 * x.max()).astype(int), 2, axis=1),
    ],
)
def test_the_corners_of_an_operation_are_translated(tmp_path, function):
    x = np.random.default_rng(0).standard_normal((3, 4), np.float32)
    np.testing.assert_allclose(translated(tmp_path, function, x), function(jnp.asarray(x)), atol=1e-6)


@pytest.mark.parametrize(("function", "name"), [(jnp.sort, "sort"), (lambda x: x.astype(int) & 1, "and of int32")])
def test_an_operation_that_has_no_translation_is_named(tmp_path, function, name):
    with pytest.raises(LbmError, match=f"uses JAX's {name}"):
        translated(tmp_path, function, np.zeros(3, "f"))


@pytest.mark.integration
def test_an_export_of_a_users_classes_runs_without_them(tmp_path, toy_overrides, pytestconfig):
    files = [pytestconfig.rootpath / "examples" / name for name in ("strided_encoder.py", "regression_objective.py")]
    keys = {"model.image.encoder": f"{files[0]}:StridedEncoder", "model.objective": f"{files[1]}:Regression"}
    run = random_policy(tmp_path / "run", toy_overrides | keys)
    ours = OnnxPolicy.load(export(run, tmp_path / "onnx", *(f"--code={each}" for each in files)))
    name = ours.embodiments[0]
    observation = observation_of(ours, name)
    expected = Policy.load(run, code=files).infer(observation, name)["actions"]
    np.testing.assert_allclose(ours.infer(observation, name)["actions"], expected, atol=1e-3)
