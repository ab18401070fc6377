"""A config's model and its largest batch as shapes, found without any data or network."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.config import ImageConfig, TextConfig
from lbm_jax.model.encoders import choice, hub, token_ids
from lbm_jax.model.encoders.base import ImageEncoder
from lbm_jax.model.encoders.smolvlm import SmolVlmSpec
from lbm_jax.model.encoders.text import TextEncoder
from lbm_jax.model.encoders.vit import VitSpec
from lbm_jax.model.flops import step_flops
from lbm_jax.model.layers.decoder import DecoderSpec
from lbm_jax.model.layers.transformer import TransformerSpec
from lbm_jax.model.network import make_skeleton
from lbm_jax.model.params import Skeleton
from lbm_jax.robot.batch import Batch, Images, Observation, Proprioception, Text
from lbm_jax.robot.layout import Layout
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.parameter_rules import ParameterRules
from lbm_jax.training.planning.outline import Outline
from lbm_jax.training.sharding import check_division, count_microbatches
from lbm_jax.training.step import Inputs

# The sizes of the built-in configs' encoders, so that they need no download.
_SIGLIP = "google/siglip-base-patch16-224"
_SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
_VIT_B = TransformerSpec(width=768, depth=12, heads=12, head_width=64, hidden=3072)
TEXT_FEATURES = {"google-t5/t5-small": 512, _SIGLIP: 768, _SMOLVLM: token_ids.FEATURES}
IMAGE_ENCODERS = {
    _SIGLIP: VitSpec(transformer=_VIT_B, patch=16, filter="bicubic"),
    _SMOLVLM: SmolVlmSpec(
        vit=VitSpec(transformer=_VIT_B, patch=16),
        shuffle=4,
        vocabulary=49_280,
        decoder=DecoderSpec(
            width=960, depth=32, heads=15, kv_heads=5, head_width=64, hidden=2560, epsilon=1e-5, rope_base=100_000
        ),
        filter="padded",
    ),
}


def text_features(config: TextConfig) -> int:
    """Returns the width of the text encoder's features, without downloading it."""
    if config.encoder in TEXT_FEATURES:
        return TEXT_FEATURES[config.encoder]
    return TextEncoder(hub.locate(config.encoder, download=False), config.max_tokens).features


def image_encoder(config: ImageConfig) -> ImageEncoder:
    """Returns the description of the config's image encoder, without downloading it."""
    if not config.checkpoint:
        return choice.configured_encoder(config)
    if config.encoder not in IMAGE_ENCODERS:
        return choice.describe_checkpoint(config, download=False).spec
    choice.check_size(config, IMAGE_ENCODERS[config.encoder])
    return IMAGE_ENCODERS[config.encoder].with_skip(config.skip)


@dataclasses.dataclass(frozen=True)
class Workload:
    """Describes the shapes of a run's model and batches on a number of chips."""

    config: TrainConfig
    outline: Outline
    skeleton: Skeleton[BaseNetwork]
    text_features: int
    chips: int
    group: int  # The chips that share one copy of the training state.
    microbatches: int

    @classmethod
    def of(cls, config: TrainConfig, chips: int, drop: frozenset[str] = frozenset(), group: int = 1) -> Self:
        """Builds a config's workload on so many chips, without the mixture's entries in `drop`."""
        check_division(chips, group, config.batch_size)
        outline = Outline.of(config.mixture, drop)
        model = config.model.spanning(outline.layout.width("action"))
        layout = Layout.of(outline.layout.embodiments, model.codec_settings.padded_columns)
        outline = dataclasses.replace(outline, layout=layout)
        features = text_features(model.text)
        encoder = image_encoder(model.image)
        skeleton = make_skeleton(model, outline.layout, features, encoder)
        return cls(
            config,
            outline,
            skeleton,
            features,
            chips,
            group,
            count_microbatches(chips, config.batch_size, config.microbatch),
        )

    @property
    def weights(self) -> int:
        """Returns the number of all the network's weights."""
        return sum(map(math.prod, self.skeleton.shapes.values()))

    @property
    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the weights that are not frozen."""
        rules = ParameterRules.of(self.skeleton, self.config).by_path
        return {path: shape for path, shape in self.skeleton.shapes.items() if not rules[path].frozen}

    @property
    def samples_per_microbatch(self) -> int:
        """Returns the number of samples in one microbatch."""
        return self.config.batch_size // self.chips // self.microbatches

    @property
    def images_per_microbatch(self) -> int:
        """Returns the image capacity of one microbatch, including its history."""
        capacity = self.outline.image_capacity(self.config.batch_size, self.chips * self.microbatches)
        return self.config.model.codec_settings.image_frames * capacity

    def inputs(self, shards: int, sharding: Any = None) -> Inputs:
        """Returns the abstract inputs of `shards` microbatches, with instructions of the greatest length."""
        model = self.config.model
        layout = self.outline.layout
        rows = shards * self.samples_per_microbatch
        frames = 1 + model.history
        state = layout.width("state")
        action = layout.width("action")

        def each_sample(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *shape), dtype, sharding=sharding)

        def each_image(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((shards, self.images_per_microbatch, *shape), dtype, sharding=sharding)

        number = each_sample(np.int32)
        steps = each_sample(bool, model.horizon)
        body = Proprioception(
            embodiment=number,
            rate_hz=each_sample(np.float32),
            state=each_sample(np.float32, frames, state),
            frame_mask=each_sample(bool, frames),
            state_mask=each_sample(bool, state),
            step_mask=steps,
            column_mask=each_sample(bool, action),
        )
        images = Images(
            pixels=each_image(np.uint8, model.image.size, model.image.size, 3),
            camera=each_image(np.int32),
            owner=each_image(np.int32),
            place=each_sample(np.int32, frames, self.outline.most_cameras),
        )
        actions = each_sample(np.float32, model.horizon, action)
        words = model.text.max_tokens
        text = Text(each_sample(np.float16, words, self.text_features), each_sample(bool, words))
        return Batch(Observation(body, images), number, actions, steps, number, number, number), text

    def batch_bytes(self) -> int:
        """Returns the bytes of one chip's share of a batch."""
        return count_bytes(self.inputs(self.microbatches))

    def images_per_step(self) -> float:
        """Returns the mean number of real images in a batch, after history dropout."""
        earlier = self.config.model.codec_settings.image_frames - 1
        frames = 1 + earlier * (1 - self.config.flow.history_dropout)
        return self.config.batch_size * frames * self.outline.mean_cameras(self.config.steps)

    def flops_per_step(self) -> float:
        """Returns the mean FLOPs of a train step, with instructions of the greatest length."""
        config = self.config
        size = self.config.batch_size
        flops = self.skeleton.module.multiply_adds(config.flow.draws, config.encoder_share)
        states = 1 + config.model.history
        return step_flops(
            flops, round(self.images_per_step()), size * states, size * config.model.text.max_tokens, samples=size
        )


def count_bytes(tree: Any) -> int:
    """Counts the bytes of all the arrays in a tree, which may be abstract."""
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(tree))
