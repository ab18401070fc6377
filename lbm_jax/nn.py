"""The public names for changing the model, its objective and its train step. docs/extending.md shows their use."""

from lbm_jax.model.encoders.base import ImageEncoder
from lbm_jax.model.layers.stack import Compute
from lbm_jax.model.network import Context, Network
from lbm_jax.model.objectives import FlowMatching, Objective
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.robot.batch import Batch, Observation, Text
from lbm_jax.training.step import Trainer, TrainState

__all__ = [
    "Batch",
    "Compute",
    "Context",
    "FlowMatching",
    "ImageEncoder",
    "Network",
    "Objective",
    "Observation",
    "Skeleton",
    "Text",
    "TrainState",
    "Trainer",
    "Weights",
]
