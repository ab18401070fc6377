"""Experiment configs: ml_collections files and command-line overrides, checked once into frozen, typed values."""

import ast
import math
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lbm_jax.errors import LbmError, in_users_code, suggest
from lbm_jax.io import builtin, plugins
from lbm_jax.io.schema import Schema, validate
from lbm_jax.io.upgrades import REMOVED_KEYS
from lbm_jax.model.config import AugmentConfig, FlowConfig, ModelConfig

# Their files change from release to release. Any other file is the user's own, wherever it lies.
_RECIPES = "tiny", "mini", "multitask", "narrow_vit", "small", "lbm_450m", "smolvla"

S = TypeVar("S", bound=Schema)


class ParameterRule(Schema):
    """Changes how the weights that match a path pattern are trained."""

    pattern: str
    learning_rate_factor: NonNegativeFloat | None = None
    decay: bool | None = None


class OptimizerConfig(Schema):
    """Configures the optimizer, its learning rate schedule and the EMA."""

    learning_rate: PositiveFloat = 2e-3
    base_width: NonNegativeInt = 0  # The `model.width` that the learning rate is meant for. 0 is the model's own.
    muon: bool = True  # For the layers' matrices, in place of AdamW.
    warmup_steps: NonNegativeInt = 100
    final_factor: float = pydantic.Field(default=0.0, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat = 1.0
    encoder_factor: NonNegativeFloat = 0.1  # Multiplies the learning rate of a pretrained image encoder.
    freeze_encoder: bool = False  # A pretrained image encoder is not trained at all.
    ema_decay: float = pydantic.Field(default=0.999, ge=0, lt=1)
    rules: tuple[ParameterRule, ...] = ()


class TrainConfig(Schema):
    """Holds all the keys of a run. A new one, here or in a group, needs a line in `io/upgrades.py`."""

    mixture: str
    steps: NonNegativeInt
    batch_size: PositiveInt
    microbatch: NonNegativeInt = 0  # The most samples that a device computes at once. 0 is no limit.
    block_frames: int = pydantic.Field(default=64, ge=1, le=4096)
    one_batch: bool = False
    seed: int = pydantic.Field(default=0, ge=0, lt=2**31)
    log_every: PositiveInt = 50
    save_every: PositiveInt = 1000
    save_minutes: NonNegativeFloat = 0.0
    keep_last: PositiveInt = 2
    keep_every: NonNegativeInt = 0
    stall_seconds: NonNegativeInt = 1800
    skip_limit: int = pydantic.Field(default=5, ge=1, le=100)
    wandb: str = pydantic.Field(default="", pattern=r"^([^/]+(/[^/]+)?)?$")
    held_out_batches: NonNegativeInt = 4
    held_out_errors: bool = False
    workers: NonNegativeInt | Literal["auto"] = "auto"
    frame_cache_gb: NonNegativeFloat = 8.0
    feature_cache_gb: NonNegativeFloat = 0.0
    fsdp: PositiveInt | Literal["auto"] = "auto"
    sample_transform: str = pydantic.Field(default="", pattern=plugins.NAME_PATTERN)
    optimizer: OptimizerConfig = OptimizerConfig()
    flow: FlowConfig = FlowConfig()
    augment: AugmentConfig = AugmentConfig()
    model: ModelConfig = ModelConfig()

    def check_feature_cache(self) -> None:
        """Raises `LbmError` if features are to be cached that would differ from step to step."""
        if self.feature_cache_gb and not self.freezes_encoder:
            raise LbmError(
                "feature_cache_gb: it needs a pretrained image encoder and optimizer.freeze_encoder=true. Set those, "
                "or set it to 0."
            )

    @property
    def freezes_encoder(self) -> bool:
        """Tells whether the model has a pretrained image encoder that is not trained."""
        return self.optimizer.freeze_encoder and bool(self.model.image.checkpoint) and self.model.image.pretrained

    @property
    def has_fixed_views(self) -> bool:
        """Tells whether a sample is augmented alike in every epoch, because its features are cached."""
        return bool(self.feature_cache_gb) and self.augment.changes_images

    def width_factor(self, width: int) -> float:
        """Returns the learning rate factor of the matrices whose input grows with the `width`, as in muP.

        An update then changes their outputs as much as at `optimizer.base_width`. Its spectral norm grows with the
        width under Adam, and with the square root under Muon.
        """
        ratio = (self.optimizer.base_width or width) / width
        return math.sqrt(ratio) if self.optimizer.muon else ratio

    @property
    def encoder_share(self) -> float:
        """Returns the share of the image encoder's forward and backward pass that a train step computes."""
        return 1 / 3 if self.freezes_encoder else 1.0

    @property
    def code(self) -> dict[str, str]:
        """Returns the names of the user's classes in this config, by dotted key."""
        return self.model.code | ({"sample_transform": self.sample_transform} if self.sample_transform else {})


def load_config(name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """Returns the checked config of a built-in name, such as "mini", or of a Python file.

    `overrides` has dotted keys, such as `{"optimizer.learning_rate": 1e-4}`. Text is converted to each key's own type.
    Only the overrides and the keys of the user's own file count as stated, and a resume keeps the others as stored.
    """
    name = os.fspath(name)
    path = builtin.find("config", name)
    values = {key: value for key, value in _run_file(path).items() if key not in REMOVED_KEYS}
    validate(str(path), TrainConfig, {"mixture": "", "steps": 1, "batch_size": 1} | values)
    stated = {*_own_keys(path, values), *(overrides or {})}
    for key, value in (overrides or {}).items():
        set_key(values, key, os.fspath(value) if isinstance(value, os.PathLike) else value, f"--config.{key}: {path}")
    where = f"{path} with its overrides" if overrides else str(path)
    for key, code in validate(where, TrainConfig, values).code.items():
        set_key(values, key, plugins.anchored(code), where)
    return stating(validate(where, TrainConfig, values), stated)


def stating(config: S, keys: Collection[str]) -> S:
    """Returns an equal config in which only these dotted keys count as set. A resume keeps the rest as stored."""
    values = dict(config)
    for name, value in values.items():
        if isinstance(value, Schema):
            values[name] = stating(value, [key.partition(".")[2] for key in keys if key.startswith(f"{name}.")])
    return config.model_construct({key.partition(".")[0] for key in keys}, **values)


def recipe_name(name: str) -> str:
    """Returns the built-in config that a name or a path stands for, or "" for the user's own file."""
    reference = builtin.reference("config", builtin.find("config", name))
    return reference if reference in _RECIPES else ""


def _own_keys(path: Path, values: Mapping[str, Any]) -> list[str]:
    """Returns the dotted keys that a config file states itself.

    A file that runs a built-in one, as `tiny` runs `mini.py`, states only the keys that it changes or writes.
    """
    if recipe_name(str(path)):
        return []
    text = path.read_bytes()
    parents = [name for name in _RECIPES if any(f"{start}{name}.py".encode() in text for start in "\"'/")]
    inherited = [leaf for name in parents for leaf in leaves(_run_file(builtin.find("config", name)))]
    # A key that is set to its inherited value shows only in the text, as an attribute or a string.
    nodes = list(ast.walk(ast.parse(text)))
    written = {each.attr for each in nodes if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)}
    written |= {str(each.value).rpartition(".")[2] for each in nodes if isinstance(each, ast.Constant)}
    return [".".join(keys) for keys, value in leaves(values) if (keys, value) not in inherited or keys[-1] in written]


def set_key(values: dict[str, Any], key: str, value: Any, where: str) -> None:
    """Sets a dotted `key` in the nested `values`. `where` starts the error's message if there is no such key."""
    if key in REMOVED_KEYS:  # A robot's file or a sweep's may have been written with it.
        return
    if key not in (known := list(config_keys(TrainConfig))):
        raise LbmError(f"{where} has no such key. {_nearest_key(key, known)}")
    *groups, leaf = key.split(".")
    for each in groups:
        values = values.setdefault(each, {})
    values[leaf] = value


def leaves(values: Mapping[Any, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields the key path and the value of each leaf of a nested mapping, skipping those that are None."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from (((str(key), *keys), leaf) for keys, leaf in leaves(value))
        elif value is not None:
            yield (str(key),), value


def _nearest_key(key: str, known: list[str]) -> str:
    group, _, leaf = key.rpartition(".")
    # A key in the wrong group is more likely than a misspelling of some other key.
    if misplaced := [other for other in known if other.rpartition(".")[2] == leaf]:
        return f"Did you mean '{misplaced[0]}'?"
    for prefix, name in ((f"{key}.", ""), (f"{group}.", leaf)):
        if members := {other.removeprefix(prefix).partition(".")[0] for other in known if other.startswith(prefix)}:
            return f"Under '{prefix[:-1]}': {suggest(name, members)}"
    return suggest(key, known if group else {other.partition(".")[0] for other in known})


def _run_file(path: Path) -> dict[str, Any]:
    try:
        return dict(plugins.run_file(path).get_config().to_dict())
    except Exception as error:  # The file is the user's own code.
        raise LbmError(
            f"{in_users_code(path, error)}. "
            "A config is a Python file whose get_config() returns an ml_collections.ConfigDict."
        ) from None


def config_keys(schema: type[Schema], prefix: str = "") -> Iterator[str]:
    """Yields the dotted name of every key of a schema, including those in its groups."""
    for name, field in schema.model_fields.items():
        if isinstance(field.default, Schema):
            yield from config_keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name
