"""Chooses the image encoder that a config describes."""

from typing import Any

import pydantic

from lbm_jax.errors import LbmError
from lbm_jax.io import plugins
from lbm_jax.io.schema import Schema, read_json
from lbm_jax.model.config import ImageConfig, ModelConfig
from lbm_jax.model.encoders import hub
from lbm_jax.model.encoders.base import ImageEncoder
from lbm_jax.model.encoders.conv import ConvSpec
from lbm_jax.model.encoders.resnet import ResNetSpec
from lbm_jax.model.encoders.smolvlm import SmolVlmSpec
from lbm_jax.model.encoders.vit import VitSpec
from lbm_jax.model.params import Weights

_HUB_ENCODERS = (VitSpec, ResNetSpec, SmolVlmSpec)


class ImageEncoderReference(Schema):
    """Records all that a policy needs of its encoder's pretrained checkpoint. The policy holds the trained weights."""

    name: str
    revision: str
    spec: VitSpec | ResNetSpec | SmolVlmSpec

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_stored_vit(cls, data: Any) -> Any:
        """Renames `vit` to `spec`, since version 1 of a policy or a run may use that key."""
        if isinstance(data, dict):
            return {"spec" if key == "vit" else key: value for key, value in data.items()}
        return data

    def initial_weights(self, config: ModelConfig) -> Weights:
        """Reads the checkpoint's weights under the network's paths, or none if the config asks for random ones."""
        if not config.image.pretrained:
            return {}
        pretrained = hub.locate(self.name, self.revision, "image")
        weights = self.spec.for_depth(config.depth).load_weights(pretrained, config.image.size)
        return {f"{self.spec.scope}/{path}": weight for path, weight in weights.items()}


def configured_encoder(config: ImageConfig) -> ImageEncoder:
    """Returns the encoder of a config that names no checkpoint: the user's class, a ViT or the convolutional stem."""
    if plugins.is_code(config.encoder):
        encoder: ImageEncoder = plugins.instantiate("model.image.encoder", config.encoder, ImageEncoder)
        check_size(config, encoder)
        return encoder
    return VitSpec.from_config(config) if config.depth else ConvSpec.from_config(config)


def describe_checkpoint(config: ImageConfig, *, download: bool = True) -> ImageEncoderReference:
    """Reads the sizes and the preprocessing of the checkpoint that `config.encoder` names."""
    pretrained = hub.locate(config.encoder, role="image", download=download)
    with hub.reading(pretrained):
        values = read_json(pretrained.folder / "config.json")
        spec = next(filter(None, (kind.from_checkpoint(pretrained, values) for kind in _HUB_ENCODERS)), None)
    if spec is None:
        raise hub.unusable(pretrained, "is of another kind of model")
    check_size(config, spec)
    spec = spec if config.pretrained else spec.for_random_weights()
    return ImageEncoderReference(name=pretrained.name, revision=pretrained.revision, spec=spec.with_skip(config.skip))


def check_size(config: ImageConfig, encoder: ImageEncoder) -> None:
    """Checks that the image size is a multiple of the encoder's patch size."""
    if config.size % encoder.size_multiple:
        raise LbmError(
            f"model.image.size ({config.size}) must be a multiple of {config.encoder}'s patch, "
            f"{encoder.size_multiple}. Change it."
        )
