"""The train loop, over any iterator of batches."""

import collections
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import numpy as np

from lbm_jax.errors import LbmError
from lbm_jax.progress import progress_bar
from lbm_jax.robot.batch import Batch, Text
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.step import Metrics, Trainer, TrainState

Inputs = tuple[Batch, Text]

_STEPS_IN_FLIGHT = 2  # The host prepares the next batch while the device works, and runs no further ahead.


def run_loop(
    trainer: Trainer,
    state: TrainState,
    batches: Iterable[Inputs],
    config: TrainConfig,
    *,
    sources: Sequence[str],
    held_out: Mapping[str, Sequence[Inputs]],
    log: Callable[[int, Mapping[str, float]], None],
    save: Callable[[int, TrainState], None],
) -> TrainState:
    """Trains until `config.steps`. A logged value is the mean over the steps since the line before."""
    start = int(state.step)
    window: list[Metrics] = []
    drawn: collections.Counter[int] = collections.Counter()
    since = time.monotonic()
    with progress_bar("Training", config.steps, start) as update:
        for step, (batch, text) in zip(range(start + 1, config.steps + 1), batches, strict=False):
            state, metrics = trainer.step(state, *trainer.place(batch, text))
            window.append(metrics)
            drawn.update(batch.source.tolist())
            jax.block_until_ready(window[-_STEPS_IN_FLIGHT:][0])
            update(step)
            saving = step % config.save_every == 0 or step == config.steps
            if not (saving or step == 1 or step % config.log_every == 0):
                continue

            fetched = jax.device_get(window)
            values = {name: float(np.mean([each[name] for each in fetched])) for name in metrics}
            if not math.isfinite(values["loss"] + values["gradient_norm"]):
                raise LbmError(
                    f"Training diverged between steps {step - len(window) + 1} and {step}, and nothing from them was "
                    "saved. Lower --config.optimizer.learning_rate, and name a new --workdir."
                )
            values["samples_per_second"] = drawn.total() / (time.monotonic() - since)
            values |= {f"share/{name}": drawn[number] / drawn.total() for number, name in enumerate(sources)}
            if saving:
                values |= _held_out_losses(trainer, state, held_out)
            log(step, values)
            if saving:
                save(step, state)
            update(step, f"loss {values['loss']:.4f}")
            window, drawn, since = [], collections.Counter(), time.monotonic()
    return state


def _held_out_losses(trainer: Trainer, state: TrainState, held_out: Mapping[str, Sequence[Inputs]]) -> dict[str, float]:
    return {
        f"held_out_loss/{name}": float(
            np.mean(
                [
                    trainer.held_out_loss(state.ema, *trainer.place(*inputs), number)
                    for number, inputs in enumerate(batches)
                ]
            )
        )
        for name, batches in held_out.items()
    }
