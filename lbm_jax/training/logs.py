"""The run's logs: `metrics.jsonl`, `skipped.jsonl`, TensorBoard events and, if asked for, Weights & Biases."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from lbm_jax.errors import LbmError
from lbm_jax.io import atomic

METRICS_FILE = "metrics.jsonl"
SKIPPED_FILE = "skipped.jsonl"
TENSORBOARD_FOLDER = "tensorboard"

Log = Callable[[int, Mapping[str, float]], None]


def drop_lines_after(path: Path, start: int) -> None:
    """Drops a log's lines after the step `start`. Those steps were lost with their weights, and will be run again."""
    if path.exists():
        atomic.write_bytes(path, b"".join(line for line in path.read_bytes().splitlines(True) if _is_kept(line, start)))


def append_line(path: Path, line: str) -> None:
    """Appends a line and syncs it, so that it is on the disk before any checkpoint of its step."""
    try:
        with path.open("a") as file:
            print(line, file=file, flush=True)
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def line_log(path: Path) -> Log:
    """Returns a logger that appends each step's values to a JSON Lines file."""

    def log(step: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN.
        append_line(path, json.dumps({"step": step, **finite}))

    return log


@contextlib.contextmanager
def tensorboard_log(run: Path, start: int) -> Iterator[Log]:
    """Yields a TensorBoard logger, which discards any earlier events after the step `start`."""
    with SummaryWriter(str(run.resolve() / TENSORBOARD_FOLDER), purge_step=start + 1, flush_secs=10) as board:

        def log(step: int, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                board.add_scalar(name, value, step)

        yield log


def import_wandb() -> Any:
    """Returns the `wandb` module, or raises `LbmError` if it is not installed."""
    try:
        import wandb
    except ImportError:
        raise LbmError(
            "wandb: the library is not installed. Run `pip install wandb`, or leave the key empty."
        ) from None
    return wandb


@contextlib.contextmanager
def wandb_log(target: str, run_id: str, name: str, config: Mapping[str, Any], folder: Path) -> Iterator[Log]:
    """Yields a Weights & Biases logger for `target`, PROJECT or ENTITY/PROJECT.

    Every restart continues the same run.
    """
    wandb = import_wandb()
    (entity, _, project) = target.rpartition("/")
    try:
        run = wandb.init(entity=entity or None, project=project, id=run_id, name=name, dir=folder, resume="allow")
    except wandb.Error as error:
        raise LbmError(f"wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    with run:
        run.config.update(dict(config), allow_val_change=True)
        # W&B's own step only grows, so it would drop the steps that a resume repeats.
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log({"step": step, **values})


def _is_kept(line: bytes, start: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= start
    except (ValueError, KeyError, TypeError):  # Cut short by a crash.
        return False
