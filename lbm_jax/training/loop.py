"""The train loop over any iterator of batches, with its throughput meter and its count of skipped steps."""

import collections
import contextlib
import json
import math
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils

from lbm_jax.errors import Diverged
from lbm_jax.model.base import MultiplyAdds
from lbm_jax.model.flops import batch_flops
from lbm_jax.model.params import Weights
from lbm_jax.parallel import core_numbers, usable_cores
from lbm_jax.progress import notice, progress_bar
from lbm_jax.robot.batch import Batch, Text
from lbm_jax.runtime import distributed
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.logs import SKIPPED_FILE, Log
from lbm_jax.training.step import Hyperparameters, Inputs, Metrics, Outcome, Trainer, TrainState

_WINDOW = 100  # `skip_limit` counts the skips within this many steps.
_SHOWN = 3  # The samples that a skipped step's notice names.

_STEPS_IN_FLIGHT = 2  # The host prepares the next batch while the device works, and runs no further ahead.
_MOST_WORKERS = 32
_TRACED_STEPS = 3
_UNTRACED_STEPS = 5  # They compile, and fill the loader's queue.


class Meter:
    """Measures throughput, FLOP utilisation, the wait for data, and each source's share of the samples."""

    def __init__(self, sources: Sequence[str], flops: MultiplyAdds, peak_flops: float) -> None:
        self._sources = sources
        self._flops = flops
        self._peak_flops = peak_flops
        self.reset()

    def reset(self) -> None:
        """Starts a new interval of measurement."""
        self._drawn: collections.Counter[int] = collections.Counter()
        self._since = time.monotonic()
        self._waited = 0.0
        self._operations = 0
        self._images = 0
        self._places = 0

    def watch(self, batches: Iterable[tuple[Batch, Text]]) -> Iterator[tuple[Batch, Text]]:
        """Yields the batches, counting what they hold and timing the wait for each."""
        asked = time.monotonic()
        for batch, text in batches:
            self._waited += time.monotonic() - asked
            self._drawn.update(batch.source.tolist())
            self._operations += batch_flops(self._flops, batch, text)
            self._images += int((batch.observation.images.place >= 0).sum())
            self._places += batch.observation.images.camera.size
            yield batch, text
            asked = time.monotonic()

    def read(self) -> dict[str, float]:
        """Returns the metrics of all hosts since `reset`. Each host must call it, once its devices have finished."""
        seconds = time.monotonic() - self._since
        own = [
            self._waited,
            self._operations,
            self._images,
            self._places,
            *map(self._drawn.__getitem__, range(len(self._sources))),
        ]
        every = multihost_utils.process_allgather(np.array(own, np.float32)).astype(float)
        _, operations, images, places, *drawn = every.sum(axis=0).tolist()
        return {
            "samples_per_second": sum(drawn) / seconds,
            "flop_utilisation": operations / seconds / self._peak_flops,
            "data_wait": float(every[:, 0].max()) / seconds,  # The slowest host holds up the others.
            "real_images": images / places,
            **{f"share/{name}": count / sum(drawn) for name, count in zip(self._sources, drawn, strict=True)},
        }


class Skips:
    """Reports the steps that were skipped for a non-finite loss or gradient, and stops a run that has too many."""

    def __init__(
        self, config: TrainConfig, name_sample: Callable[[int, int], Mapping[str, Any]], write: Callable[[str], None]
    ) -> None:
        """Takes `name_sample`, which names a source's number and frame, and `write`, which logs one line."""
        self._limit = min(config.skip_limit, config.steps)
        self._name_sample = name_sample
        self._write = write
        self._recent: collections.deque[int] = collections.deque(maxlen=self._limit)

    def report(self, step: int, outcome: Outcome) -> None:
        """Logs a skipped step's samples, and raises `Diverged` once `skip_limit` recent steps were skipped."""
        # Where only the gradient overflowed, no sample stands out, and any may be the cause.
        cause, rows = ("loss", outcome.non_finite) if outcome.non_finite.any() else ("gradient", slice(None))
        places = zip(np.asarray(outcome.source)[rows].tolist(), np.asarray(outcome.frame)[rows].tolist(), strict=True)
        samples = [self._name_sample(*place) for place in sorted(set(places))]
        self._write(json.dumps({"step": step, "not_finite": cause, "samples": samples}))
        shown = "; ".join("{source} episode {episode} frame {frame}".format_map(each) for each in samples[:_SHOWN])
        more = f"; and {len(samples) - _SHOWN} more" * (len(samples) > _SHOWN)
        notice(f"Step {step} was skipped: its {cause} is not finite, on {shown}{more}.")
        self._recent.append(step)
        if len(self._recent) == self._limit and step - self._recent[0] < _WINDOW:
            raise Diverged(
                f"Training diverged: {self._limit} of steps {self._recent[0]} to {step} were not finite, and none of "
                f"those was applied. The run's {SKIPPED_FILE} lists their samples. Exclude those episodes, or lower "
                "--config.optimizer.learning_rate. `lbm train` and `lbm finetune` then go on with --allow-changes."
            )


