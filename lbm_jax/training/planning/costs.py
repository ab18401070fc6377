"""What each part of a train step would take on a target, from the makers' rates. Nothing here is measured on one."""

import math
from typing import NamedTuple

from lbm_jax.training.loop import count_workers
from lbm_jax.training.planning.targets import Target
from lbm_jax.training.planning.workload import Workload

BUCKET_REQUESTS_PER_SECOND = 5000  # What a Google Cloud Storage bucket serves until it has scaled up.
DOLLARS_PER_REQUEST = 0.4e-6  # The list price of a read in the standard class of GCS, and of S3.

_EPISODE_FRAMES = 50  # A read ends where its episode does. Few datasets have shorter episodes.
_DISPATCH_SECONDS = 2e-3  # What the host needs to start a step, however small.
# The update reads each gradient twice, and reads and writes the weight, two moments and the EMA.
_OPTIMIZER_BYTES = 4 * (2 + 2 * 4)
_NEWTON_SCHULZ_STEPS = 4


class StepCosts(NamedTuple):
    """Holds the seconds that each part of a train step would take by itself."""

    matmuls: float
    optimizer: float
    collectives: float
    loader: float
    bucket: float
    dispatch: float

    @property
    def seconds(self) -> float:
        """Returns the step's time, if all else overlaps with the matmuls except the optimizer, which follows them."""
        return max(max(self.matmuls, self.collectives) + self.optimizer, self.loader, self.bucket, self.dispatch)

    @property
    def bound(self) -> str:
        """Names the part that sets the step's time."""
        on_host = "loader", "bucket", "dispatch"
        parts = [name for name in on_host if getattr(self, name) == self.seconds] or self._fields[:3]
        return max(parts, key=lambda name: getattr(self, name))


def step_costs(work: Workload, target: Target, utilisation: float, *, in_bucket: bool = True) -> StepCosts:
    """Estimates the parts of a step, with the matmuls at the share `utilisation` of the chips' peak."""
    chip = target.chip
    cores = chip.cores * target.chips // target.processes
    workers = max(1, min(cores, count_workers(work.config.workers, cores, chip.platform)))
    return StepCosts(
        matmuls=target.seconds(work.flops_per_step(), utilisation),
        optimizer=_optimizer_seconds(work, target, utilisation),
        collectives=_collective_seconds(work, target),
        loader=loader_core_seconds(work) / (workers * target.processes),
        bucket=requests_per_step(work) / BUCKET_REQUESTS_PER_SECOND if in_bucket else 0,
        dispatch=_DISPATCH_SECONDS,
    )


def loader_core_seconds(work: Workload) -> float:
    """Returns the CPU time that a batch takes to build, from JPEG files of about the model's size."""
    # A core makes about 1,070 images a second at 224 px, and 3,500 at 64 px.
    return work.images_per_step() * (0.23e-3 + 0.7e-3 * (work.config.model.image.size / 224) ** 2)


def requests_per_step(work: Workload) -> float:
    """Returns the reads that a step needs of a bucket: one for each camera's run of a block within an episode."""
    config = work.config
    if config.block_frames == 1:
        return work.images_per_step()
    runs = 1 / config.block_frames + 1 / _EPISODE_FRAMES
    return config.batch_size * work.outline.mean_cameras(config.steps) * runs


def _optimizer_seconds(work: Workload, target: Target, utilisation: float) -> float:
    """Times the update of one chip's share of the weights, which its memory bounds, and Muon's matmuls."""
    trained = work.trained_shapes.values()
    seconds = _OPTIMIZER_BYTES * sum(map(math.prod, trained)) / work.group / target.chip.memory_rate
    if work.config.optimizer.muon:
        shapes = [shape for shape in trained if len(shape) > 1]
        flops = _NEWTON_SCHULZ_STEPS * sum(6 * math.prod(shape) * min(shape[-2:]) for shape in shapes)
        seconds += target.seconds(flops * target.chips / work.group, utilisation)
    return seconds


def _collective_seconds(work: Workload, target: Target) -> float:
    """Times FSDP's two gathers and one reduce-scatter in each microbatch, and the sum of gradients between groups."""
    gathered = 4 if work.config.model.dtype == "float32" else 2
    trained = sum(map(math.prod, work.trained_shapes.values()))  # The others have no gradient.
    within = work.microbatches * (2 * gathered * work.weights + 4 * trained) * (1 - 1 / work.group)
    between = 2 * 4 * trained / work.group * (1 - work.group / target.chips)
    return within / target.network_rate(work.group) + between / target.network_rate(target.chips, work.group)
