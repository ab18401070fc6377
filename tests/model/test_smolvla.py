"""The VLA against transformers and LeRobot, and the reading of LeRobot's checkpoints."""

import fnmatch
import functools
import json
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from lbm_jax import LbmError, Policy, load_config
from lbm_jax.cli.main import main
from lbm_jax.io.schema import load_json
from lbm_jax.model.config import ImageConfig
from lbm_jax.model.encoders import hub, token_ids
from lbm_jax.model.encoders.choice import describe_checkpoint
from lbm_jax.model.encoders.text import TextEncoder
from lbm_jax.model.layers.linear import rms_norm
from lbm_jax.model.layers.stack import Compute
from lbm_jax.model.params import Skeleton
from lbm_jax.model.vla.lerobot_config import LeRobotConfig
from lbm_jax.model.vla.lerobot_weights import convert_weights
from lbm_jax.policy import lerobot
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.robot.codec import resize
from lbm_jax.training.finetuning.request import open_request
from lbm_jax.training.planning import workload
from tests.support import references, smolvla, toys

STATISTICS = "policy_preprocessor_step_5_normalizer_processor.safetensors"
QUERY = "model.vlm_with_expert.lm_expert.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def expected(smolvla_folder):
    return safetensors.numpy.load_file(smolvla_folder / "expected.safetensors")


@pytest.fixture
def checkpoint(smolvla_folder, tmp_path):
    return shutil.copytree(smolvla_folder / "checkpoint", tmp_path / "pretrained_model")


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return toys.write_robot_file(
        tmp_path_factory.mktemp("robot"), smolvla.ROBOT, toys.random_episodes(smolvla.ROBOT, (30, 20, 25))
    )


def imported(robot, base, run):
    keys = toys.flags({"steps": 0, "batch_size": 2, "model.dtype": "float32"})
    assert main(["finetune", str(robot), f"--from={base}", f"--workdir={run}", *keys]) == 0
    return run


@pytest.fixture(scope="module")
def policy(robot, smolvla_folder, tmp_path_factory):
    return Policy.load(imported(robot, smolvla_folder / "checkpoint", tmp_path_factory.mktemp("imported")))


def backbone_errors(pretrained, size, expected, name):
    """The largest error of the image's tokens and of the last layer's output, as a share of the largest value."""
    spec = describe_checkpoint(ImageConfig(encoder=pretrained.name, size=size)).spec
    skeleton = Skeleton(functools.partial(spec.build, size, Compute()))
    text = TextEncoder(hub.locate(pretrained.name, None), 48).embed(references.TEXTS[0])
    with safetensors.safe_open(pretrained.folder / hub.WEIGHTS_FILE, "numpy") as file:
        last_norm = file.get_tensor("model.text_model.norm.weight").astype(np.float32)

    @jax.jit
    def outputs(weights, pixels):
        vlm = skeleton.bind(weights)
        image = vlm(pixels).reshape(1, -1, spec.decoder.width)
        tokens = jnp.concatenate([image, vlm.embed(token_ids.from_features(text.tokens[text.mask][None]))], axis=1)
        output, _ = vlm.decode(tokens, jnp.arange(tokens.shape[1])[None], jnp.ones(tokens.shape[:2], bool))
        return {"image": image[0], "output": rms_norm(output[0]) * last_norm}

    found = outputs(spec.load_weights(pretrained, size), references.image(size)[None])
    wanted = {key: expected[f"{name}/{key}"] for key in found}
    return [np.abs(references.sample(found[key]) - each).max() / np.abs(each).max() for key, each in wanted.items()]


