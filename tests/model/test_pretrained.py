import json
import shutil
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from lbm_jax import LbmError
from lbm_jax.errors import HubOutage
from lbm_jax.model.config import ImageConfig, ModelConfig
from lbm_jax.model.encoders import hub, vit
from lbm_jax.model.encoders.choice import ImageEncoderReference, configured_encoder, describe_checkpoint
from lbm_jax.model.encoders.text import TextEncoder
from lbm_jax.model.layers.linear import rms_norm
from lbm_jax.model.layers.stack import Compute
from lbm_jax.model.params import Skeleton
from tests.support import random_towers, references
from tests.support.references import locate


def assert_matches(key, tokens):
    with safetensors.safe_open(references.FILE, "numpy") as file:
        assert len(tokens) == json.loads(file.metadata()["lengths"])[key]
        np.testing.assert_allclose(references.sample(tokens), file.get_tensor(key), rtol=0, atol=1e-4)


def patch_features(checkpoint, size, pretrained=True):
    spec = describe_checkpoint(ImageConfig(encoder=checkpoint.name, size=size, pretrained=pretrained)).spec
    skeleton = Skeleton(lambda rngs: spec.build(size, Compute(), rngs))
    encode = jax.jit(lambda weights, pixels: skeleton.bind(weights)(pixels))
    features = np.asarray(encode(spec.load_weights(checkpoint, size), references.image(size)[None]))
    return features.reshape(-1, features.shape[-1])


@pytest.mark.parametrize("name", references.TEXT_ENCODERS)
def test_a_text_encoder_matches_transformers(name, tmp_path):
    encoder = TextEncoder(locate(name, tmp_path, "text"), references.MAX_TOKENS)
    # SigLIP pads every text to its full length, so a whole batch of the real one would take long.
    groups = [[text] for text in references.TEXTS] if name == "siglip-base" else [references.TEXTS]
    for number, tokens in enumerate(tokens for group in groups for tokens in encoder.encode(group)):
        assert tokens.shape[1] == encoder.features
        assert_matches(f"text/{name}/{number}", tokens)


@pytest.mark.parametrize("name", references.IMAGE_ENCODERS)
def test_an_image_encoder_matches_its_reference(name, tmp_path):
    pretrained = locate(name.removesuffix(references.GROUP_NORM), tmp_path, "image")
    features = patch_features(pretrained, references.IMAGE_ENCODERS[name], not name.endswith(references.GROUP_NORM))
    assert_matches(f"image/{name}", features)


@pytest.mark.parametrize(
    "keys",
    [
        {"convolutions": 2},
        {"depth": 2, "channels": 256},
        {"encoder": references.HUB["resnet18"][0], "size": 200},
        {"encoder": references.HUB["dinov2-small"][0], "size": 56},
    ],
)
def test_an_image_encoder_states_its_features_and_its_operations(keys):
    """XLA counts element-wise work too, and leaves out what a convolution does with its padding."""
    config = ImageConfig(**keys)
    spec = describe_checkpoint(config).spec if config.encoder else configured_encoder(config)
    skeleton = Skeleton(lambda rngs: spec.build(config.size, Compute(), rngs))
    weights = {path: jax.ShapeDtypeStruct(shape, "float32") for path, shape in skeleton.shapes.items()}
    pixels = jax.ShapeDtypeStruct((1, config.size, config.size, 3), "uint8")
    lowered = jax.jit(lambda weights, pixels: skeleton.bind(weights)(pixels)).lower(weights, pixels)
    side, channels = spec.feature_shape(config.size)
    assert lowered.out_info.shape == (1, side, side, channels)
    assert 2 * spec.multiply_adds(config.size) == pytest.approx(lowered.cost_analysis()["flops"], rel=0.1)


@pytest.mark.parametrize("scan", [False, True])
def test_a_skip_adds_the_output_of_that_layer(monkeypatch, scan):
    monkeypatch.setattr(vit.devices, "platform", lambda: "tpu")  # A CPU never scans a ViT.
    pixels = references.image(32)[None]
    rng = np.random.default_rng(0)

    def skeleton(depth, skip):
        spec = configured_encoder(ImageConfig(size=32, patch=16, depth=depth, skip=skip))
        return Skeleton(lambda rngs: spec.build(32, Compute(scan=scan), rngs))

    weights = {path: rng.normal(size=shape).astype("f") / 4 for path, shape in skeleton(3, 0).shapes.items()}
    last = rms_norm(skeleton(3, 0).bind(weights)(pixels))
    early = skeleton(3, 2).bind(weights)(pixels) - 0.3 * last
    first_two = {path: each[:2] if "/layers/" in path else each for path, each in weights.items()}
    first_two |= {"transformer/norm/scale": np.ones(32, "f"), "transformer/norm/bias": np.zeros(32, "f")}
    np.testing.assert_allclose(jax.nn.standardize(early), skeleton(2, 0).bind(first_two)(pixels), atol=1e-3)


