"""The most memory that a train step takes on one chip: from the TPU's compiler, or estimated."""

import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.experimental import topologies

from lbm_jax.model.network import Network
from lbm_jax.model.weights import Skeleton
from lbm_jax.progress import notice
from lbm_jax.training import sharding
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.partition import ALL_TRAINED, Partition
from lbm_jax.training.planning.liveness import peak_bytes
from lbm_jax.training.planning.targets import Target
from lbm_jax.training.planning.workload import Workload, count_bytes
from lbm_jax.training.step import Inputs, Trainer

_HOPELESS = 8  # Times a chip's memory. Such a step is not worth the compiler's time.
# libtpu would ask a metadata server what it runs on, report its use, and refuse to load twice on a machine.
_WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class Memory(NamedTuple):
    peak: int  # With the next batch, which waits on the chip.
    fits: bool
    method: Literal["compiled", "estimated"]


def find_memory(work: Workload, target: Target) -> Memory:
    rough = estimate(work, target.bytes_per_chip)
    if target.chip.platform == "gpu" or rough.peak > _HOPELESS * target.bytes_per_chip:
        return rough
    if not importlib.util.find_spec("libtpu"):
        notice(f"The memory is only estimated. For the TPU's own compiler: pip install 'jax[tpu]=={jax.__version__}'")
        return rough
    os.environ.update(_WITHOUT_A_TPU)
    devices = topologies.get_topology_desc(target.topology, platform="tpu", num_slices=target.slices).devices
    return compile_for(work, devices, target.bytes_per_chip) or Memory(
        max(rough.peak, target.bytes_per_chip), False, "compiled"
    )


def estimate(work: Workload, limit: int) -> Memory:
    peak = traced_peak(work.skeleton, work.config, work.chips, work.inputs(work.passes))
    return Memory(peak, peak <= limit, "estimated")


def traced_peak(
    skeleton: Skeleton[Network], config: TrainConfig, chips: int, inputs: Inputs, partition: Partition = ALL_TRAINED
) -> int:
    """The state, two batches, and the most that computing the gradients holds at once. `inputs` are one chip's."""
    share = config.batch_size // chips
    alone = sharding.make_mesh(1, share, jax.local_devices()[:1])
    trainer = Trainer(skeleton, config.model_copy(update={"batch_size": share}), alone, partition)
    weights = trainer.abstract_state.weights, trainer.abstract_frozen
    traced = jax.make_jaxpr(trainer.gradients)((*weights, jax.random.key(0)), inputs)
    state = math.ceil(count_bytes((trainer.abstract_state, trainer.abstract_frozen)) / config.fsdp)
    return state + count_bytes(weights) * (config.fsdp > 1) + peak_bytes(traced.jaxpr) + 2 * count_bytes(inputs)


def compile_for(work: Workload, devices: Sequence[Any], limit: int) -> Memory | None:
    """None if the compiler ran out of room, and did not say by how much."""
    mesh = sharding.make_mesh(work.config.fsdp, work.config.batch_size, devices)
    trainer = Trainer(work.skeleton, work.config, mesh)
    inputs = work.inputs(work.chips * work.passes, sharding.batch_sharding(mesh))
    try:
        used: Any = trainer.step.lower(trainer.abstract_state, *inputs).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if not re.search("RESOURCE_EXHAUSTED|CompileTimeHbmOom", str(error)):
            raise
        if not (found := re.search(r"Used ([\d.]+)([MGT]) of [\d.]+[MGT] hbm", str(error))):
            return None
        needed = float(found[1]) * 1024 ** (2 + "MGT".index(found[2]))
        return Memory(int(needed) + work.batch_bytes(), False, "compiled")
    arrays = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    peak = arrays + used.temp_size_in_bytes + used.generated_code_size_in_bytes + work.batch_bytes()
    return Memory(peak, peak <= limit, "compiled")
