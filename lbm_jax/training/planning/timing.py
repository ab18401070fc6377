"""Times a config's real train step on the devices at hand, with random inputs and weights."""

import time
from typing import NamedTuple

import jax
import numpy as np

from lbm_jax.runtime import devices, distributed
from lbm_jax.training import sharding
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.planning.workload import Workload
from lbm_jax.training.step import Inputs, Trainer

_TIMED_SECONDS = 2
_LONGEST_AT_PEAK = 1  # Seconds. A step that would take longer even at the devices' peak is timed on fewer samples.


class StepTime(NamedTuple):
    """Holds the timing of a train step, whose batch may be smaller than the config's."""

    work: Workload
    seconds: float
    first_seconds: float  # Of compiling and the first step.
    utilisation: float
    loss: float


def random_inputs(work: Workload, shards: int) -> Inputs:
    """Returns so many microbatches of random values, in which every place for an image is taken."""
    rng = np.random.default_rng(0)

    def filled(like: jax.ShapeDtypeStruct) -> np.ndarray:
        if like.dtype == np.uint8:
            return rng.integers(256, size=like.shape, dtype=np.uint8)
        if np.issubdtype(like.dtype, np.floating):
            return rng.standard_normal(like.shape, np.float32).astype(like.dtype)
        return np.full(like.shape, like.dtype == bool, like.dtype)

    batch, text = jax.tree.map(filled, work.inputs(shards))
    body, images = batch.observation
    place = np.arange(images.place.size, dtype=np.int32).reshape(images.place.shape) % work.images_per_microbatch
    observation = batch.observation._replace(
        body=body._replace(rate_hz=np.full_like(body.rate_hz, 30)), images=images._replace(place=place)
    )
    return batch._replace(observation=observation, draw=np.arange(len(batch.draw), dtype=np.int32)), text


def peak_of_all(config: TrainConfig) -> float:
    """Returns the peak FLOP/s of all the devices, in the config's compute type. Every process must call it."""
    own = devices.peak_flops(devices.compute_dtype(config.model.dtype))
    return jax.device_count() * float(distributed.broadcast(own.__str__))


def time_step(config: TrainConfig) -> StepTime:
    """Times the step on all the devices, with one microbatch on each. Every process of the job must call it."""
    count = jax.device_count()
    share = -(-config.batch_size // count)
    share //= sharding.count_microbatches(1, share, config.microbatch)
    mesh = sharding.make_mesh(config.fsdp, share * count)
    peak = peak_of_all(config)
    work = Workload.of(config.model_copy(update={"batch_size": share * count}), count, group=mesh.shape[sharding.FSDP])
    if work.flops_per_step() > _LONGEST_AT_PEAK * peak:
        share = max(1, int(share * _LONGEST_AT_PEAK * peak / work.flops_per_step()))
        work = Workload.of(config.model_copy(update={"batch_size": share * count}), count, group=work.group)
    trainer = Trainer(work.skeleton, work.config, mesh)
    inputs = trainer.place(*random_inputs(work, jax.local_device_count()))
    state = trainer.initial_state()
    frozen = trainer.random_frozen()
    loss = 0.0

    def run(steps: int) -> float:
        nonlocal state, loss
        started = time.perf_counter()
        for _ in range(steps):
            state, outcome = trainer.step(state, *inputs, frozen)
        loss = float(outcome.metrics["loss"])
        jax.block_until_ready(state)
        return (time.perf_counter() - started) / steps

    first = run(1)
    steps = max(1, min(200, round(_TIMED_SECONDS / run(1))))
    seconds = run(int(distributed.broadcast(steps.__str__)))
    return StepTime(work, seconds, first, work.flops_per_step() / seconds / peak, loss)
