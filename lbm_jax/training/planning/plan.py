"""The report of `lbm plan`: the memory that a train step takes on one chip, and the time of the run."""

import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.experimental import topologies
from jax.extend import core

from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.flops import count_parameters
from lbm_jax.model.params import Skeleton
from lbm_jax.progress import notice
from lbm_jax.runtime.devices import assuming
from lbm_jax.training import sharding
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.parameter_rules import Rule
from lbm_jax.training.planning import costs
from lbm_jax.training.planning.targets import Target
from lbm_jax.training.planning.workload import Workload, count_bytes
from lbm_jax.training.step import Inputs, Trainer

# A compiler computes these inside whatever uses them.
_FREE = {"broadcast_in_dim", "iota", "reshape", "squeeze", "stop_gradient"}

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


def peak_bytes(jaxpr: Any) -> int:
    """Estimates a jaxpr's peak memory, counting its results but not its arguments.

    It knows nothing of fusion, padding or a compiler's own order.
    """
    last_use = {id(each): place for place, step in enumerate(jaxpr.eqns) for each in step.invars}
    last_use |= {id(each): len(jaxpr.eqns) for each in jaxpr.outvars}
    live: dict[int, int] = {}
    peak = 0
    for place, step in enumerate(jaxpr.eqns):
        made = {id(each): _bytes(each) for each in step.outvars}
        if step.primitive.name in _FREE:
            made = {id(step.outvars[0]): sum(map(_bytes, step.invars))}
        inner = max(map(peak_bytes, core.jaxprs_in_params(step.params)), default=0)
        # A loop fills its results while its body runs. Any other call's results are among those of its body.
        during = inner + sum(made.values()) if step.primitive.name == "scan" else max(inner, sum(made.values()))
        peak = max(peak, sum(live.values()) + during)
        live = {name: size for name, size in (live | made).items() if last_use.get(name, -1) > place}
    return peak


def _bytes(variable: Any) -> int:
    return math.prod(variable.aval.shape) * variable.aval.dtype.itemsize


class Memory(NamedTuple):
    """Holds a train step's peak bytes on one chip, whether they fit, and how they were found."""

    peak: int  # It includes the next batch, which waits on the chip.
    fits: bool
    method: Literal["compiled", "estimated"]


def find_memory(work: Workload, target: Target) -> Memory:
    """Returns a train step's memory on the target: from the TPU compiler where possible, and otherwise estimated."""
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
    """Estimates a train step's memory by tracing it. `limit` is one chip's memory in bytes."""
    peak = traced_peak(work.skeleton, work.config, work.chips, work.group, work.inputs(work.microbatches))
    return Memory(peak, peak <= limit, "estimated")


def traced_peak(
    skeleton: Skeleton[BaseNetwork],
    config: TrainConfig,
    chips: int,
    group: int,
    inputs: Inputs,
    tuning: Sequence[Rule] = (),
) -> int:
    """Estimates one chip's peak bytes: the state, two batches, and the most that the gradients need at once.

    `group` chips share one copy of the state. `inputs` are one chip's share of a batch.
    """
    share = config.batch_size // chips
    alone = sharding.make_mesh(1, share, jax.local_devices()[:1])
    trainer = Trainer(skeleton, config.model_copy(update={"batch_size": share}), alone, tuning)

    def own_share(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        axis = sharding.split_axis(array.shape, group)
        shape = [length // group if each == axis else length for each, length in enumerate(array.shape)]
        return jax.ShapeDtypeStruct(shape, array.dtype)

    state, frozen = jax.tree.map(own_share, (trainer.abstract_state, trainer.abstract_frozen))
    trace = jax.make_jaxpr(trainer.gradients, axis_env=[(sharding.FSDP, group)])
    traced = trace((state.weights, frozen), jax.random.key(0), inputs)
    return count_bytes((state, frozen)) + peak_bytes(traced.jaxpr) + 2 * count_bytes(inputs)


def compile_for(work: Workload, devices: Sequence[Any], limit: int) -> Memory | None:
    """Compiles the train step for `devices`, and returns its memory against `limit` bytes per chip.

    It returns None if the compiler ran out of memory and did not say by how much.
    """
    mesh = sharding.make_mesh(work.group, work.config.batch_size, devices)
    trainer = Trainer(work.skeleton, work.config, mesh)
    inputs = work.inputs(work.chips * work.microbatches, sharding.batch_sharding(mesh))
    try:
        used: Any = (
            trainer.step.lower(trainer.abstract_state, *inputs, trainer.abstract_frozen).compile().memory_analysis()
        )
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


def plan(
    config: TrainConfig, target: Target, utilisation: float, drop: frozenset[str] = frozenset(), in_bucket: bool = True
) -> dict[str, Any]:
    """Returns a run's memory and time on `target`, at a given FLOP `utilisation` and without the entries in `drop`."""
    with assuming(target.chip.platform):
        work = Workload.of(config, target.chips, drop, target.fsdp_group(config.fsdp))
        memory = find_memory(work, target)
    parts = costs.step_costs(work, target, utilisation, in_bucket=in_bucket)
    seconds = parts.seconds
    unhindered = parts._replace(loader=0, bucket=0).seconds  # What the data has to keep up with.
    requests = costs.requests_per_step(work) if in_bucket else 0
    return {
        "chips": target.chips,
        "fsdp": work.group,
        "trainable_params": count_parameters(work.trained_shapes),
        "passes": work.microbatches,
        "samples_per_pass": work.samples_per_microbatch,
        "images_per_pass": work.images_per_microbatch,
        "peak_bytes_per_chip": memory.peak,
        "bytes_per_chip": target.bytes_per_chip,
        "fits": memory.fits,
        "memory_method": memory.method,
        "utilisation": utilisation,
        "seconds_per_step": seconds,
        "hours": seconds * config.steps / 3600,
        "seconds_by_part": parts._asdict(),
        "bound": parts.bound,
        "images_per_second": work.images_per_step() / unhindered,
        "loader_cores": costs.loader_core_seconds(work) / unhindered,
        "requests_per_second": requests / unhindered,
        "requests_dollars": requests * config.steps * costs.DOLLARS_PER_REQUEST,
    }
