"""Opens a checkpoint that LeRobot saved as a policy to fine-tune. It reads only safetensors and JSON."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import safetensors

from lbm_jax.errors import LbmError
from lbm_jax.io import huggingface
from lbm_jax.io.schema import load_json, read_json, validate
from lbm_jax.io.storage import location
from lbm_jax.model.config import ModelConfig
from lbm_jax.model.encoders import hub, token_ids
from lbm_jax.model.encoders.choice import ImageEncoderReference, check_size
from lbm_jax.model.encoders.smolvlm import SmolVlmSpec
from lbm_jax.model.params import Weights
from lbm_jax.model.vla.lerobot_config import LeRobotConfig, LeRobotSchema
from lbm_jax.model.vla.lerobot_weights import convert_weights
from lbm_jax.policy.bundle import Bundle, Manifest
from lbm_jax.policy.manifest import TextEncoderReference, incomplete, load_arrays
from lbm_jax.robot.codec import Codec
from lbm_jax.robot.embodiment import Embodiment, plain_name
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.statistics import Scaling, Statistics

ROBOT = "lerobot_checkpoint"  # Stands for the checkpoint's robot in the layout. No policy offers to drive it.

_CONFIG = "config.json"
_PREPROCESSOR = "policy_preprocessor.json"
_FILES = _CONFIG, hub.WEIGHTS_FILE, _PREPROCESSOR, "policy_preprocessor_*.safetensors"
_IN_A_RUN = "pretrained_model"  # Within each checkpoint folder of LeRobot's trainer.
_NORMALISER = "normalizer_processor"
_KNOWN_STEPS = {
    *(_NORMALISER, "rename_observations_processor", "to_batch_processor", "device_processor"),
    *("smolvla_new_line_processor", "tokenizer_processor"),
}
_NORMALISATION = {"VISUAL": "IDENTITY", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
_STATE = "observation.state"
_ACTION = "action"
_EPSILON = 1e-8  # LeRobot adds it to a standard deviation.
_RATE_HZ = 30  # A checkpoint does not store its robot's rate, and nothing depends on this one.


class _Step(LeRobotSchema):
    registry_name: str | None = None
    config: dict[str, Any] = pydantic.Field(default={})
    state_file: str | None = pydantic.Field(default=None, pattern=r"^\w[\w.-]*$")


class _Pipeline(LeRobotSchema):
    steps: tuple[_Step, ...]


def find_checkpoint(address: str) -> Path | None:
    """Returns the local folder of the LeRobot checkpoint in a folder or at `hf://OWNER/NAME`, or None if it is none."""
    is_remote = address.startswith("hf://")
    place = huggingface.download(address, "model", (_CONFIG,)) if is_remote else location(address)
    for folder in (place, place / _IN_A_RUN) if isinstance(place, Path) else ():
        values = read_json(folder / _CONFIG) if (folder / _CONFIG).is_file() else None
        if isinstance(values, dict) and "input_features" in values:
            if values.get("type") != "smolvla":
                raise LbmError(
                    f"{folder / _CONFIG}: type: of LeRobot's policies only 'smolvla' can be opened, not "
                    f"{values.get('type')!r}. Start from one, such as hf://lerobot/smolvla_base."
                )
            validate(folder / _CONFIG, LeRobotConfig, values)  # Before the weights are downloaded.
            return huggingface.download(address, "model", _FILES) if is_remote else folder
    return None


def load_checkpoint(folder: Path) -> Bundle:
    """Reads a SmolVLA checkpoint. Of the VLM that it names, only the config and the tokenizer are fetched."""
    config = load_json(folder / _CONFIG, LeRobotConfig)
    statistics = _read_statistics(folder)
    manifest = describe_checkpoint(config, folder / _CONFIG, _STATE + ".mean" in statistics)
    robot = manifest.layout.embodiments[0]
    steps = robot.chunk_steps(manifest.codec.horizon)
    state = _scaling(statistics, _STATE, (robot.state_size,), folder)
    action = _scaling(statistics, _ACTION, (steps, robot.action_size), folder)
    codec = Codec(manifest.layout, {ROBOT: Statistics(state, action)}, manifest.codec)
    return Bundle(manifest, codec, _read_weights(manifest, folder / hub.WEIGHTS_FILE))


def describe_checkpoint(config: LeRobotConfig, file: Path, has_statistics: bool) -> Manifest:
    """Returns the manifest of the checkpoint whose config is in `file`."""
    pretrained, vlm = _find_vlm(config, file)
    model = validate(file, ModelConfig, config.model_values(vlm, pretrained.name))
    check_size(model.image, vlm)
    settings = model.codec_settings.model_copy(
        update={"image_filter": vlm.filter, "padded_columns": config.max_action_dim}
    )
    # A folder's revision is a digest of the files that were read, and the VLM's own weights were not.
    revision = "" if os.path.isabs(pretrained.name) else pretrained.revision
    return Manifest(
        model=model,
        layout=Layout.of([_robot(config, file, has_statistics)], settings.padded_columns),
        codec=settings,
        text_encoder=TextEncoderReference(
            name=pretrained.name, revision=pretrained.revision, features=token_ids.FEATURES
        ),
        image_encoder=ImageEncoderReference(name=pretrained.name, revision=revision, spec=config.backbone(vlm)),
        default_embodiment=None,
        mixture="",
        sources=(),
        step=0,
        bars={},
        envelopes={},
    )


def _find_vlm(config: LeRobotConfig, file: Path) -> tuple[hub.Pretrained, SmolVlmSpec]:
    name = config.vlm_model_name
    name, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")
    try:
        pretrained = hub.locate(name, revision or None)
    except LbmError as error:
        problem = str(error).removeprefix("model.text.encoder: ").partition(". ")[0]
        remedy = "Check the connection, or put in a folder that has that VLM's config and tokenizer"
        raise type(error)(f"{file}: vlm_model_name: {problem}. {remedy}.") from None
    with hub.reading(pretrained):
        vlm = SmolVlmSpec.from_checkpoint(pretrained, read_json(pretrained.folder / _CONFIG))
    if not vlm:
        raise LbmError(f"{file}: vlm_model_name: '{name}' is no SmolVLM2. Name the one that it was trained with.")
    return pretrained, vlm


def _robot(config: LeRobotConfig, file: Path, has_statistics: bool) -> Embodiment:
    """Describes the checkpoint's robot. Without statistics it gets no state, so that no real robot resembles it."""

    def field(features: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
        return [{"name": key, "kind": "vector", "size": features[key].shape[0]}] if key in features else []

    images = (key for key, each in config.input_features.items() if each.type == "VISUAL")
    values = {
        "name": ROBOT,
        "rate_hz": _RATE_HZ,
        "cameras": list(dict.fromkeys(plain_name(key.removeprefix("observation.images.")) for key in images)),
        "state": field(config.input_features, _STATE) if has_statistics else [],
        "action": field(config.output_features, _ACTION),
    }
    return validate(f"{file}: its features", Embodiment, values)


def _read_statistics(folder: Path) -> dict[str, np.ndarray]:
    """Checks that the checkpoint preprocesses as the codec does, and returns its normaliser's arrays."""
    file = folder / _PREPROCESSOR
    if not file.is_file():
        raise LbmError(
            f"{folder} has no {_PREPROCESSOR}. Copy the whole checkpoint, or convert an early one with LeRobot's "
            "`python -m lerobot.processor.migrate_policy_normalization`."
        )
    arrays: dict[str, np.ndarray] = {}
    remedy = "Start from another checkpoint, such as hf://lerobot/smolvla_base."
    for step in load_json(file, _Pipeline).steps:
        if step.registry_name not in _KNOWN_STEPS:
            raise LbmError(f"{file}: steps: the step {step.registry_name!r} is not implemented. {remedy}")
        if step.registry_name == _NORMALISER:
            found = step.config.get("norm_map")
            if not isinstance(found, dict) or any(found.get(key, "IDENTITY") != v for key, v in _NORMALISATION.items()):
                raise LbmError(f"{file}: norm_map: it is {found}, and only {_NORMALISATION} is implemented. {remedy}")
            arrays = load_arrays(folder / step.state_file) if step.state_file else {}
    return arrays


def _scaling(arrays: Mapping[str, np.ndarray], key: str, shape: tuple[int, ...], folder: Path) -> Scaling:
    """Returns a feature's scaling. As in LeRobot, a feature without statistics stays as it is."""
    mean = arrays.get(f"{key}.mean", np.zeros(shape[-1])).astype(np.float32)
    std = arrays.get(f"{key}.std", np.ones(shape[-1])).astype(np.float32)
    if not (mean.shape == std.shape == shape[-1:] and np.isfinite(mean + std).all()):
        raise incomplete(folder, f"has statistics of '{key}' that are not {shape[-1]} finite values")
    return Scaling(np.broadcast_to(mean, shape).copy(), np.broadcast_to(std + _EPSILON, shape).copy())


def _read_weights(manifest: Manifest, path: Path) -> Weights:
    skeleton: Any = manifest.skeleton()
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = set(file.keys())
            return convert_weights(skeleton, names, lambda name: np.asarray(file.get_tensor(name), np.float32), path)
    except (OSError, safetensors.SafetensorError):
        raise incomplete(path, "is missing or damaged") from None
