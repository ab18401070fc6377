"""AdamW or Muon, with warm-up and cosine decay."""

import fnmatch
from collections.abc import Callable

import optax
from jaxtyping import Array, Float

from lbm_jax.model.params import KERNELS, Weights
from lbm_jax.training.config import OptimizerConfig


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

    def matrices(weights: Weights) -> dict[str, optax.contrib.MuonDimensionNumbers | None]:
        # The axes before the last two are a stack's layers, or a convolution's spatial positions.
        last_two = optax.contrib.MuonDimensionNumbers(-2, -1)
        return {path: last_two if decays(path) and fnmatch.fnmatchcase(path, KERNELS) else None for path in weights}

    if config.muon:
        rule = optax.contrib.muon(
            schedule,
            ns_steps=4,
            # AOL saves one of the usual five iterations. Optax's damps a matrix whose gradient's rows are under 1e-4.
            preconditioning="aol",
            eps=1e-14,  # Only Adam's part uses it.
            consistent_rms=0.2,  # Updates are then as large as AdamW's, so one learning rate serves both.
            weight_decay=config.weight_decay,
            adam_b2=0.95,
            muon_weight_dimension_numbers=matrices,
        )
    else:
        rule = optax.adamw(schedule, b2=0.95, weight_decay=config.weight_decay, mask=decayed)
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), rule)
