"""The checks of `lbm doctor`. Every process runs each, and gets its measurements with any `problem` that they show."""

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax._src import hardware_utils  # It finds a TPU or a GPU that JAX has no plugin for.
from jax.sharding import Mesh

from lbm_jax.io import atomic
from lbm_jax.model.layers.attention import attend, uses_cudnn
from lbm_jax.model.objectives import make_objective
from lbm_jax.model.params import Weights
from lbm_jax.robot.batch import Batch, Text
from lbm_jax.runtime import devices
from lbm_jax.training import sharding
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.loop import cores_per_process, loader_workers
from lbm_jax.training.planning.timing import random_inputs, time_step
from lbm_jax.training.planning.workload import Workload

Result = dict[str, Any]

# Of the result's norm. Rounding to bfloat16's eight bits gives about a quarter of each.
_ATTENTION_TOLERANCE = 0.03
_MODEL_TOLERANCE = 0.1
_LOADER_SECONDS = 5
_LOADER_BATCH = 32


def check_accelerator(config: TrainConfig) -> Result:
    """Finds out whether JAX uses the accelerator that the machine has."""
    devices.check_platform()
    has_tpu = hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0
    present = "tpu" if has_tpu else "gpu" if hardware_utils.has_visible_nvidia_gpu() else "cpu"
    used = jax.default_backend()
    result: Result = {"present": present, "used": used, "dtype": devices.compute_dtype(config.model.dtype)}
    if used == "cpu" and present != "cpu" and os.environ.get("LBM_PLATFORM") != "cpu":
        extra = devices.EXTRAS[present]
        result["problem"] = f"JAX does not use this machine's {present.upper()}. Run `make setup` with EXTRA={extra}."
    return result


def check_attention(config: TrainConfig) -> Result:
    """Compares attention in bfloat16 with float32, forwards and backwards: masked at odd lengths, and as in a ViT."""
    rng = np.random.default_rng(0)
    errors: list[float] = []
    for queries, keys, is_masked in ((7, 77, True), (196, 196, False)):
        parts = [rng.standard_normal((2, length, 4, 64), np.float32) for length in (queries, keys, keys, queries)]
        mask = rng.random((2, keys)) < 0.7 if is_masked else None
        found = _attention_and_gradients([jnp.asarray(each, jnp.bfloat16) for each in parts], mask, config.model.cudnn)
        with jax.default_matmul_precision("highest"):
            errors += map(_relative_error, found, _attention_and_gradients(parts, mask, False))
    is_fused = config.model.cudnn and uses_cudnn(jnp.bfloat16, 64)
    result: Result = {"kernel": "cudnn" if is_fused else "xla", "error": float(np.max(errors))}
    if not result["error"] < _ATTENTION_TOLERANCE:
        remedy = "model.cudnn=false" if is_fused else "model.dtype=float32"
        result["problem"] = f"Attention in bfloat16 disagrees with float32. Train with --config.{remedy}."
    return result


