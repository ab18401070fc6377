"""From a robot's file, a policy and the command's options to the config of a fine-tune."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lbm_jax.data.sources.spec import FinetuneSpec, SourceSpec
from lbm_jax.errors import LbmError, NoPolicy
from lbm_jax.io import builtin
from lbm_jax.io.schema import Key, load_yaml, validate
from lbm_jax.io.storage import Location
from lbm_jax.model.config import ModelConfig
from lbm_jax.model.encoders.choice import check_size
from lbm_jax.policy import lerobot, loading
from lbm_jax.policy.bundle import Bundle, load_bundle
from lbm_jax.policy.manifest import Code
from lbm_jax.training.config import TrainConfig, leaves, load_config, set_key, stating
from lbm_jax.training.finetuning.tuning import START_FOLDER, Tuning
from lbm_jax.training.parameter_rules import check_pattern
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import MODEL_MAY_CHANGE, read_record

_FREE_MODEL_KEYS = sorted(
    {*MODEL_MAY_CHANGE, "dtype", "widen", "image.size", "history", "history_seconds", "history_images"}
)

# By built-in config: the keys that a fine-tune changes, and each mode's learning rate.
_FINETUNES: dict[str, tuple[dict[str, Any], dict[str, float]]] = {
    # Chosen on the simulated `solo`.
    "mini": (
        {"steps": 2000, "batch_size": 32, "save_every": 500},
        {"full": 1e-3, "lora": 3e-3, "head": 1e-2, "scratch": 2e-3},
    ),
    # These are TRI's and LeRobot's, except for the rates of `lora` and `head`.
    "lbm_450m": ({"steps": 10_000, "batch_size": 320}, {"full": 2e-5, "lora": 2e-4, "head": 1e-3, "scratch": 3e-4}),
    "smolvla": ({"steps": 20_000, "batch_size": 64}, {"full": 1e-4, "lora": 1e-3, "head": 1e-3, "scratch": 1e-4}),
}


def open_request(
    robot: str,
    base: str,
    workdir: Location | None,
    choices: Mapping[str, Any],
    overrides: Mapping[str, Any],
    *,
    scratch: bool = False,
    code: Code = (),
) -> tuple[TrainConfig, Tuning]:
    """Returns the config and the `Tuning` that fine-tune the policy `base` on the file `robot`.

    `choices` replace keys of the file's `finetune`, and `overrides` those of its `config`.
    """
    if robot not in builtin.names("source") and os.path.isdir(robot):
        raise LbmError(f"{robot} is a folder. Draft its robot's file with `lbm init`, and name that.")
    path = builtin.find("source", robot)
    written = load_yaml(path, SourceSpec).finetune
    if scratch:  # The same file serves for a fine-tune and for its baseline.
        written = FinetuneSpec(config=written.config)
    spec = written.model_copy(update=choices)

    def where(key: str) -> object:
        return f"--{key.replace('_', '-')}" if key in choices else Key(path, ("finetune", key))

    for key, value in choices.items():
        with _naming(str(where(key)), key):
            validate(str(where(key)), FinetuneSpec, {key: value})
    if "lora_rank" in choices and spec.mode != "lora":
        raise LbmError(f"--lora-rank: the mode is '{spec.mode}'. Add --mode lora.")
    if "mixture" in {*spec.config, *overrides} and not spec.co_train and not scratch:
        raise LbmError(f"{path}: the config's mixture is only for co-training. Add --co-train SHARE, or remove it.")
    for key in choices if scratch else ():
        raise LbmError(f"{where(key)}: --scratch trains all the weights, on this robot alone. Remove one of the two.")
    if spec.co_train and spec.mode == "head":
        raise LbmError(
            f"{where('co_train')}: in mode 'head', other robots reach no trained weight. Change one of them."
        )
    address = loading.address(base)
    tuning = Tuning(path, spec, _open_base(address, workdir, code), address, scratch)
    for pattern in spec.freeze:
        check_pattern(where("freeze"), pattern, tuning.base.weights)
    manifest = tuning.base.manifest
    values = _recipe(manifest.model, manifest.mixture, "scratch" if scratch else spec.mode)
    _override_nested(values, spec.config, Key(path, ("finetune", "config")))
    for key, value in overrides.items():
        _override(values, key, value, f"--config.{key}")
    stated = {*(".".join(keys) for keys, _ in leaves(spec.config)), *overrides}
    config = TrainConfig.model_validate(values)
    if manifest.image_encoder:
        check_size(config.model.image, manifest.image_encoder.spec)
    return stating(config, stated), tuning


def foreseen_config(robot: Path, pretraining: TrainConfig, changes: Mapping[str, Any], where: Key) -> TrainConfig:
    """Returns the config of a fine-tune from a policy that is yet to be trained with `pretraining`.

    `changes` are the nested keys at `where`.
    """
    spec = load_yaml(robot, SourceSpec).finetune
    values = _recipe(pretraining.model, pretraining.mixture, spec.mode)
    _override_nested(values, spec.config, Key(robot, ("finetune", "config")))
    _override_nested(values, changes, where)
    return TrainConfig.model_validate(values)


def _open_base(address: str, workdir: Location | None, code: Code) -> Bundle:
    before = workdir and read_record(RunFolder(workdir))
    if workdir and before and before.tuning and before.tuning.base_digest and before.tuning.base == address:
        return load_bundle(str(workdir / START_FOLDER), code)
    try:
        return load_bundle(address, code)
    except NoPolicy:
        if folder := lerobot.find_checkpoint(address):
            return lerobot.load_checkpoint(folder)
        raise


def _recipe(model: ModelConfig, mixture: str, mode: str) -> dict[str, Any]:
    changes, rates = _FINETUNES[model.recipe]
    # A policy that has no history has not learned either form of one, so an added history uses velocities.
    today = {"widen": True} | ({} if model.history else {"history_velocity": True})
    changes = changes | {"optimizer.learning_rate": rates[mode], "optimizer.final_factor": 0, "held_out_errors": True}
    changes["optimizer.base_width"] = 0  # A recipe's rates serve policies of every width as they are.
    return load_config(model.recipe, changes).model_dump() | {"mixture": mixture, "model": model.model_dump() | today}


def _override_nested(values: dict[str, Any], changes: Mapping[str, Any], where: Key) -> None:
    for keys, value in leaves(changes):
        _override(values, ".".join(keys), value, str(Key(where.path, (*where.keys, *keys))))


def _override(values: dict[str, Any], key: str, value: Any, where: str) -> None:
    set_key(values, key, value, f"{where}: the config")
    if key.startswith("model.") and key.removeprefix("model.") not in _FREE_MODEL_KEYS:
        free = ", ".join(_FREE_MODEL_KEYS)
        raise LbmError(f"{where}: the model is that of --from. Remove the key; only these may change: {free}.")
    with _naming(where, key):
        validate(where, TrainConfig, values)


@contextlib.contextmanager
def _naming(where: str, key: str) -> Iterator[None]:
    """Removes the repeated `key` from an error's message, since `where` names it already."""
    try:
        yield
    except LbmError as error:
        raise LbmError(str(error).replace(f"{where}: {key}", where)) from None
