"""The model's sizes. A new key needs a line in `io/upgrades.py`."""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from lbm_jax.io import plugins
from lbm_jax.io.schema import KeyProblem, Schema
from lbm_jax.robot.codec import CodecSettings

SMOLVLA = "smolvla"  # The value of `network` for the VLA, and the name of its built-in config.

# SmolVLA pads states and actions to 32 columns, and scales them linearly by their mean and standard deviation.
_SMOLVLA_CODEC = {"padded_columns": 32, "normalisation": "mean_std", "clip": 32.0}
_ALIGNMENT = 8  # cuDNN's attention needs heads of such a size, and matmuls like it.


def _check_multiple(config: Schema, key: str, divisor: str) -> None:
    if getattr(config, key) % getattr(config, divisor):
        values = f"{key} ({getattr(config, key)}) must be a multiple of {divisor} ({getattr(config, divisor)})"
        raise ValueError(f"{values}. Change one of them")


class ImageConfig(Schema):
    """Configures the image encoder, and the pooling of its features into tokens."""

    encoder: str = ""  # A checkpoint, which brings its own patch, channels, depth and heads; or FILE.py:CLASS.
    pretrained: bool = True  # False takes only the checkpoint's architecture.
    size: PositiveInt = 64
    crop: float = pydantic.Field(default=1.0, gt=0, le=1)
    patch: PositiveInt = 4
    channels: PositiveInt = 32
    convolutions: NonNegativeInt = 1
    depth: NonNegativeInt = 0  # Transformer layers, in place of the convolutions.
    heads: PositiveInt = 4
    skip: NonNegativeInt = 0  # The layer of a ViT whose output skips the later ones. 0 is none.
    keypoints: PositiveInt = 16
    tokens: PositiveInt = 1

    @property
    def checkpoint(self) -> str:
        """Returns the folder or the hub repository that `encoder` names, or "" if it names none."""
        return "" if plugins.is_code(self.encoder) else self.encoder

    @pydantic.model_validator(mode="after")
    def _check_divisors(self) -> Self:
        if not self.encoder:
            _check_multiple(self, "size", "patch")
            if self.depth:
                _check_multiple(self, "channels", "heads")
        _check_multiple(self, "keypoints", "tokens")
        return self


class TextConfig(Schema):
    """Configures the frozen text encoder, and how its features enter the model."""

    encoder: str = pydantic.Field(default="google-t5/t5-small", min_length=1)
    max_tokens: int = pydantic.Field(default=64, ge=2, le=512)
    width: PositiveInt = 64
    token_level: bool = False
    fold_case: bool = True  # For an encoder that was trained on lower case.


