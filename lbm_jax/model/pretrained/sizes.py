"""The sizes of pretrained encoders, found without the network."""

from lbm_jax.model.config import ImageConfig, TextConfig
from lbm_jax.model.encoders import choice
from lbm_jax.model.encoders.base import ImageEncoder
from lbm_jax.model.encoders.vit import VitSpec
from lbm_jax.model.pretrained import hub
from lbm_jax.model.pretrained.text_encoder import TextEncoder
from lbm_jax.model.transformer import TransformerSpec

# Those of the built-in configs, so that they need no download.
_SIGLIP = "google/siglip-base-patch16-224"
TEXT_FEATURES = {"google-t5/t5-small": 512, _SIGLIP: 768}
VITS = {
    _SIGLIP: VitSpec(
        transformer=TransformerSpec(width=768, depth=12, heads=12, head_width=64, hidden=3072),
        patch=16,
        filter="bicubic",
    )
}


def text_features(config: TextConfig) -> int:
    if config.encoder in TEXT_FEATURES:
        return TEXT_FEATURES[config.encoder]
    return TextEncoder(hub.locate(config.encoder, download=False), config.max_tokens).features


def image_encoder(config: ImageConfig) -> ImageEncoder:
    if not config.encoder:
        return choice.built_in_encoder(config)
    if config.encoder not in VITS:
        return choice.describe_checkpoint(config, download=False).spec
    choice.check_size(config, VITS[config.encoder])
    return VITS[config.encoder]