def _attention_and_gradients(parts: list[Any], mask: Any, cudnn: bool) -> list[jax.Array]:
    @jax.jit
    def both(query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
        output, backward = jax.vjp(functools.partial(attend, mask=mask, cudnn=cudnn), query, key, value)
        return [output, *backward(cotangent)]

    return both(*parts)


def check_bfloat16(config: TrainConfig) -> Result:
    """Compares the loss and the gradients of the config's model, cut to two layers, in bfloat16 and in float32."""
    results = []
    for dtype in ("bfloat16", "float32"):
        model = config.model.model_copy(update={"dtype": dtype, "depth": min(2, config.model.depth)})
        with jax.default_matmul_precision("highest") if dtype == "float32" else contextlib.nullcontext():
            results.append(_loss_and_gradients(config.model_copy(update={"model": model, "batch_size": 1})))
    loss_error, gradient_error = map(_relative_error, *results)
    result: Result = {"loss_error": loss_error, "gradient_error": gradient_error}
    if not (loss_error < _MODEL_TOLERANCE and gradient_error < _MODEL_TOLERANCE):
        result["problem"] = "The model in bfloat16 disagrees with float32. Train with --config.model.dtype=float32."
    return result


def _loss_and_gradients(config: TrainConfig) -> Any:
    work = Workload.of(config, 1)
    objective = make_objective(config.model, config.flow)
    key = jax.random.key(0)
    rng = np.random.default_rng(0)
    weights = jax.device_get(jax.jit(work.skeleton.initial_weights)(key))
    # Gates and heads start at zero, which would hide every layer before them.
    weights = {
        path: each if each.any() else 0.02 * rng.standard_normal(each.shape, np.float32)
        for path, each in weights.items()
    }

    def loss(weights: Weights, batch: Batch, text: Text) -> jax.Array:
        return objective.compute_loss(work.skeleton.bind(weights), batch, text, key).mean()

    return jax.jit(jax.value_and_grad(loss))(weights, *random_inputs(work, 1))


def _relative_error(found: Any, expected: Any) -> float:
    difference = jax.tree.map(lambda one, other: one.astype(jnp.float32) - other, found, expected)
    return float(optax.tree.norm(difference) / optax.tree.norm(expected))


def check_step(config: TrainConfig) -> Result:
    """Times the whole train step on all the devices."""
    timed = time_step(config)
    result: Result = {
        "batch_size": timed.work.config.batch_size,
        "fsdp": timed.work.group,
        "compile_seconds": timed.first_seconds,
        "seconds": timed.seconds,
        "samples_per_second": timed.work.config.batch_size / timed.seconds,
        "images_per_second": timed.work.images_per_step() / timed.seconds,
        "flop_utilisation": timed.utilisation,
    }
    if peak := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        result["peak_bytes"] = peak
    if not math.isfinite(timed.loss):
        result["problem"] = "The train step's loss is not finite. Try --config.model.dtype=float32."
    return result


def check_collectives(config: TrainConfig) -> Result:
    """Checks and times a gather, a reduce-scatter and a sum over all the devices, in gigabytes of the whole array."""
    count = jax.device_count()
    if count == 1:
        return {"devices": 1}
    mesh = sharding.make_mesh(config.fsdp, count)
    axes = sharding.DATA, sharding.FSDP
    share = (2**21 if jax.default_backend() == "cpu" else 2**26) // count
    whole = np.arange(share * count, dtype=np.int32) % 1009  # Device d gives these plus d. Integers add up exactly.
    total = count * whole + count * (count - 1) // 2
    gathered = (whole[:share] + np.arange(count, dtype=np.int32)[:, None]).ravel()
    operations = {
        "all_gather": (functools.partial(jax.lax.all_gather, axis_name=axes, tiled=True), share, gathered),
        "reduce_scatter": (functools.partial(jax.lax.psum_scatter, axis_name=axes, tiled=True), len(whole), total),
        "all_reduce": (functools.partial(jax.lax.psum, axis_name=axes), len(whole), total),
    }
    result: Result = {"devices": count}
    numbers = {device: number for number, device in enumerate(mesh.devices.flat)}
    for name, (operation, length, expected) in operations.items():
        parts = [jax.device_put(whole[None, :length] + numbers[device], device) for device in mesh.local_devices]
        own = jax.make_array_from_single_device_arrays((count, length), sharding.batch_sharding(mesh), parts)
        run = _on_each_row(mesh, operation)
        for shard in run(own).addressable_shards:
            wanted = expected.reshape(count, -1)[numbers[shard.device]] if name == "reduce_scatter" else expected
            if not np.array_equal(np.asarray(shard.data)[0], wanted):
                result["problem"] = f"{name} gives a wrong result. Check the devices and the network."
        started = time.perf_counter()
        for _ in range(5):
            run(own).block_until_ready()
        result[f"{name}_gb_per_second"] = 5 * 4 * share * count / (time.perf_counter() - started) / 1e9
    return result


def _on_each_row(mesh: Mesh, operation: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
    def own(row: jax.Array) -> jax.Array:
        return operation(row[0])[None]

    return jax.jit(jax.shard_map(own, mesh=mesh, in_specs=sharding.ROWS, out_specs=sharding.ROWS, check_vma=False))


def check_loader(config: TrainConfig) -> Result:
    """Times this process's loader, with its workers, on JPEG images of 256 px on the local disk."""
    result: Result = {"cores": cores_per_process(), "workers": (workers := loader_workers(config))}

    from lbm_jax.tools.doctor import synthetic  # The other checks need none of the loader's libraries.

    with atomic.temporary_folder("doctor") as folder, mock.patch.dict(os.environ, LBM_CACHE=str(folder / "cache")):
        synthetic.write_dataset(folder / "data", episodes=8, steps=100, per_shard=8)
        mixture = synthetic.write_mixture(folder, "./data")
        batches = synthetic.open_batches(mixture, config.model.codec_settings, _LOADER_BATCH)
        with contextlib.closing(batches.stream(0, 10**6, workers)) as stream:
            for _ in itertools.islice(stream, 8 + 4 * workers):  # These were made while the workers started.
                pass
            started = time.perf_counter()
            images = 0
            while (seconds := time.perf_counter() - started) < _LOADER_SECONDS:
                images += int((next(stream).observation.images.place >= 0).sum())
    return result | {"images_per_second": images / seconds}
