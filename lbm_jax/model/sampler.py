"""Inference as one compiled call, on weights that were put in their fastest form once."""

import copy
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.config import ModelConfig
from lbm_jax.model.layers.linear import Projection
from lbm_jax.model.layers.stack import Apart, stacked_kernels
from lbm_jax.model.objectives import make_objective
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.robot.batch import Observation, Text
from lbm_jax.runtime import cpu
from lbm_jax.runtime.devices import compute_dtype


def for_inference(skeleton: Skeleton[BaseNetwork], weights: Weights) -> Weights:
    """Puts weights on the device, with each layer's matrices apart and in the type that they are multiplied in."""
    stacked = stacked_kernels(skeleton)
    dtype = compute_dtype(skeleton.module.config.dtype)
    modules = nnx.iter_modules(skeleton.module)
    types = {"/".join(map(str, (*path, "kernel"))): each.dtype for path, each in modules if type(each) is Projection}

    def prepare(path: str, weight: np.ndarray) -> Any:
        if path not in stacked:
            return jnp.asarray(weight, types.get(path))
        layers = (jnp.asarray(layer, dtype) for layer in weight)
        return Apart(map(cpu.for_few_rows, layers) if path.startswith(f"{skeleton.module.DENOISER}/") else layers)

    return {path: prepare(path, weights[path]) for path in skeleton.shapes if path in weights}


class Sampler:
    """Samples encoded action chunks in one compiled call."""

    def __init__(
        self, skeleton: Skeleton[BaseNetwork], weights: Weights, config: ModelConfig, euler_steps: int | None = None
    ) -> None:
        self._prepared = functools.partial(for_inference, skeleton)
        sample = make_objective(config, euler_steps=euler_steps).sample_actions
        self._sample = jax.jit(lambda weights, *rest: sample(skeleton.bind(weights), *rest))
        self._weights = self._prepared(weights)

    def with_weights(self, weights: Weights | None) -> Self:
        """Returns a sampler with other weights that shares the compiled code. With None, it holds only that code."""
        other = copy.copy(self)
        other._weights = self._prepared(weights) if weights else {}
        return other

    def __call__(
        self,
        observation: Observation,
        text: Text,
        start: Float[np.ndarray, "batch time action"],
        committed: Bool[np.ndarray, "batch time"],
    ) -> Float[Array, "batch time action"]:
        return self._sample(self._weights, observation, text, start, committed)
