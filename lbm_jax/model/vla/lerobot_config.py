"""Reads the `config.json` of LeRobot's SmolVLA into this project's config."""

from typing import Any, Literal, Self

import pydantic
from pydantic import PositiveFloat, PositiveInt

from lbm_jax.io.schema import KeyProblem, Schema
from lbm_jax.model.config import SMOLVLA, ImageConfig, ModelConfig, TextConfig
from lbm_jax.model.encoders.smolvlm import SmolVlmSpec
from lbm_jax.model.vla.network import TIME_PERIODS

_ROPE_BASE = 10_000.0  # LeRobot has it in every layer, whatever the VLM was trained with.
# The keys that would make another network, with the only value that is implemented. Each is LeRobot's default.
_FIXED = {
    "attention_mode": "cross_attn",
    "self_attn_every_n_layers": 2,
    "add_image_special_tokens": False,
    "adapt_to_pi_aloha": False,
    "use_delta_joint_actions_aloha": False,
    "min_period": TIME_PERIODS[0],
    "max_period": TIME_PERIODS[1],
    "use_peft": False,
}
_REMEDY = "Start from a checkpoint that has that, such as hf://lerobot/smolvla_base"


class LeRobotSchema(Schema):
    """Reads some keys of one of LeRobot's files, and ignores the others."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        return data


class Feature(LeRobotSchema):
    """Describes one input or output of a policy."""

    type: str
    shape: tuple[PositiveInt, ...] = pydantic.Field(min_length=1)


class LeRobotConfig(LeRobotSchema):
    """Holds the keys that decide what the checkpoint computes, with LeRobot's defaults."""

    type: Literal["smolvla"]
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    chunk_size: PositiveInt = 50
    max_state_dim: PositiveInt = 32
    max_action_dim: PositiveInt = 32
    resize_imgs_with_padding: tuple[PositiveInt, PositiveInt] = (512, 512)
    tokenizer_max_length: int = pydantic.Field(default=48, ge=2, le=512)
    num_steps: PositiveInt = 10
    num_vlm_layers: int = 16
    num_expert_layers: int = -1
    expert_width_multiplier: PositiveFloat = 0.75

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _check_is_implemented(cls, data: Any, read: pydantic.ValidatorFunctionWrapHandler) -> Self:
        config = read(data)
        needed = _FIXED | {
            "max_state_dim": config.max_action_dim,
            "resize_imgs_with_padding": [config.resize_imgs_with_padding[0]] * 2,
        }
        if config.num_expert_layers > 0:
            needed["num_expert_layers"] = config.num_vlm_layers
        values = data | config.model_dump(mode="json")
        for key, value in needed.items():
            if (found := values.get(key, value)) != value:
                raise KeyProblem(key, problem=f"it is {found!r}, and only {value!r} is implemented. {_REMEDY}")
        return config

    def backbone(self, vlm: SmolVlmSpec) -> SmolVlmSpec:
        """Returns the VLM as LeRobot runs it."""
        return vlm.model_copy(update={"decoder": vlm.decoder.model_copy(update={"rope_base": _ROPE_BASE})})

    def model_values(self, vlm: SmolVlmSpec, name: str) -> dict[str, Any]:
        """Returns the keys of a `ModelConfig`. `name` is where the VLM's config and tokenizer were found."""
        return ModelConfig().model_dump() | {
            "network": SMOLVLA,
            "horizon": self.chunk_size,
            "width": int(vlm.decoder.width * self.expert_width_multiplier),
            "depth": min(self.num_vlm_layers, vlm.decoder.depth) if self.num_vlm_layers > 0 else vlm.decoder.depth,
            "history": 0,
            "dtype": "auto",
            "scan": True,
            "euler_steps": self.num_steps,
            "time_shift": 1.0,
            "image": ImageConfig(encoder=name, size=self.resize_imgs_with_padding[0]),
            "text": TextConfig(encoder=name, max_tokens=self.tokenizer_max_length),
        }
