"""A config's model and its largest batch, as shapes."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from lbm_jax.data.outline import Outline
from lbm_jax.model.flops import Flops
from lbm_jax.model.network import Network
from lbm_jax.model.pretrained import sizes
from lbm_jax.model.weights import Skeleton
from lbm_jax.robot.batch import Batch, Images, Observation, Proprioception, Text
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.sharding import check_division, count_passes
from lbm_jax.training.step import Inputs


@dataclasses.dataclass(frozen=True)
class Workload:
    config: TrainConfig
    outline: Outline
    skeleton: Skeleton[Network]
    text_features: int
    chips: int
    passes: int

    @classmethod
    def of(cls, config: TrainConfig, chips: int, drop: frozenset[str] = frozenset()) -> Self:
        check_division(chips, config.fsdp, config.batch_size)
        outline = Outline.of(config.mixture, drop)
        model = config.model.spanning(outline.layout.width("action"))
        features = sizes.text_features(model.text)
        encoder = sizes.image_encoder(model.image)
        skeleton = Skeleton(lambda rngs: Network(model, outline.layout, features, encoder, rngs=rngs))
        return cls(
            config, outline, skeleton, features, chips, count_passes(chips, config.batch_size, config.microbatch)
        )

    @property
    def samples_per_pass(self) -> int:
        return self.config.batch_size // self.chips // self.passes

    @property
    def images_per_pass(self) -> int:
        capacity = self.outline.image_capacity(self.config.batch_size, self.chips * self.passes)
        return self.config.model.codec_settings.image_frames * capacity

    def inputs(self, shards: int, sharding: Any = None) -> Inputs:
        """Of so many passes, with instructions of the greatest length."""
        model, layout, rows = self.config.model, self.outline.layout, shards * self.samples_per_pass
        frames, state, action = 1 + model.history, layout.width("state"), layout.width("action")

        def each_sample(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *shape), dtype, sharding=sharding)

        def each_image(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((shards, self.images_per_pass, *shape), dtype, sharding=sharding)

        number, steps = each_sample(np.int32), each_sample(bool, model.horizon)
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
        actions, words = each_sample(np.float32, model.horizon, action), model.text.max_tokens
        text = Text(each_sample(np.float16, words, self.text_features), each_sample(bool, words))
        return Batch(Observation(body, images), number, actions, steps, number, number, number), text

    def batch_bytes(self) -> int:
        """One chip's share."""
        return count_bytes(self.inputs(self.passes))

    def images_per_step(self) -> float:
        earlier = self.config.model.codec_settings.image_frames - 1
        frames = 1 + earlier * (1 - self.config.flow.history_dropout)
        return self.config.batch_size * frames * self.outline.mean_cameras(self.config.steps)

    def flops_per_step(self) -> float:
        config, size = self.config, self.config.batch_size
        flops = Flops.of(self.skeleton, self.outline.layout, config.flow.draws)
        states = 1 + config.model.history
        return flops.of_counts(round(self.images_per_step()), size * states, size * config.model.text.max_tokens, size)


def count_bytes(tree: Any) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(tree))
