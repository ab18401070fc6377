"""The sizes of pretrained encoders, found without the network."""

from lbm_jax.model.config import ImageConfig, TextConfig
from lbm_jax.model.pretrained import hub, image_encoder
from lbm_jax.model.pretrained.text_encoder import TextEncoder
from lbm_jax.model.transformer import TransformerSpec
from lbm_jax.model.vit import VitSpec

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


def vit(config: ImageConfig) -> VitSpec | None:
    if not config.encoder:
        return None
    if config.encoder not in VITS:
        return image_encoder.describe(hub.locate(config.encoder, role="image", download=False), config.size).vit
    image_encoder.check_size(config.encoder, VITS[config.encoder], config.size)
    return VITS[config.encoder]
