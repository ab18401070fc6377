"""Runs and sweeps that began with `tiny`'s first recipe keep it, so that their commands still resume them."""

from lbm_jax.progress import notice
from lbm_jax.training.config import TrainConfig, load_config

FORMER_FLOW = {"huber": 0.0, "state_noise": 0.05}
FORMER_KEYS = {f"flow.{key}": value for key, value in FORMER_FLOW.items()}


def as_begun(config: TrainConfig, before: TrainConfig) -> TrainConfig:
    """Undoes only the step from the former value to `tiny`'s, so any other difference is still refused."""
    current = load_config("tiny").flow
    kept = {
        key: former
        for key, former in FORMER_FLOW.items()
        if (getattr(before.flow, key), getattr(config.flow, key)) == (former, getattr(current, key))
    }
    if kept:
        values = " and ".join(f"flow.{key}={value:g}" for key, value in kept.items())
        notice(f"The run keeps {values}, as it began. Pass --allow-changes to change that.")
    return config.model_copy(update={"flow": config.flow.model_copy(update=kept)})