def test_random_weights_take_only_the_architecture():
    config = ImageConfig(encoder=references.HUB["resnet18"][0], pretrained=False)
    reference = describe_checkpoint(config)
    assert reference.spec.group_norm
    assert reference.initial_weights(ModelConfig(image=config)) == {}
    assert ImageEncoderReference.model_validate_json(reference.model_dump_json()) == reference


def test_a_released_reference_to_a_vit_opens():
    layers = {"width": 16, "depth": 2, "heads": 2, "head_width": 8, "hidden": 24}
    stored = {"name": "clip", "revision": "0", "vit": {"transformer": layers, "patch": 4, "clip": True}}
    assert ImageEncoderReference.model_validate(stored).spec.feature_shape(16) == (4, 16)


def test_a_tower_that_was_saved_alone_in_bfloat16_loads_at_another_size(tmp_path):
    whole = patch_features(locate("clip", tmp_path, "image"), 24)
    config, weights = json.loads((tmp_path / "config.json").read_text()), tmp_path / "model.safetensors"
    (tmp_path / "config.json").write_text(json.dumps(config["vision_config"] | {"model_type": "clip_vision_model"}))
    stored = {name: each for name, each in safetensors.numpy.load_file(weights).items() if name.startswith("vision")}
    alone = {name.removeprefix("vision_model."): each.astype(ml_dtypes.bfloat16) for name, each in stored.items()}
    safetensors.numpy.save_file(alone, weights)
    assert len(whole) == 36
    np.testing.assert_allclose(patch_features(hub.locate(str(tmp_path), role="image"), 24), whole, atol=0.05)


@pytest.mark.parametrize(
    ("change", "size", "message"),
    [
        ({}, 18, r"model.image.size \(18\) must be a multiple of .* patch, 4"),
        ({"hidden_act": "mish"}, 16, "unsupported activation 'mish'"),
        ({"intermediate_size": 32}, 16, "do not fit its config.json"),
        ({"num_hidden_layers": 3}, 16, "cannot be read .*layers.2"),
    ],
)
def test_an_image_encoder_that_does_not_fit_is_refused(tmp_path, change, size, message):
    config = json.loads((random_towers.write(tmp_path, "siglip") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": config["vision_config"] | change}))
    with pytest.raises(LbmError, match=message):
        patch_features(hub.locate(str(tmp_path), role="image"), size)


def test_a_changed_folder_is_not_taken_for_the_one_trained_with(t5_folder, tmp_path):
    folder = shutil.copytree(t5_folder, tmp_path / "copy")
    revision = hub.locate(str(t5_folder)).revision
    assert hub.locate(str(folder), revision).revision == revision
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(LbmError, match="not the one that was trained with"):
        hub.locate(str(folder), revision)


@pytest.mark.parametrize("name", ["my_t5/", "models/my/t5", "./t5", "/absent/t5", "~nobody-here/t5"])
def test_a_mistyped_folder_is_not_taken_for_a_hub_name(name):
    with pytest.raises(LbmError, match="there is no folder"):
        hub.locate(name)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "cut", "cannot be read"),
        ("tokenizer.json", "{", "cannot be read"),
        ("config.json", '{"model_type": "bert"}', "is not a T5, SigLIP or CLIP model"),
    ],
)
def test_a_broken_folder_is_refused(t5_folder, tmp_path, file, content, message):
    folder = shutil.copytree(t5_folder, tmp_path / "copy")
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    with pytest.raises(LbmError, match=message):
        next(TextEncoder(hub.locate(str(folder)), 32).encode(["go"]))


def test_a_shared_encoder_is_found_by_a_host_that_has_no_hub(t5_folder, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("LBM_CACHE", "s3://robots/encoders")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    hub.share(hub.Pretrained("nobody/nothing", "a" * 40, t5_folder, "text"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    monkeypatch.delattr(hub, "_download")
    found = hub.locate("nobody/nothing")
    assert (found.revision, hub.digest(found.folder, "text")) == ("a" * 40, hub.digest(t5_folder, "text"))


def test_a_download_is_tried_again_unless_that_cannot_help(t5_folder, monkeypatch):
    monkeypatch.setattr(hub, "_PAUSES", (0, 0))
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", mock.Mock(side_effect=[OSError, t5_folder, *[OSError] * 4])
    )
    assert hub.locate("nobody/at-all").folder == t5_folder
    with pytest.raises(HubOutage):
        hub.locate("nobody/at-all")
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: True)
    with pytest.raises(LbmError) as raised:
        hub.locate("nobody/at-all")
    assert raised.type is LbmError
