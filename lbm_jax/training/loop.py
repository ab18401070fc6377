"""The train loop, over any iterator of batches."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jax
import numpy as np

from lbm_jax.model.weights import Weights
from lbm_jax.progress import notice, progress_bar
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.meter import Meter
from lbm_jax.training.metrics import Log
from lbm_jax.training.step import Dials, Inputs, Metrics, Outcome, Trainer, TrainState

_STEPS_IN_FLIGHT = 2  # The host prepares the next batch while the device works, and runs no further ahead.
_TRACED_STEPS = 3
_UNTRACED_STEPS = 5  # They compile, and fill the loader's queue.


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
) -> TrainState:
    """Trains until `config.steps`, or saves and returns once `should_stop`, which is asked at every step.

    A logged value is the mean over the applied steps since the line before. `validate` adds to the line of each
    checkpoint. `trace` is a folder for the profiler.
    """
    start = int(state.step)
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
        for step, inputs in zip(steps, meter.watch(batches), strict=False):
            if trace and step == traced[0]:
                tracing.enter_context(jax.profiler.trace(trace))
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                state, outcome = trainer.step(state, *trainer.place(*inputs), frozen, Dials.of(config))
            in_flight.append((step, outcome))
            if step in traced[-1:]:
                collect(0)
                tracing.close()
            collect(0 if step == steps[0] else _STEPS_IN_FLIGHT - 1)
            update(step)
            stopping, saving = should_stop(step), step % config.save_every == 0 or step == config.steps
            if not (saving or stopping or step == 1 or step % config.log_every == 0):
                continue

            collect(0)
            values = _means(window) | meter.read()
            if saving and not stopping:
                values |= validate(state)
            log(step, values)
            if saving or stopping:
                save(step, state)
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