@pytest.mark.parametrize(("name", "size"), [("toy", smolvla.SIZE), ("toy_halved", smolvla.SIZE // 2)])
def test_the_backbone_matches_transformers(smolvla_folder, expected, name, size):
    pretrained = hub.locate(str(smolvla_folder / "vlm"), role="image")
    assert max(backbone_errors(pretrained, size, expected, name)) < 1e-4


@pytest.mark.slow
def test_so_does_the_real_one(expected):
    try:
        pretrained = hub.locate(*smolvla.REAL_VLM, "image")
    except LbmError as error:  # Some mirrors of the hub lack it.
        pytest.skip(str(error))
    assert max(backbone_errors(pretrained, 512, expected, "real")) < 1e-4


@pytest.mark.parametrize("case", smolvla.CASES)
def test_the_chunk_matches_lerobots_in_the_robots_units(policy, expected, case):
    found = policy.infer(smolvla.observation(case), seed=list(smolvla.CASES).index(case))["actions"]
    # An interpolated image is rounded to whole levels here, and not in LeRobot.
    tolerance = 1e-2 if case == "resized" else 1e-4
    np.testing.assert_allclose(found, expected[f"chunk/{case}"][: smolvla.STEPS], atol=tolerance, rtol=0)


def test_that_comparison_depends_on_every_input(policy):
    seen = smolvla.observation("padded")
    exchanged = dict(zip(seen["images"], reversed(seen["images"].values()), strict=True))
    usual = policy.infer(seen)["actions"]
    for change in ({"prompt": "put the cube on mat 3"}, {"images": exchanged}, {"state": {"joints": np.zeros(5)}}):
        assert np.abs(policy.infer(seen | change)["actions"] - usual).max() > 1e-3
    assert policy.embodiments == [smolvla.ROBOT["name"]]


def test_images_are_resized_as_in_lerobot(policy, expected):
    for camera, image in smolvla.observation("resized")["images"].items():
        assert np.abs(resize(image, policy.manifest.codec) - expected[f"pixels/{camera}"]).max() < 0.501


def test_a_chunk_goes_on_from_the_committed_steps(policy):
    seen = smolvla.observation("padded")
    first, second = (policy.infer(seen, prefix=np.full((5, 3), value))["actions"] for value in (-0.5, 0.5))
    assert np.abs(first - second)[5:].max() > 1e-3


def test_a_robot_with_other_values_gets_its_own_normalisation(smolvla_folder, tmp_path, capsys):
    episodes = toys.random_episodes(smolvla.ROBOT, (30, 20, 25))
    in_degrees = [each | {"action": 57 * each["action"] + 100} for each in episodes]
    robot = toys.write_robot_file(tmp_path, smolvla.ROBOT, in_degrees, held_out=0)
    run = imported(robot, smolvla_folder / "checkpoint", tmp_path / "run")
    assert "gets its own normalisation" in capsys.readouterr().err
    scaling = load_bundle(run).codec.statistics[smolvla.ROBOT["name"]].action
    actions = np.concatenate([each["action"] for each in in_degrees])
    np.testing.assert_allclose(scaling.centre, np.tile(actions.mean(axis=0), (smolvla.STEPS, 1)), rtol=0.05)
    np.testing.assert_allclose(scaling.half_range, np.tile(actions.std(axis=0), (smolvla.STEPS, 1)), rtol=0.15)


def test_the_published_config_has_a_place_for_every_tensor(smolvla_folder, tmp_path):
    published = smolvla_folder / "published"
    shapes = json.loads((published / "tensors.json").read_text())
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (500, 450_046_176)  # As lerobot/smolvla_base has.
    vlm = shutil.copytree(smolvla_folder / "vlm", tmp_path / "vlm")
    shutil.copyfile(published / "vlm_config.json", vlm / "config.json")
    config = load_json(published / "config.json", LeRobotConfig).model_copy(update={"vlm_model_name": str(vlm)})
    manifest = lerobot.describe_checkpoint(config, published / "config.json", has_statistics=False)
    skeleton = manifest.skeleton()
    weights = convert_weights(skeleton, shapes, lambda name: np.empty(shapes[name], np.dtype([])), published)
    assert {path: each.shape for path, each in weights.items()} == skeleton.shapes
    names = {"encoder": True}
    ours = load_config("smolvla").model
    assert describe_checkpoint(ImageConfig(encoder=str(vlm))).spec == workload.IMAGE_ENCODERS[ours.image.encoder]
    trained = workload.Workload.of(load_config("smolvla", {"mixture": "bridge", "model.own_heads": False}), 1)
    assert sum(map(math.prod, trained.trained_shapes.values())) == 99_880_992  # As LeRobot trains.
    assert manifest.model.model_dump(exclude={"image": names, "text": names}) == ours.model_dump(
        exclude={"image": names, "text": names}
    )


def test_the_published_files_open_from_the_hub_without_the_vlms_weights(
    robot, checkpoint, smolvla_folder, tmp_path, monkeypatch
):
    shutil.rmtree(checkpoint / "tokenizer")
    assert {path.name for path in checkpoint.iterdir()} == smolvla.PUBLISHED_FILES
    # Its statistics are of other datasets' actions only, under names that LeRobot does not use.
    statistics = {f"so100.buffer.action.{part}": np.full(3, 50, np.float32) for part in ("mean", "std")}
    safetensors.numpy.save_file(statistics, checkpoint / STATISTICS)
    smolvla.change_json(checkpoint / "config.json", vlm_model_name="nobody/vlm")
    repositories = {"lerobot/smolvla_base": checkpoint, "nobody/vlm": smolvla_folder / "vlm"}

    def download(name, allow_patterns, **keys):
        folder = tmp_path / name / ("a" * 40)
        folder.mkdir(parents=True, exist_ok=True)
        for path in repositories[name].iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copyfile(path, folder / path.name)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    config, tuning = open_request(str(robot), "hf://lerobot/smolvla_base", None, {}, {})
    assert (config.model.network, config.freezes_encoder) == ("smolvla", True)
    assert tuning.base.manifest.layout.embodiment(lerobot.ROBOT).state == ()
    assert not list(tmp_path.glob("nobody/vlm/*/*.safetensors"))


def without(name):
    return lambda tensors: {key: each for key, each in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(QUERY), f"has no '{QUERY}'"),
        (lambda tensors: tensors | {"model.extra.weight": tensors[QUERY]}, "has 'model.extra.weight', for which"),
        (lambda tensors: tensors | {QUERY: tensors[QUERY][:8]}, "shapes do not fit"),
        (lambda tensors: tensors | {"model.state_proj.bias": tensors[QUERY][0]}, "weights for 'state_bias'"),
    ],
)
def test_a_tensor_that_is_missing_left_over_or_misshapen_is_refused(checkpoint, change, message):
    path = checkpoint / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)
    with pytest.raises(LbmError, match=f"model.safetensors .*{message}"):
        lerobot.load_checkpoint(checkpoint)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"type": "act"}, "type: .* not 'act'"),
        ("config.json", {"attention_mode": "self_attn"}, "attention_mode: it is 'self_attn'"),
        ("config.json", {"num_expert_layers": 2}, "num_expert_layers: it is 2"),
        ("config.json", {"max_action_dim": 40}, "max_state_dim: it is 32"),
        ("config.json", {"resize_imgs_with_padding": [32, 24]}, "resize_imgs_with_padding: it is"),
        ("config.json", {"chunk_size": "many"}, "chunk_size: "),
        ("config.json", {"vlm_model_name": "/not/here"}, "vlm_model_name: there is no folder"),
        ("policy_preprocessor.json", {"steps": [{"registry_name": "relative"}]}, "steps: the step 'relative'"),
        ("policy_preprocessor.json", {"steps": [{"registry_name": "normalizer_processor"}]}, "norm_map: "),
    ],
)
def test_a_checkpoint_that_would_compute_something_else_is_refused(robot, checkpoint, file, changes, message):
    smolvla.change_json(checkpoint / file, **changes)
    with pytest.raises(LbmError, match=f"{file}: {message}"):
        open_request(str(robot), str(checkpoint.parent), None, {}, {})


@pytest.mark.parametrize("file", ["model.safetensors", STATISTICS, "policy_preprocessor.json"])
def test_a_missing_file_is_named(checkpoint, file):
    (checkpoint / file).unlink()
    with pytest.raises(LbmError, match=file):
        lerobot.load_checkpoint(checkpoint)
