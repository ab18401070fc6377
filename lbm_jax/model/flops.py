"""The model's size, and an analytic count of the operations in its matmuls."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from lbm_jax.model.network import Network
from lbm_jax.model.params import Skeleton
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
    def of(cls, skeleton: Skeleton[Network], layout: Layout, draws: int) -> Self:
        config = skeleton.module.config

        def kernels(*prefixes: str) -> int:
            return sum(
                math.prod(each)
                for path, each in skeleton.shapes.items()
                if path.startswith(prefixes) and "/kernel" in path
            )

        tokens = skeleton.module.tokens
        # One more key and value for every action token to attend to.
        attended = draws * tokens * config.depth * 2 * config.width
        context = kernels("dit/blocks/remember") + attended
        image = skeleton.module.image_multiply_adds() + config.image.tokens * context
        word = kernels("words/detect") + config.text.token_level * (kernels("word_tokens/") + context)
        blocks = kernels(*(f"dit/blocks/{name}" for name in ("attend", "merge", "expand", "contract")))
        heads = 2 * tokens * config.steps_per_token * layout.width("action") * config.step_width
        chunk = tokens * (blocks + kernels("token_")) + kernels("dit/blocks/modulate", "modulate/", "time_in/") + heads
        sample = draws * chunk + tokens * attended + kernels("pool_", "words/project") + context
        state = layout.width("state") * config.width + context
        return cls(2 * image, 2 * state, 2 * word, 2 * sample)

    def of_step(self, batch: Batch, text: Text) -> int:
        body, images = batch.observation
        seen, states, words = (int(np.sum(each)) for each in (images.place >= 0, body.frame_mask, text.mask))
        return self.of_counts(seen, states, words, len(batch.actions))

    def of_counts(self, images: int, states: int, words: int, samples: int) -> int:
        """Forward and backward. Padding and what remat computes again do not count."""
        return 3 * (images * self.image + states * self.state + words * self.word + samples * self.sample)
