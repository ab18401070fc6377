"""One training run: from a config and a data root to a run folder with a policy. All of a job's processes call it."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from lbm_jax.data.mixture_spec import load_mixture
from lbm_jax.data.sources.access import Access, check_code_is_known
from lbm_jax.errors import BucketError, BucketOutage, HubOutage, LbmError, Preempted, retryable
from lbm_jax.io.schema import read_json
from lbm_jax.io.storage import Location
from lbm_jax.model.base import MultiplyAdds
from lbm_jax.model.encoders.text_cache import TextTable, embed_together
from lbm_jax.model.params import Weights
from lbm_jax.policy.bundle import save_bundle
from lbm_jax.policy.manifest import POLICY_FOLDER
from lbm_jax.progress import notice
from lbm_jax.robot.batch import Batch
from lbm_jax.runtime import devices, distributed
from lbm_jax.runtime.compilation_cache import SharedCode, keep_compiled_code
from lbm_jax.runtime.devices import check_platform
from lbm_jax.runtime.distributed import watchdog
from lbm_jax.training import logs
from lbm_jax.training.checkpoints import Checkpoints
from lbm_jax.training.config import TrainConfig, config_keys, stating
from lbm_jax.training.feature_cache import FeatureCache
from lbm_jax.training.finetuning.tuning import START_FOLDER, Tuning
from lbm_jax.training.loop import Meter, Skips, loader_workers, run_loop
from lbm_jax.training.one_time_work import index_together, share_encoders
from lbm_jax.training.outputs import open_outputs
from lbm_jax.training.preparation import Prepared, prepare
from lbm_jax.training.resume import StoredCodec, report_kept, resumed_access, resumed_config
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import (
    CONFIG_FILE,
    MAY_CHANGE,
    RunRecord,
    check_same_job,
    continued,
    read_record,
    write_record,
)
from lbm_jax.training.sharding import make_mesh, to_host
from lbm_jax.training.starting_state import starting_state
from lbm_jax.training.step import Inputs, Trainer, TrainState
from lbm_jax.training.validation import keep_held_out, validate

_KEPT = 3  # The trainers that stay cached. Their compiled code takes device memory.

_SHARING_SECONDS = 60  # NFS shows another host's file this late, by default.


@dataclasses.dataclass
class TrainerCache:
    """Keeps the last few trainers, so that runs in one process can share compiled code."""

    widest: Sequence[Float[np.ndarray, " sources"]] = ()  # The probabilities that need most capacity for images.
    _kept: dict[str, Trainer] = dataclasses.field(default_factory=dict)

    def trainer(self, prepared: Prepared, config: TrainConfig, mesh: Mesh) -> Trainer:
        """Returns a trainer for the run. A cached one may have been made for other `Hyperparameters`."""
        free: Any = dict.fromkeys(MAY_CHANGE - {"steps", "fsdp", "microbatch"} | {"seed", "block_frames"}, True)
        compiled = config.model_dump_json(exclude=free | {"optimizer": {"learning_rate"}})
        key = repr((compiled, prepared.manifest.architecture, prepared.rules))
        trainer = self._kept.pop(key, None) or Trainer(prepared.manifest.skeleton(), config, mesh, prepared.rules)
        self._kept = dict(list((self._kept | {key: trainer}).items())[-_KEPT:])
        return trainer


def train(
    config: TrainConfig,
    workdir: Location,
    access: Access | None = None,
    *,
    profile: bool = False,
    allow_changes: bool = False,
    tuning: Tuning | None = None,
    until: int | None = None,
    trainers: TrainerCache | None = None,
    recipe: str = "",
    precedent: StoredCodec | None = None,
) -> Location:
    """Starts the run in `workdir`, or resumes it, and pauses it at the step `until`. Returns the policy folder.

    A resume takes from `config` only the keys that the user states. `recipe` is the built-in config that it came from.
    A new run takes the codec of `precedent`, so that the two can be compared.
    """
    run = RunFolder(workdir, jax.process_index())
    is_last = trainers is None
    trainers = trainers or TrainerCache()
    keep_compiled_code()
    if config.wandb and distributed.is_process_0():
        logs.import_wandb()
    with retryable(BucketOutage), run.locked() if distributed.is_process_0() else contextlib.nullcontext():
        before, start = _find_start(run)
        if before:
            config = _resumed(run, config, before, start, recipe)
        stop = until or config.steps
        check_platform()
        devices.overlap_gpu_collectives()
        mesh = make_mesh(config.fsdp, config.batch_size)
        with run.staging():
            access = resumed_access(access, before)
            is_shared = jax.process_count() > 1
            if is_shared:
                index_together(tuning.mixture(config) if tuning else config.mixture, access)
            with retryable(HubOutage) if is_shared else contextlib.nullcontext(), distributed.process_0_first():
                stored = StoredCodec.read(run, before) if before else precedent
                widest = () if tuning else trainers.widest
                prepared = prepare(config, access, mesh, before, tuning, widest, stored)
                record = prepared.record(config, start, recipe)
                if before:
                    record = continued(run, before, record, start, allow_changes)
                    _report_resume(before, record)
                if is_shared:
                    share_encoders(prepared, is_new=not (before or tuning))
            if not config.one_batch:
                prepared.batches.cache_frames(range(start, stop), config.frame_cache_gb * 1e9)
            record = _agree(run, record)
            if is_shared:
                embed_together(prepared.encoder, prepared.batches.instructions)
            table = TextTable.cached(prepared.encoder, prepared.batches.instructions)
            if prepared.base and not start and distributed.is_process_0():
                save_bundle(run.local / START_FOLDER, prepared.base)
                run.push(START_FOLDER)
            with retryable(BucketError), _explaining_memory():
                trainer = trainers.trainer(prepared, config, mesh)
                reached, warned = _run(run, record, prepared, table, trainer, range(start, stop), profile)
    if reached < stop or (warned and not is_last):
        raise Preempted(f"Stopped by SIGTERM, with step {reached} saved. Run the same command again to go on.")
    return workdir / POLICY_FOLDER


def _find_start(run: RunFolder) -> tuple[RunRecord | None, int]:
    def look() -> str:
        before = read_record(run)
        return json.dumps([before.model_dump(mode="json"), run.saved_steps()[-1]] if before else [None, 0])

    before, start = json.loads(distributed.broadcast(look))
    return before and RunRecord.model_validate(before), start


def _resumed(run: RunFolder, asked: TrainConfig, before: RunRecord, start: int, recipe: str) -> TrainConfig:
    if recipe and before.recipe and recipe != before.recipe:  # To name another config is to state all of its keys.
        asked = stating(asked, list(config_keys(TrainConfig)))
    config = resumed_config(asked, before, run.place / CONFIG_FILE)
    for key in (key for key, name in config.code.items() if asked.code.get(key) != name):
        raise LbmError(
            f"{run.place} began with {key}={config.code[key]}, and a run's folder never runs code by itself. "
            "If you trust that code, give the key again."
        )
    if config.mixture != asked.mixture and not before.tuning:
        sources = load_mixture(config.mixture).sources().values()
        check_code_is_known(sources, f"pass --config.mixture={config.mixture}")
    if start > config.steps:
        raise LbmError(f"{run.place} is already at step {start}. Raise --config.steps, or name a new --workdir.")
    report_kept("run", config, asked)
    return config


def _report_resume(before: RunRecord, now: RunRecord) -> None:
    if len(now.changes) > len(before.changes):
        notice(f"Going on, though the run began with {', '.join(now.changes[-1].differences)}.")
    old = before.starts[-1].versions
    new = now.starts[-1].versions
    if moved := [f"{name} {old[name]} to {new[name]}" for name in new if old.get(name, new[name]) != new[name]]:
        notice(f"Changed since the last start: {', '.join(moved)}.")


def _agree(run: RunFolder, own: RunRecord) -> RunRecord:
    """Writes process 0's record, once every process is known to have the same job, and checks that all see it."""
    record = RunRecord.model_validate_json(distributed.broadcast(own.model_dump_json))
    check_same_job(record, own)
    distributed.wait_for_all("agreed")
    with distributed.process_0_first():
        if distributed.is_process_0():
            run.remove_unfinished()
            write_record(run, record)
    deadline = time.monotonic() + _SHARING_SECONDS
    while not (run.has(CONFIG_FILE) and read_json(run.place / CONFIG_FILE) == record.model_dump(mode="json")):
        if time.monotonic() > deadline:
            raise LbmError(f"--workdir: {run.place} is not the first process's. Name a shared folder or a bucket.")
        time.sleep(1)
    return record.model_copy(update={"workers": own.workers})