class ModelConfig(Schema):
    """Configures the network and its objective. A policy stores it."""

    # In place of the DiT: the VLA, or FILE.py:CLASS.
    network: str = pydantic.Field(default="", pattern=f"^{SMOLVLA}$|{plugins.NAME_PATTERN}")
    objective: str = pydantic.Field(default="", pattern=plugins.NAME_PATTERN)  # In place of flow matching.
    horizon: PositiveInt = 48
    width: PositiveInt = 128
    depth: PositiveInt = 3
    heads: PositiveInt = 4
    mlp_ratio: PositiveInt = 2
    steps_per_token: PositiveInt = 8
    step_width: PositiveInt = 32
    widen: bool = True  # `step_width` and `width` grow to the width of the robots' actions.
    own_heads: bool = True  # Each embodiment adds its own residual to the shared head.
    history: int = pydantic.Field(default=1, ge=0, le=16)
    history_seconds: PositiveFloat = 0.1
    history_images: bool = False  # False takes only the earlier states.
    history_velocity: bool = True  # An earlier state enters as the velocity since then, and not as it was.
    dtype: Literal["float32", "bfloat16", "auto"] = "float32"
    scan: bool = False
    remat: Literal["none", "products", "full"] = "none"
    cudnn: bool = True
    euler_steps: PositiveInt = 8
    time_shift: float = pydantic.Field(default=2.0, ge=1)
    image: ImageConfig = ImageConfig()
    text: TextConfig = TextConfig()

    @property
    def codec_settings(self) -> CodecSettings:
        settings = CodecSettings(
            horizon=self.horizon,
            image_size=self.image.size,
            image_crop=self.image.crop,
            history=self.history,
            history_seconds=self.history_seconds,
            history_images=self.history_images,
        )
        return settings.model_copy(update=_SMOLVLA_CODEC) if self.network == SMOLVLA else settings

    @property
    def recipe(self) -> str:
        """Names the built-in config whose training suits this kind of model, and from which a fine-tune starts."""
        if self.network == SMOLVLA:
            return SMOLVLA
        return "lbm_450m" if self.image.checkpoint else "mini"

    @property
    def code(self) -> dict[str, str]:
        """Returns the names of the user's classes in this config, by dotted key."""
        names = {"network": self.network, "objective": self.objective, "image.encoder": self.image.encoder}
        return {f"model.{key}": name for key, name in names.items() if plugins.is_code(name)}

    def with_code(self, change: Callable[[str], str]) -> Self:
        """Returns a copy with `change` applied to each name in `code`."""
        code = {key: change(name) for key, name in self.code.items()}
        update: dict[str, Any] = {key: code.get(f"model.{key}", getattr(self, key)) for key in ("network", "objective")}
        if encoder := code.get("model.image.encoder"):
            update["image"] = self.image.model_copy(update={"encoder": encoder})
        return self.model_copy(update=update)

    def spanning(self, columns: int, *, keep_width: bool = False) -> Self:
        """Returns the config widened for actions of so many `columns`, if `widen` is set.

        Fewer features could not move them all independently. With `keep_width`, only `step_width` grows.
        """

        def widened(size: int, multiple: int) -> int:
            return math.ceil(columns / multiple) * multiple if self.widen and size < columns else size

        width = self.width if keep_width else widened(self.width, _ALIGNMENT * self.heads)
        return self.model_copy(update={"width": width, "step_width": widened(self.step_width, _ALIGNMENT)})

    @pydantic.model_validator(mode="after")
    def _check_divisors(self) -> Self:
        if self.network != SMOLVLA:
            _check_multiple(self, "width", "heads")
            _check_multiple(self, "horizon", "steps_per_token")
        elif self.history:
            raise KeyProblem("history", problem=f"the network {SMOLVLA} takes no earlier observations. Set it to 0")
        elif odd := [key for key in ("width", "depth") if getattr(self, key) % 2]:
            raise KeyProblem(odd[0], problem=f"the network {SMOLVLA} needs an even number. Change it")
        return self


class FlowConfig(Schema):
    """Configures how training examples are noised. Inference needs none of it."""

    draws: PositiveInt = 2
    divisor_floor: float = pydantic.Field(default=1.0, gt=0, le=1)
    huber: float = pydantic.Field(default=0.1, ge=0)  # Larger errors count by their size, not its square. 0 is off.
    prefix_probability: float = pydantic.Field(default=0.1, ge=0, le=1)
    state_noise: float = pydantic.Field(default=0.1, ge=0)
    history_dropout: float = pydantic.Field(default=0.1, ge=0, le=1)


class AugmentConfig(Schema):
    """Sets the largest random change of each kind to an image, in either direction."""

    shift: float = pydantic.Field(default=0.05, ge=0, le=0.5)  # A share of the image's side.
    zoom: float = pydantic.Field(default=0.0, ge=0, le=0.5)
    brightness: float = pydantic.Field(default=0.0, ge=0, le=1)
    contrast: float = pydantic.Field(default=0.0, ge=0, le=1)
    saturation: float = pydantic.Field(default=0.0, ge=0, le=1)
    hue: float = pydantic.Field(default=0.0, ge=0, le=0.5)  # A share of the colour circle.
    repaint: float = pydantic.Field(default=0.0, ge=0, le=1)  # A share of each channel's range.

    @property
    def changes_images(self) -> bool:
        return any(amount for _, amount in self)
