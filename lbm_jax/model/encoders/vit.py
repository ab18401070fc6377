"""The vision transformer of SigLIP, CLIP and DINOv2, without their pooling: every patch keeps its features."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8
from pydantic import NonNegativeInt, PositiveInt

from lbm_jax.model.config import ImageConfig
from lbm_jax.model.encoders import hub
from lbm_jax.model.encoders.base import HubEncoder, read_preprocessing, to_patches
from lbm_jax.model.encoders.hub import Pretrained
from lbm_jax.model.layers.linear import Projection, rms_norm
from lbm_jax.model.layers.stack import Compute
from lbm_jax.model.layers.transformer import Transformer, TransformerSpec, make_norm
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.runtime import devices

_KINDS = ("siglip", "siglip_vision_model", "clip", "clip_vision_model", "dinov2")
_DINOV2_LAYER = {
    "attention_norm": ["norm1"],
    "qkv": [f"attention.attention.{part}" for part in ("query", "key", "value")],
    "attention_out": ["attention.output.dense"],
    "mlp_norm": ["norm2"],
    "mlp_in": ["mlp.fc1"],
    "mlp_out": ["mlp.fc2"],
}
_CUBIC_SLOPE = -0.75  # PyTorch's. JAX's own bicubic filter has -0.5, and would give other features.
_LAST_WEIGHT = (
    0.3  # Beside an early layer. At 1, the last layer's features blur the positions that the early ones have.
)

# From scratch, a large part that all patches share keeps the last norm nearly linear, so that an object stands out from
# the bare table as it does in the pixels.
_COMMON = nnx.initializers.normal(2.0)


def _by_colour(key: Array, shape: Sequence[int], dtype: Any = jnp.float32) -> Float[Array, "pixels_and_colours width"]:
    """Initialises the patch embedding mostly alike for all pixels, so that an object looks alike across a patch."""
    pixels = shape[0] // 3
    (common, own) = jax.random.split(key)
    mix = jax.random.normal(common, (3, shape[1]), dtype)
    return (jnp.tile(mix - 0.7 * mix.mean(axis=0), (pixels, 1)) * 4 + jax.random.normal(own, shape, dtype)) / pixels


class VitSpec(HubEncoder):
    """Describes a vision transformer's sizes and its variant."""

    scope = "vit"

    transformer: TransformerSpec
    patch: PositiveInt
    clip: bool = False  # A class token, a norm before the first layer, and no bias on the patches.
    dinov2: bool = False  # A class token.
    skip: NonNegativeInt = 0  # The layer whose output is added to the last one's. 0 is none.

    @classmethod
    def from_config(cls, config: ImageConfig) -> Self:
        """Returns a ViT with the config's sizes, for training from scratch."""
        width = config.channels
        layers = TransformerSpec(
            width=width, depth=config.depth, heads=config.heads, head_width=width // config.heads, hidden=4 * width
        )
        return cls(transformer=layers, patch=config.patch).with_skip(config.skip)

    @classmethod
    def from_checkpoint(cls, pretrained: Pretrained, config: dict[str, Any]) -> Self | None:
        if (kind := config.get("model_type")) not in _KINDS:
            return None
        with hub.reading(pretrained) as transformers:
            whole = transformers.AutoConfig.from_pretrained(pretrained.folder, trust_remote_code=False)
        tower = getattr(whole, "vision_config", whole)
        if kind == "dinov2":
            if tower.use_swiglu_ffn:
                raise hub.unusable(pretrained, "has the unsupported use_swiglu_ffn")
            tower.intermediate_size = int(tower.hidden_size * tower.mlp_ratio)
        return cls(
            transformer=hub.tower_spec(tower).model_copy(update={"layer_scale": kind == "dinov2"}),
            patch=tower.patch_size,
            clip=kind.startswith("clip"),
            dinov2=kind == "dinov2",
            **read_preprocessing(pretrained),
        )

    def with_skip(self, layer: int) -> Self:
        return self.model_copy(update={"skip": layer if layer < self.transformer.depth else 0})

    @property
    def size_multiple(self) -> int:
        return self.patch

    @property
    def has_class_token(self) -> bool:
        return self.clip or self.dinov2

    def build(self, size: int, compute: Compute, rngs: nnx.Rngs) -> "Vit":
        return Vit(self, size, compute, rngs=rngs)

    def feature_shape(self, size: int) -> tuple[int, int]:
        return size // self.patch, self.transformer.width

    def multiply_adds(self, size: int) -> int:
        layers = self.transformer
        patches = (size // self.patch) ** 2
        tokens = patches + self.has_class_token
        attention = layers.heads * layers.head_width * (4 * layers.width + 2 * tokens)
        embedding = patches * 3 * self.patch**2 * layers.width
        return embedding + layers.depth * tokens * (attention + 2 * layers.width * layers.hidden)

    def resize_weights(self, weights: Weights, size: int) -> Weights:
        positions = np.asarray(weights["positions"])
        before = math.isqrt(len(positions))
        along = _bicubic(before, size // self.patch)
        grid = np.einsum("ay,yxc,bx->abc", along, positions.reshape(before, before, -1), along, optimize=True)
        return weights | {"positions": grid.reshape(-1, positions.shape[1])}

    def load_weights(self, pretrained: Pretrained, size: int) -> Weights:
        def convert(read: hub.Read) -> Weights:
            return self.resize_weights(self.read_weights(read), size)

        skeleton = Skeleton(functools.partial(self.build, size, Compute()))
        return hub.load_weights(pretrained, skeleton, "dinov2." if self.dinov2 else "vision_model.", convert)

    def read_weights(self, read: hub.Read) -> Weights:
        """Converts a checkpoint's tensors, at the image size that they were trained at."""
        weights = self._dinov2_weights(read) if self.dinov2 else self._tower_weights(read)
        kernel = weights["embed/kernel"]
        weights["embed/kernel"] = kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))
        if self.has_class_token:
            weights["class_token"] = weights["class_token"] + weights["positions"][0]
            weights["positions"] = weights["positions"][1:]
        return weights

    def _tower_weights(self, read: hub.Read) -> Weights:
        weights = hub.transformer_weights(read, self.transformer, "post_layernorm")
        weights["embed/kernel"] = read("embeddings.patch_embedding.weight")
        weights["positions"] = read("embeddings.position_embedding.weight")
        if not self.clip:
            return weights | {"embed/bias": read("embeddings.patch_embedding.bias")}
        weights["class_token"] = read("embeddings.class_embedding")
        return weights | hub.module_weights(read, "first_norm", ["pre_layrnorm"])  # CLIP's own spelling.

    def _dinov2_weights(self, read: hub.Read) -> Weights:
        weights = hub.transformer_weights(read, self.transformer, "layernorm", "encoder.layer.{}.", _DINOV2_LAYER)
        for ours, theirs in (("attention_scale", "layer_scale1"), ("mlp_scale", "layer_scale2")):
            scales = [read(f"encoder.layer.{number}.{theirs}.lambda1") for number in range(self.transformer.depth)]
            weights[f"transformer/layers/{ours}"] = np.stack(scales)
        return weights | {
            "embed/kernel": read("embeddings.patch_embeddings.projection.weight"),
            "embed/bias": read("embeddings.patch_embeddings.projection.bias"),
            "positions": read("embeddings.position_embeddings")[0],
            "class_token": read("embeddings.cls_token")[0, 0],
        }


