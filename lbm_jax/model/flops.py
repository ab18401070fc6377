"""The model's size, and the floating-point operations of its train step."""

import math
from collections.abc import Mapping

import numpy as np

from lbm_jax.model.base import MultiplyAdds
from lbm_jax.model.heads import BIAS, RESIDUAL
from lbm_jax.robot.batch import Batch, Text


def count_parameters(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """Counts the trainable weights that one robot reaches: all but the other robots' residuals."""
    return sum(math.prod(shape[path.endswith((RESIDUAL, BIAS)) :]) for path, shape in shapes.items())


def batch_flops(each: MultiplyAdds, batch: Batch, text: Text) -> int:
    """Counts the FLOPs of a train step on this batch.

    `each` has the multiply-adds per image, state, word and sample.
    """
    body, images = batch.observation
    masks = images.place >= 0, body.frame_mask, text.mask
    return step_flops(each, *(int(np.sum(mask)) for mask in masks), samples=len(batch.actions))


def step_flops(each: MultiplyAdds, *counts: int, samples: int) -> int:
    """Counts the FLOPs of the forward and backward pass, for `counts` of images, states and words.

    Padding does not count, and neither does what remat computes again.
    """
    return 6 * sum(cost * count for cost, count in zip(each, (*counts, samples), strict=True))