def _run(
    run: RunFolder,
    config: RunRecord,
    prepared: Prepared,
    table: TextTable,
    trainer: Trainer,
    steps: range,
    profile: bool,
) -> tuple[int, bool]:
    """Trains for `steps`, and returns the step that it reached and whether SIGTERM has come."""
    start = steps.start
    batches = prepared.batches
    checkpoints = Checkpoints(run, config)

    def with_text(batch: Batch) -> Inputs:
        return batch, table.lookup(batch.instruction)

    with contextlib.ExitStack() as stack:
        beat = stack.enter_context(watchdog(config.stall_seconds))
        compiled = SharedCode(config.id)
        state, frozen = starting_state(trainer, config, prepared, checkpoints, start)
        got_sigterm = stack.enter_context(distributed.watching_for_sigterm())
        outputs = stack.enter_context(open_outputs(run, config, prepared, checkpoints, compiled, start))

        def policy(state: TrainState) -> Weights:
            return trainer.rules.join(state.ema, frozen)

        @functools.cache
        def held_out_batches() -> dict[tuple[int, int], Batch]:
            return keep_held_out(prepared, config, trainer.microbatches)

        def held_out(source: int, number: int) -> Inputs:
            return with_text(held_out_batches()[source, number])

        if start:
            outputs.log(start, {"resumed_from": start})
        if start or not config.steps:  # The last job may have ended between its checkpoint and its policy.
            outputs.save_policy(start, policy(state))

        def should_stop(step: int) -> bool:
            beat(step)
            outputs.check()
            return got_sigterm()

        # JAX lets go of the last batches only in a collection. Python would report their shared memory as leaked.
        stack.callback(gc.collect)
        stream = batches.stream(start, steps.stop, loader_workers(config), config.frame_cache_gb * 1e9)
        stack.enter_context(contextlib.closing(stream))
        peak = jax.device_count() * devices.peak_flops(devices.compute_dtype(config.model.dtype))
        state = run_loop(
            trainer,
            state,
            map(with_text, itertools.repeat(batches.training(0)) if config.one_batch else stream),
            config.model_copy(update={"steps": steps.stop}),
            meter=Meter([source.name for source in config.sources], _multiply_adds(trainer, config), peak),
            frozen=frozen,
            validate=lambda state: validate(trainer, policy(state), prepared, config, held_out),
            log=outputs.log,
            skipped=Skips(config, prepared.name_sample, outputs.log_skipped).report,
            save=lambda step, state: outputs.save(step, state, policy(state)),
            should_stop=should_stop,
            trace=run.local / logs.TENSORBOARD_FOLDER if profile and distributed.is_process_0() else None,
            with_features=_feature_cache(trainer, frozen, config),
        )
    checkpoints.close()
    return int(state.step), got_sigterm()


def _multiply_adds(trainer: Trainer, config: TrainConfig) -> MultiplyAdds:
    """Counts the work of the train step itself, which cached features are no part of."""
    network = trainer.skeleton.module
    each = network.multiply_adds(config.flow.draws, config.encoder_share)
    cached = round(config.encoder_share * network.image_encoder.multiply_adds(config.model.image.size))
    return each._replace(image=each.image - cached) if config.feature_cache_gb else each


def _feature_cache(trainer: Trainer, frozen: Weights, config: TrainConfig) -> FeatureCache | None:
    if not config.feature_cache_gb:
        return None
    owns = trainer.skeleton.module.image_encoder.owns
    weights = to_host({path: each for path, each in frozen.items() if owns(path)})
    return FeatureCache(trainer.skeleton, weights, config.feature_cache_gb * 1e9, config.augment)


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, LbmError) or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise LbmError(
            f"A device ran out of memory ({str(error).splitlines()[0][:160]}). Lower --config.microbatch, set "
            "--config.model.remat=full, or raise --config.fsdp. The run may go on with any of them."
        ) from None
