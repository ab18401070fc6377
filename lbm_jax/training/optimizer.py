"""AdamW or Muon, with warm-up and cosine decay."""

import fnmatch
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from lbm_jax.model.params import KERNELS, Weights
from lbm_jax.runtime.devices import compute_dtype
from lbm_jax.training.config import OptimizerConfig

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Muon's published coefficients.
_ITERATIONS = 4
_UPDATE_RMS = 0.2  # Muon's updates are then as large as AdamW's, so one learning rate serves both.


def make_schedule(config: OptimizerConfig, steps: int, peak: float | Float[Array, ""]) -> optax.Schedule:
    """Returns the learning rate by step. Warm-up takes at most a tenth of the run, so that a short trial learns."""
    warmup = min(config.warmup_steps, steps // 10)
    shape = optax.warmup_cosine_decay_schedule(1 / (warmup + 1), 1, warmup, steps or 1, config.final_factor)
    return lambda step: peak * shape(step)


def make_optimizer(
    config: OptimizerConfig, schedule: optax.Schedule, decays: Callable[[str], bool]
) -> optax.GradientTransformation:
    """Returns gradient clipping and the update rule. `decays` tells by its path whether a weight decays."""

    def decayed(weights: Weights) -> dict[str, bool]:
        return {path: decays(path) for path in weights}

    def rule_names(weights: Weights) -> dict[str, str]:
        return {path: "muon" if decays(path) and fnmatch.fnmatchcase(path, KERNELS) else "adam" for path in weights}

    if config.muon:
        muon = optax.chain(
            optax.contrib.scale_by_muon(ns_steps=0, preconditioning="aol", weight_dimension_numbers=_last_two_axes),
            optax.stateless_with_tree_map(lambda momentum, _: _muon_update(momentum)),
            optax.add_decayed_weights(config.weight_decay),
            optax.scale_by_learning_rate(schedule),
        )
        adam = optax.adamw(schedule, b2=0.95, eps=1e-14, weight_decay=0.0, nesterov=True)
        rule = optax.partition({"muon": muon, "adam": adam}, rule_names)
    else:
        # Gradients shrink with the width, to below the usual epsilon, so the rule across widths needs a smaller one.
        epsilon = 1e-12 if config.base_width else 1e-8
        rule = optax.adamw(schedule, b2=0.95, eps=epsilon, weight_decay=config.weight_decay, mask=decayed)
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), rule)


def _last_two_axes(weights: Weights) -> Any:
    return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), weights)


def _muon_update(momentum: Float[Array, "*matrices inputs outputs"]) -> Float[Array, "*matrices inputs outputs"]:
    """Orthogonalises each matrix by Newton-Schulz iterations. Leading axes are layers or a convolution's positions.

    Optax keeps only the momentum, since its own iterations have the momentum's type, and bfloat16 is faster.
    """
    inputs, outputs = momentum.shape[-2:]
    if inputs > outputs:
        return _muon_update(momentum.mT).mT
    dtype = compute_dtype("auto")

    def matmul(left: Array, right: Array) -> Array:
        return jnp.matmul(left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32)

    def iterate(x: Array, gram: Array) -> Array:
        linear, cubic, quintic = _NEWTON_SCHULZ
        return matmul(linear * jnp.eye(inputs) + cubic * gram + quintic * matmul(gram, gram), x)

    # Scaling the rows (AOL) bounds the singular values by 1, and saves one of the usual five iterations.
    # The floor damps a row whose gradient is under 1e-4.
    gram = matmul(momentum, momentum.mT)
    scale = jax.lax.rsqrt(jnp.maximum(jnp.abs(gram).sum(axis=-1, keepdims=True), 1e-8))
    x = iterate(scale * momentum, scale * gram * scale.mT)
    x = jax.lax.fori_loop(1, _ITERATIONS, lambda _, x: iterate(x, matmul(x, x.mT)), x)
    return _UPDATE_RMS * math.sqrt(outputs) * x
