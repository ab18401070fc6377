"""Runs and sweeps that began with `tiny`'s first recipe keep it, so that their commands still resume them."""

from collections.abc import Collection

from lbm_jax.progress import notice
from lbm_jax.training.config import TrainConfig, load_config

_FLOW = {"huber": 0.0, "state_noise": 0.05}


def former_keys(config: TrainConfig) -> dict[str, float]:
    """What the config's keys were before, if it has them from `tiny`. No other config of that time had `huber`."""
    current = load_config("tiny").flow
    same = [key for key in _FLOW if getattr(config.flow, key) == getattr(current, key)]
    return {f"flow.{key}": _FLOW[key] for key in same if "huber" in same}


def as_begun(config: TrainConfig, before: TrainConfig, given: Collection[str]) -> TrainConfig:
    """Any other difference is still refused, and so is one in the keys that the command has `given`."""
    former = former_keys(config).keys() - given
    kept = {key: old for key, old in _FLOW.items() if f"flow.{key}" in former and getattr(before.flow, key) == old}
    if kept:
        values = " and ".join(f"flow.{key}={value:g}" for key, value in kept.items())
        notice(f"The run keeps {values}, as it began. A new --workdir takes today's recipe.")
    return config.model_copy(update={"flow": config.flow.model_copy(update=kept)})