def _bicubic(before: int, after: int) -> Float[np.ndarray, "after before"]:
    """Returns cubic convolution along one side as a matrix. The edge is repeated outwards."""
    wanted = (np.arange(after)[:, None] + 0.5) * before / after - 0.5
    taps = np.floor(wanted).astype(int) + np.arange(-1, 3)
    distance = np.abs(wanted - taps)
    near = np.polyval([_CUBIC_SLOPE + 2, -_CUBIC_SLOPE - 3, 0, 1], distance)
    far = _CUBIC_SLOPE * np.polyval([1, -5, 8, -4], distance)
    matrix = np.zeros((after, before), np.float32)
    np.add.at(matrix, (np.arange(after)[:, None], taps.clip(0, before - 1)), np.where(distance <= 1, near, far))
    return matrix


class Vit(nnx.Module):
    """Maps images to a grid with the features of each patch."""

    def __init__(self, spec: VitSpec, size: int, compute: Compute, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        width = spec.transformer.width
        self.embed = Projection(
            3 * spec.patch**2,
            width,
            use_bias=not spec.clip,
            kernel_init=_by_colour,
            bias_init=_COMMON,
            dtype=compute.dtype,
            rngs=rngs,
        )
        self.positions = nnx.Param(0.02 * rngs.params.normal(((size // spec.patch) ** 2, width)))
        self.class_token = nnx.Param(jnp.zeros(width)) if spec.has_class_token else None
        self.first_norm = make_norm(spec.transformer, compute.dtype, rngs) if spec.clip else None
        if devices.platform() == "cpu":  # A scan copies all that the gradient needs, which costs a CPU a third more.
            compute = dataclasses.replace(compute, scan=False)
        self.transformer = Transformer(spec.transformer, compute, rngs=rngs)

    def __call__(self, pixels: UInt8[Array, "images size size 3"]) -> Float[Array, "images rows columns width"]:
        patches = self.embed(to_patches(self.spec.standardise(pixels), self.spec.patch))
        count, rows, columns, width = patches.shape
        x = patches.reshape(count, -1, width) + self.positions[...]
        if self.class_token is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.class_token[...], (count, 1, width)), x], axis=1)
        if self.first_norm is not None:
            x = self.first_norm(x)
        return self._features(x)[:, -rows * columns :].reshape(patches.shape)

    def _features(self, x: Float[Array, "images tokens width"]) -> Float[Array, "images tokens width"]:
        if not self.spec.skip:
            return self.transformer(x)
        last, early = self.transformer.with_early(x, self.spec.skip)
        return rms_norm(early) + _LAST_WEIGHT * rms_norm(last)
