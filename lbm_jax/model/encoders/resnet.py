"""ResNet (He et al., 2015) without its pooling and classifier, from timm's or transformers' checkpoints."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8
from pydantic import PositiveInt

from lbm_jax.model.encoders import hub
from lbm_jax.model.encoders.base import HubEncoder, read_preprocessing
from lbm_jax.model.encoders.hub import Pretrained
from lbm_jax.model.layers.stack import Compute
from lbm_jax.model.params import Skeleton, Weights

_EPSILON = 1e-5  # PyTorch's default, which both libraries keep.
_CHANNELS_PER_GROUP = 16  # As in Diffusion Policy.
_BOTTLENECK_REDUCTION = 4
_TIMM_DEPTHS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
# transformers' other settings, at the only values that are implemented.
_FIXED = {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False}


class _Shape(NamedTuple):
    """Holds the sizes of one convolution."""

    inputs: int
    outputs: int
    kernel: int
    stride: int


class _BlockShape(NamedTuple):
    stage: int
    number: int  # Within its stage.
    layers: tuple[_Shape, ...]
    shortcut: _Shape | None


class ResNetSpec(HubEncoder):
    """Describes a ResNet's sizes and its kind of norm."""

    scope = "resnet"

    stem: PositiveInt
    channels: tuple[PositiveInt, ...]  # The output channels of each stage.
    depths: tuple[PositiveInt, ...]
    bottleneck: bool
    # Batch statistics would differ between devices and between a model and its EMA. So a pretrained network keeps its
    # own as a fixed scale and shift, and one from scratch uses group norm.
    group_norm: bool = False

    @classmethod
    def from_checkpoint(cls, pretrained: Pretrained, config: dict[str, Any]) -> Self | None:
        if (name := config.get("architecture")) in _TIMM_DEPTHS:
            bottleneck = name not in ("resnet18", "resnet34")
            steps = config["pretrained_cfg"]
            return cls(
                stem=64,
                channels=tuple(64 * 2**stage * (_BOTTLENECK_REDUCTION if bottleneck else 1) for stage in range(4)),
                depths=_TIMM_DEPTHS[name],
                bottleneck=bottleneck,
                mean=steps["mean"],
                std=steps["std"],
                filter=steps["interpolation"],
            )
        if config.get("model_type") != "resnet":
            return None
        for key, value in _FIXED.items():
            if config.get(key, value) != value:
                raise hub.unusable(pretrained, f"has the unsupported {key} {config[key]!r}")
        return cls(
            stem=config["embedding_size"],
            channels=config["hidden_sizes"],
            depths=config["depths"],
            bottleneck=config["layer_type"] == "bottleneck",
            **read_preprocessing(pretrained),
        )

    def for_random_weights(self) -> Self:
        return self.model_copy(update={"group_norm": True})

    def build(self, size: int, compute: Compute, rngs: nnx.Rngs) -> "ResNet":
        return ResNet(self, compute.dtype, rngs=rngs)

    def feature_shape(self, size: int) -> tuple[int, int]:
        return math.ceil(size / 2 ** (1 + len(self.depths))), self.channels[-1]

    def multiply_adds(self, size: int) -> int:
        total = math.ceil(size / 2) ** 2 * 3 * 7**2 * self.stem
        side = math.ceil(size / 4)
        for block in self.blocks():
            for layer in block.layers:
                side = math.ceil(side / layer.stride)
                total += side**2 * layer.inputs * layer.outputs * layer.kernel**2
            if block.shortcut:
                total += side**2 * block.shortcut.inputs * block.shortcut.outputs
        return total

    def blocks(self) -> Iterator[_BlockShape]:
        """Yields the shape of each residual block, in order."""
        inputs = self.stem
        for stage, (outputs, depth) in enumerate(zip(self.channels, self.depths, strict=True)):
            for number in range(depth):
                stride = 2 if stage and not number else 1
                inner = outputs // _BOTTLENECK_REDUCTION
                basic = _Shape(inputs, outputs, 3, stride), _Shape(outputs, outputs, 3, 1)
                narrow = _Shape(inputs, inner, 1, 1), _Shape(inner, inner, 3, stride), _Shape(inner, outputs, 1, 1)
                shortcut = _Shape(inputs, outputs, 1, stride) if stride > 1 or inputs != outputs else None
                yield _BlockShape(stage, number, narrow if self.bottleneck else basic, shortcut)
                inputs = outputs

    def load_weights(self, pretrained: Pretrained, size: int) -> Weights:
        names = dict(self._timm_names() if pretrained.is_timm else self._transformers_names())

        def convert(read: hub.Read) -> Weights:
            weights = {}
            for ours, (convolution, norm) in names.items():
                scale = read(f"{norm}.weight")
                bias = read(f"{norm}.bias")
                if not self.group_norm:
                    scale = scale / np.sqrt(read(f"{norm}.running_var") + _EPSILON)
                    bias = bias - scale * read(f"{norm}.running_mean")
                weights[f"{ours}/convolution/kernel"] = read(f"{convolution}.weight").transpose(2, 3, 1, 0)
                weights[f"{ours}/norm/scale"] = scale
                weights[f"{ours}/norm/bias"] = bias
            return weights

        skeleton = Skeleton(functools.partial(self.build, size, Compute()))
        return hub.load_weights(pretrained, skeleton, "resnet.", convert)

    def _timm_names(self) -> Iterator[tuple[str, tuple[str, str]]]:
        """Yields each of our layers, with the checkpoint's names for its convolution and its norm."""
        yield "first", ("conv1", "bn1")
        for place, block in enumerate(self.blocks()):
            theirs = f"layer{block.stage + 1}.{block.number}"
            for number in range(len(block.layers)):
                yield f"blocks/{place}/layers/{number}", (f"{theirs}.conv{number + 1}", f"{theirs}.bn{number + 1}")
            if block.shortcut:
                yield f"blocks/{place}/shortcut", (f"{theirs}.downsample.0", f"{theirs}.downsample.1")

    def _transformers_names(self) -> Iterator[tuple[str, tuple[str, str]]]:
        def parts(layer: str) -> tuple[str, str]:
            return f"{layer}.convolution", f"{layer}.normalization"

        yield "first", parts("embedder.embedder")
        for place, block in enumerate(self.blocks()):
            theirs = f"encoder.stages.{block.stage}.layers.{block.number}"
            for number in range(len(block.layers)):
                yield f"blocks/{place}/layers/{number}", parts(f"{theirs}.layer.{number}")
            if block.shortcut:
                yield f"blocks/{place}/shortcut", parts(f"{theirs}.shortcut")


