"""The report of `lbm plan`."""

from typing import Any

from lbm_jax.model import hardware
from lbm_jax.model.flops import count_parameters
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.planning.memory import find_memory
from lbm_jax.training.planning.targets import Target
from lbm_jax.training.planning.workload import Workload


def plan(config: TrainConfig, target: Target, utilisation: float, drop: frozenset[str] = frozenset()) -> dict[str, Any]:
    with hardware.assuming(target.chip.platform):
        work = Workload.of(config, target.chips, drop)
        memory = find_memory(work, target)
    seconds = target.seconds(work.flops_per_step(), utilisation)
    return {
        "chips": target.chips,
        "trainable_params": count_parameters(work.skeleton.shapes),
        "passes": work.passes,
        "samples_per_pass": work.samples_per_pass,
        "images_per_pass": work.images_per_pass,
        "peak_bytes_per_chip": memory.peak,
        "bytes_per_chip": target.bytes_per_chip,
        "fits": memory.fits,
        "memory_method": memory.method,
        "utilisation": utilisation,
        "seconds_per_step": seconds,
        "hours": seconds * config.steps / 3600,
        "images_per_second": work.images_per_step() / seconds,
    }
