"""The image tower of a SigLIP or CLIP checkpoint: its sizes, its preprocessing and its weights."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from lbm_jax.errors import LbmError
from lbm_jax.files.documents import Schema, read_json
from lbm_jax.model.pretrained import checkpoint
from lbm_jax.model.pretrained.hub import PREPROCESSOR_FILE, Pretrained
from lbm_jax.model.stack import Compute
from lbm_jax.model.vit import Vit, VitSpec
from lbm_jax.model.weights import Skeleton, Weights

_KINDS = ("siglip", "siglip_vision_model", "clip", "clip_vision_model")
_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


class ImageEncoderReference(Schema):
    """All that a policy needs of it. Its trained weights are among the policy's own."""

    name: str
    revision: str
    vit: VitSpec


def describe(pretrained: Pretrained, size: int) -> ImageEncoderReference:
    with checkpoint.reading(pretrained) as transformers:
        if read_json(pretrained.folder / "config.json").get("model_type") not in _KINDS:
            raise checkpoint.unusable(pretrained, "is not a SigLIP or CLIP model")
        whole = transformers.AutoConfig.from_pretrained(pretrained.folder, trust_remote_code=False)
        config, steps = getattr(whole, "vision_config", whole), read_json(pretrained.folder / PREPROCESSOR_FILE)
        vit = VitSpec.model_validate(
            {
                "transformer": checkpoint.tower_spec(config),
                "patch": config.patch_size,
                "clip": config.model_type.startswith("clip"),
                "mean": steps["image_mean"] if steps.get("do_normalize", True) else (0, 0, 0),
                "std": steps["image_std"] if steps.get("do_normalize", True) else (1, 1, 1),
                "filter": _FILTERS.get(steps.get("resample"), "bicubic"),
            }
        )
    check_size(pretrained.name, vit, size)
    return ImageEncoderReference(name=pretrained.name, revision=pretrained.revision, vit=vit)


def check_size(name: str, vit: VitSpec, size: int) -> None:
    if size % vit.patch:
        raise LbmError(f"model.image.size ({size}) must be a multiple of {name}'s patch, {vit.patch}. Change it.")


def load_vit(pretrained: Pretrained, spec: VitSpec, size: int) -> Weights:
    """For pictures of `size` pixels a side, whatever the checkpoint was trained at."""

    def convert(read: checkpoint.Read) -> dict[str, Any]:
        kernel, positions = read("embeddings.patch_embedding.weight"), read("embeddings.position_embedding.weight")
        weights = checkpoint.transformer_weights(read, spec.transformer, "post_layernorm")
        weights["embed/kernel"] = kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))
        weights["positions"] = _regrid(positions[int(spec.clip) :], size // spec.patch)
        if not spec.clip:
            return weights | {"embed/bias": read("embeddings.patch_embedding.bias")}
        weights["class_token"] = read("embeddings.class_embedding") + positions[0]
        return weights | checkpoint.module_weights(read, "first_norm", ["pre_layrnorm"])  # So spelled there.

    skeleton = Skeleton(lambda rngs: Vit(spec, size, Compute(), rngs=rngs))
    return checkpoint.load_weights(pretrained, skeleton, "vision_model.", convert)


def _regrid(positions: Float[np.ndarray, "patches width"], side: int) -> Float[np.ndarray, "side_squared width"]:
    before, width = math.isqrt(len(positions)), positions.shape[1]
    grid = jax.image.resize(positions.reshape(before, before, width), (side, side, width), "bicubic")
    return np.asarray(grid).reshape(-1, width)