def loader_workers(config: TrainConfig) -> int:
    """Returns the number of this process's loader workers. Every process of the job must call it."""
    cores = cores_per_process()
    return count_workers(config.workers, cores, jax.default_backend())


def cores_per_process() -> int:
    """Returns this process's share of the cores that it may run on. Every process of the job must call it."""
    own = repr((socket.gethostname(), core_numbers()))
    return max(1, usable_cores() // distributed.gather(own).count(own))


def count_workers(workers: int | Literal["auto"], cores: int, platform: str) -> int:
    """Resolves `auto` for a process with so many cores. On a CPU the train step needs most of them itself."""
    if workers != "auto":
        return workers
    return min(4, cores // 8) if platform == "cpu" else min(_MOST_WORKERS, cores * 3 // 4)


def run_loop(
    trainer: Trainer,
    state: TrainState,
    batches: Iterable[Inputs],
    config: TrainConfig,
    *,
    meter: Meter,
    frozen: Weights,
    validate: Callable[[TrainState], dict[str, float]],
    log: Log,
    skipped: Callable[[int, Outcome], None],
    save: Callable[[int, TrainState], None],
    should_stop: Callable[[int], bool],
    trace: Path | None = None,
    with_features: Callable[[Batch], Batch] | None = None,
) -> TrainState:
    """Trains until `config.steps`, or saves and returns once `should_stop`, which is asked at every step.

    A logged value is the mean over the applied steps since the line before. `validate` adds to the line of each
    checkpoint. `trace` is a folder for the profiler. `with_features` replaces a batch's pixels by their features.
    """
    start = int(state.step)
    last_save = time.monotonic()
    in_flight: collections.deque[tuple[int, Outcome]] = collections.deque()
    window: list[Metrics | None] = []
    steps = range(start + 1, config.steps + 1)
    traced = steps[: _UNTRACED_STEPS + _TRACED_STEPS][-_TRACED_STEPS:] if trace else range(0)
    if trace and not traced:
        notice("--profile: no step is left to trace. Raise --config.steps.")

    def collect(leaving: int) -> None:
        while len(in_flight) > leaving:
            step, outcome = jax.device_get(in_flight.popleft())
            window.append(outcome.metrics if outcome.applied else None)
            if not outcome.applied:
                skipped(step, outcome)

    with progress_bar("Training", config.steps, start) as update, contextlib.ExitStack() as tracing:
        for step, (batch, text) in zip(steps, meter.watch(batches), strict=False):
            if trace and step == traced[0]:
                tracing.enter_context(jax.profiler.trace(trace))
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                inputs = trainer.place(with_features(batch) if with_features else batch, text)
                state, outcome = trainer.step(state, *inputs, frozen, Hyperparameters.of(config))
            in_flight.append((step, outcome))
            if step in traced[-1:]:
                collect(0)
                tracing.close()
            collect(0 if step == steps[0] else _STEPS_IN_FLIGHT - 1)
            update(step)
            stopping = should_stop(step)
            saving = step % config.save_every == 0 or step == config.steps
            if config.save_minutes and config.keep_every and step % config.keep_every == 0:
                saving = True  # The clock might never land on such a step.
            elif config.save_minutes and step % config.log_every == 0:
                is_due = time.monotonic() - last_save > 60 * config.save_minutes
                saving |= distributed.broadcast(is_due.__str__) == "True"  # Process 0's clock decides for all.
            if not (saving or stopping or step == 1 or step % config.log_every == 0):
                continue

            collect(0)
            values = _means(window) | meter.read()
            if saving and not stopping:
                values |= validate(state)
            log(step, values)
            if saving or stopping:
                save(step, state)
                last_save = time.monotonic()
            if stopping:
                break
            update(step, f"loss {values.get('loss', math.nan):.4f}")
            window.clear()
            meter.reset()
    return state


def _means(window: Sequence[Metrics | None]) -> dict[str, float]:
    applied = [each for each in window if each]
    means = {name: float(np.mean([each[name] for each in applied])) for name in next(iter(applied), ())}
    return means | ({"skipped": len(window) - len(applied)} if None in window else {})
