"""The model's size, and an analytic count of the operations in its matrix products."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from lbm_jax.model.config import ModelConfig
from lbm_jax.model.network import VIT
from lbm_jax.robot.batch import Batch, Text
from lbm_jax.robot.layout import Layout

Shapes = Mapping[str, tuple[int, ...]]


def count_parameters(shapes: Shapes) -> int:
    """The trainable weights that one robot reaches: all but the other robots' residuals."""
    return sum(math.prod(shape["/residual" in path :]) for path, shape in shapes.items())


@dataclasses.dataclass(frozen=True)
class Flops:
    """Of the forward pass, for each thing that a batch holds."""

    image: int
    state: int
    word: int
    sample: int

    @classmethod
    def of(cls, config: ModelConfig, layout: Layout, shapes: Shapes, draws: int) -> Self:
        def kernels(*prefixes: str) -> int:
            return sum(
                math.prod(each) for path, each in shapes.items() if path.startswith(prefixes) and "/kernel" in path
            )

        channels, keypoints = shapes["pooling/detectors"]
        positions, tokens = shapes.get(f"{VIT}positions"), config.horizon // config.steps_per_token
        patches = positions[0] if positions else (config.image.size // config.image.patch) ** 2
        vit_depth = shapes[f"{VIT}transformer/layers/merge/kernel"][0] if positions else 0
        # One more key and value for every action token to attend to.
        attended = draws * tokens * config.depth * 2 * config.width
        context = kernels("dit/blocks/remember") + attended
        image = patches * (kernels(VIT, "stem/") + vit_depth * 2 * patches * channels)
        image += patches * channels * (keypoints + config.image.tokens) + kernels("pooling/steer", "pooling/modulate")
        image += config.image.tokens * (kernels("pooling/embed", "pooling/project") + context)
        word = kernels("words/detect") + config.text.token_level * (kernels("word_tokens/") + context)
        blocks = kernels(*(f"dit/blocks/{name}" for name in ("attend", "merge", "expand", "contract")))
        heads = 2 * config.horizon * layout.width("action") * config.step_width
        chunk = tokens * (blocks + kernels("token_")) + kernels("dit/blocks/modulate", "modulate/", "time_in/") + heads
        sample = draws * chunk + tokens * attended + kernels("pool_", "words/project") + context
        state = layout.width("state") * config.width + context
        return cls(2 * image, 2 * state, 2 * word, 2 * sample)

    def of_step(self, batch: Batch, text: Text) -> int:
        body, images = batch.observation
        pictures, states, words = (int(np.sum(each)) for each in (images.place >= 0, body.frame_mask, text.mask))
        return self.of_counts(pictures, states, words, len(batch.actions))

    def of_counts(self, images: int, states: int, words: int, samples: int) -> int:
        """Forward and backward. Padding and what remat computes again do not count."""
        return 3 * (images * self.image + states * self.state + words * self.word + samples * self.sample)