class _FrozenBatchNorm(nnx.Module):
    def __init__(self, channels: int) -> None:
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))

    def __call__(self, x: Float[Array, "*shape channels"]) -> Float[Array, "*shape channels"]:
        return (x * self.scale[...] + self.bias[...]).astype(x.dtype)


class _Layer(nnx.Module):
    """Applies a convolution and its norm."""

    def __init__(self, shape: _Shape, *, group_norm: bool, dtype: str, rngs: nnx.Rngs) -> None:
        self.convolution = nnx.Conv(
            shape.inputs,
            shape.outputs,
            (shape.kernel, shape.kernel),
            shape.stride,
            padding=shape.kernel // 2,  # "SAME" pads only one side of a strided convolution.
            use_bias=False,
            dtype=dtype,
            rngs=rngs,
        )
        groups = shape.outputs // math.gcd(shape.outputs, _CHANNELS_PER_GROUP)
        self.norm = (
            nnx.GroupNorm(shape.outputs, groups, epsilon=_EPSILON, use_fast_variance=False, dtype=dtype, rngs=rngs)
            if group_norm
            else _FrozenBatchNorm(shape.outputs)
        )

    def __call__(self, x: Float[Array, "images _ _ inputs"]) -> Float[Array, "images _ _ outputs"]:
        return self.norm(self.convolution(x))


class _Block(nnx.Module):
    def __init__(self, shape: _BlockShape, layer: functools.partial[_Layer]) -> None:
        self.layers = nnx.List(layer(each) for each in shape.layers)
        self.shortcut = layer(shape.shortcut) if shape.shortcut else None

    def __call__(self, x: Float[Array, "images _ _ inputs"]) -> Float[Array, "images _ _ outputs"]:
        *inner, last = self.layers
        hidden = x
        for layer in inner:
            hidden = nnx.relu(layer(hidden))
        return nnx.relu(last(hidden) + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    """Maps images to the feature map of a ResNet's last stage."""

    def __init__(self, spec: ResNetSpec, dtype: str, *, rngs: nnx.Rngs) -> None:
        layer = functools.partial(_Layer, group_norm=spec.group_norm, dtype=dtype, rngs=rngs)
        self.spec = spec
        self.first = layer(_Shape(3, spec.stem, 7, 2))
        self.blocks = nnx.List(_Block(shape, layer) for shape in spec.blocks())

    def __call__(self, pixels: UInt8[Array, "images size size 3"]) -> Float[Array, "images rows columns channels"]:
        x = nnx.relu(self.first(self.spec.standardise(pixels)))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return x
